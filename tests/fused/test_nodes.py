"""The fused nodes against the same steps in PyTorch."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from liger_kernels.fused import gated_mlp as fused
from liger_kernels.fused.lora import Adapter, Lora
from liger_kernels.fused.norm_qkv import norm_qkv
from liger_kernels.fused.projection import Dense
from liger_kernels.ops.norm.reference import Norm, NormOptions

from ..losses.test_linear_losses import Work
from ..oracle import DTYPES, as_tuple, check, randn, strided

OPTIONS = NormOptions(1e-6)


def normed(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def linears(x, parameters):
    return [F.linear(x, weight, bias) for weight, bias in zip(parameters[::2], parameters[1::2], strict=True)]


def mlp(x, *parameters):
    gate, up = torch.cat(linears(x, parameters[:-2]), -1).chunk(2, -1)
    return F.linear(F.silu(gate) * up, *parameters[-2:])


def residual_mlp(x, residual, weight, *parameters):
    return mlp(normed(x + residual, weight), *parameters), x + residual


def dense(parameters):
    return Dense(weights=parameters[::2], biases=parameters[1::2])


def our_mlp(parameters):
    return fused.MLP(dense(parameters[:-2]), dense(parameters[-2:]), "silu")


def with_residual(function):
    return lambda x, residual, weight, *rest: function(x, residual, Norm(weight, OPTIONS), our_mlp(rest))


#: ours, eager, the number of activations, whether there is a norm, and the linear layers' widths
NODES = {
    "projections": (
        lambda x, weight, *rest: norm_qkv(x, Norm(weight, OPTIONS), dense(rest)),
        lambda x, weight, *rest: (x, *linears(normed(x, weight), rest)),
        (1, True, [(32, 0), (8, 0), (8, 0)]),
    ),
    "mlp": (lambda x, *rest: fused.gated_mlp(x, our_mlp(rest)), mlp, (1, False, [(24, 0), (24, 0), (0, 24)])),
    "added": (
        with_residual(fused.residual_mlp),
        lambda *t: sum(residual_mlp(*t)),
        (2, True, [(24, 0), (24, 0), (0, 24)]),
    ),
    "normed": (
        lambda x, weight, *rest: fused.norm_mlp(x, Norm(weight, OPTIONS), our_mlp(rest)),
        lambda x, weight, *rest: mlp(normed(x, weight), *rest),
        (1, True, [(24, 0), (24, 0), (0, 24)]),
    ),
    "beside its residual": (
        lambda x, weight, *rest: fused.mlp_of_sum(x, None, Norm(weight, OPTIONS), our_mlp(rest)),
        lambda x, weight, *rest: (mlp(normed(x, weight), *rest), x),
        (1, True, [(24, 0), (24, 0), (0, 24)]),
    ),
    "packed": (with_residual(fused.mlp_of_sum), residual_mlp, (2, True, [(48, 0), (0, 24)])),
}
every_node = pytest.mark.parametrize("name", NODES)


def inputs(name, device, dtype=torch.float32, bias=False, lead=(2, 5), width=40):
    activations, has_norm, shapes = NODES[name][2]
    tensors = [randn(*lead, width, dtype=dtype, device=device) for _ in range(activations)]
    tensors += [randn(width, dtype=dtype, device=device)] * has_norm
    for rows, cols in shapes:
        weight = torch.randn(rows or width, cols or width) * (cols or width) ** -0.5
        tensors += (
            weight.to(device, dtype).requires_grad_(),
            randn(len(weight), dtype=dtype, device=device) if bias else None,
        )
    return tensors


@every_node
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [False, True])
def test_values_and_gradients(device, name, dtype, bias):
    check(*NODES[name][:2], *inputs(name, device, dtype, bias))


@every_node
def test_wide_strided_rows(device, tiling, name):
    x, *rest = inputs(name, device, width=333)
    check(*NODES[name][:2], strided(x, "reversed"), *rest)


@every_node
def test_all_parameters_but_one_frozen(device, name):
    tensors = inputs(name, device, bias=True, lead=(3,))
    for wanted in range(len(tensors)):
        check(*NODES[name][:2], *(t.detach().requires_grad_(i in (0, wanted)) for i, t in enumerate(tensors)))


@every_node
def test_the_same_bits_without_gradients(device, name):
    """A policy and its reference must agree before the first step."""
    tensors = inputs(name, device, torch.bfloat16)
    torch.testing.assert_close(NODES[name][0](*tensors), torch.no_grad(NODES[name][0])(*tensors), rtol=0, atol=0)


@every_node
def test_autocast(device, name):
    def under_autocast(function):
        return torch.autocast(device.type, torch.bfloat16)(function)

    ours, eager, _ = NODES[name]
    check(under_autocast(ours), under_autocast(eager), *inputs(name, device), exact=eager, precision=2**-7)


@every_node
def test_no_tokens_give_zero_gradients(device, name):
    tensors = inputs(name, device, bias=True, lead=(2, 0))
    sum(y.sum() for y in as_tuple(NODES[name][0](*tensors))).backward()
    assert all(t.grad.shape == t.shape and not t.grad.any() for t in tensors)


@every_node
@pytest.mark.parametrize("bias", [False, True])
def test_a_result_may_be_changed_in_place(device, name, bias):
    results = slice(1, None) if name == "projections" else slice(1)  # the residual stays the layer's own
    doubled = (lambda *t, f=f: [y.mul_(2) for y in as_tuple(f(*t))[results]] for f in NODES[name][:2])
    check(*doubled, *inputs(name, device, bias=bias))


@every_node
def test_saved_tensors_may_be_offloaded(device, name):
    """The backward then gets copies of them."""
    ours, eager, _ = NODES[name]

    def offloaded(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return ours(*tensors)

    check(offloaded, eager, *inputs(name, device, bias=True))


def test_the_gradient_of_up_takes_no_memory_of_its_own(device, monkeypatch):
    calls, plain = [], fused.glu_passes.backward

    def backward(gate, up, dy, *rest, **named):
        grads = plain(gate, up, dy, *rest, **named)
        calls.append(grads.up is dy)
        return grads

    monkeypatch.setattr(fused.glu_passes, "backward", backward)
    check(*NODES["mlp"][:2], *inputs("mlp", device))
    assert calls and all(calls)


def test_a_weight_that_thaws_after_the_forward_costs_no_matmul(device):
    products = []
    for thaws in False, True:
        x, *parameters = inputs("mlp", device)
        weights = [weight.requires_grad_(False) for weight in parameters[::2]]
        y = NODES["mlp"][0](x, *parameters)
        for weight in weights:
            weight.requires_grad_(thaws)
        with Work() as work:
            y.sum().backward()
        products.append(work.products)
    assert products[0] == products[1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [False, True])
def test_lora_is_as_accurate_as_its_formula(device, dtype, bias):
    """Two layers that share an input, of which the first has two adapters."""

    def ours(x, first, first_bias, second, a, b, c, d, e, f):
        adapters = Adapter(0, a, b, None, 0.3), Adapter(0, c, d, None, 2.0), Adapter(1, e, f, None, 1.0)
        return Lora(Dense((first, second), (first_bias, None)), adapters).forward(x)

    def eager(x, first, first_bias, second, a, b, c, d, e, f):
        low = [F.linear(F.linear(x, down), up) for down, up in ((a, b), (c, d), (e, f))]
        return F.linear(x, first, first_bias) + low[0] * 0.3 + low[1] * 2.0, F.linear(x, second) + low[2]

    shapes = (4, 9, 40), (24, 40), (24,), (16, 40), (8, 40), (24, 8), (3, 40), (24, 3), (8, 40), (16, 8)
    tensors = [randn(*shape, dtype=dtype, device=device) if bias or len(shape) > 1 else None for shape in shapes]
    check(ours, eager, *tensors, kernels=False)


class LowRank(NamedTuple):
    """Another kind of projection: one layer whose weight is `scale * b @ a`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float

    def parameters(self):
        return self.a, self.b

    def why_reference(self):
        return None

    def builder(self):
        return partial(lambda scale, tensors: LowRank(next(tensors), next(tensors), scale), self.scale)

    def prepare(self, x):
        return self

    def outputs(self, x):
        return [self.scale * F.linear(F.linear(x, self.a), self.b)]

    def input_grad(self, output_grads):
        return self.scale * output_grads[0] @ self.b @ self.a

    def needs_input(self):
        return True

    def parameter_grads(self, x, output_grads):
        dy = self.scale * output_grads[0]
        return (dy @ self.b).T @ x, dy.T @ F.linear(x, self.a)


def test_a_node_takes_another_kind_of_projection(device):
    def ours(x, residual, weight, a, b, c, d):
        layers = fused.MLP(LowRank(a, b, 0.25), LowRank(c, d, 0.5), "silu")
        y = fused.residual_mlp(x, residual, Norm(weight, OPTIONS), layers)
        assert y.grad_fn.name() == "ResidualNormMLPBackward"
        return y

    def eager(x, residual, weight, a, b, c, d):
        return sum(residual_mlp(x, residual, weight, 0.25 * b @ a, None, 0.5 * d @ c, None))

    shapes = (2, 5, 40), (2, 5, 40), (40,), (4, 40), (48, 4), (4, 24), (40, 4)
    check(ours, eager, *(randn(*shape, device=device) for shape in shapes))
