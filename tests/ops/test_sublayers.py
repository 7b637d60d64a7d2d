"""The fused nodes against the same steps in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from liger_kernels.ops import sublayers

from ..oracle import DTYPES, as_tuple, check, randn, strided

OPTIONS = (1e-6, 0.0, "llama", "silu", False, None)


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


def ours_with_residual(add):
    return lambda x, residual, w, *rest: sublayers.residual_mlp(x, residual, (w, OPTIONS), rest, "silu", add)


#: ours, eager, the number of activations, whether there is a norm, and the linear layers' widths
NODES = {
    "projections": (
        lambda x, weight, *rest: sublayers.normed_linears(x, (weight, OPTIONS), rest),
        lambda x, weight, *rest: (x, *linears(normed(x, weight), rest)),
        (1, True, [(32, 0), (8, 0), (8, 0)]),
    ),
    "mlp": (lambda x, *rest: sublayers.gated_mlp(x, rest, "silu"), mlp, (1, False, [(24, 0), (24, 0), (0, 24)])),
    "added": (ours_with_residual(True), lambda *t: sum(residual_mlp(*t)), (2, True, [(24, 0), (24, 0), (0, 24)])),
    "packed": (ours_with_residual(False), residual_mlp, (2, True, [(48, 0), (0, 24)])),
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
