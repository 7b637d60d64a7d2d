from functools import partial

import pytest
import torch
import torch.nn.functional as F

import liger_kernels as lk
from liger_kernels.ops.glu.op import activated

from ..oracle import DTYPES, LAYOUTS, check, randn, strided

FORMS = {
    "swiglu": (lk.swiglu, F.silu),
    "geglu": (lk.geglu, partial(F.gelu, approximate="tanh")),
    "exact-geglu": (partial(lk.geglu, approximate="none"), F.gelu),
    "relu2": (partial(lk.glu, activation="relu2"), lambda x: x.clamp(min=0) ** 2),
    "sigmoid": (partial(lk.glu, activation="sigmoid"), torch.sigmoid),
}


def swiglu(gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.silu(gate) * up


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_activations(device, form, dtype):
    ours, activation = FORMS[form]
    gate = (3 * randn(5, 208, device=device, grad=False)).to(dtype).requires_grad_()
    check(ours, lambda gate, up: activation(gate) * up, gate, randn(5, 208, dtype=dtype, device=device))
    check(ours, lambda both: activation(both[:, :104]) * both[:, 104:], gate)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quick_gelu(device, dtype):
    check(
        partial(activated, activation="quick_gelu"),
        lambda x: x * torch.sigmoid(1.702 * x),
        randn(5, 77, dtype=dtype, device=device),
    )


@pytest.mark.parametrize("shape", [(1,), (70, 1), (2, 3, 33), (3, 1100)])
def test_shapes(device, tiling, shape):
    check(lk.swiglu, swiglu, randn(*shape, device=device), randn(*shape, device=device))
    check(lk.swiglu, swiglu, randn(*shape[:-1], 2 * shape[-1], device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    gate, up, dy = (strided(randn(2, 3, 50, device=device), layout) for _ in range(3))
    check(lk.swiglu, swiglu, gate, up)
    check(lk.swiglu, swiglu, gate)
    torch.testing.assert_close(*(torch.autograd.grad(f(gate, up), (gate, up), dy) for f in (lk.swiglu, swiglu)))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), tuple(DTYPES[1:])])
def test_mixed_dtypes_promote(device, dtypes):
    check(lk.swiglu, swiglu, *(randn(4, 40, dtype=dtype, device=device) for dtype in dtypes))


@pytest.mark.parametrize("form", FORMS)
def test_saturated_gates(device, form):
    ours, activation = FORMS[form]
    gate = torch.tensor([-1e4, -100, -20, 0, 20, 100, 1e4], device=device, requires_grad=True)
    check(ours, lambda gate, up: activation(gate) * up, gate, (1 / (1 + gate.abs())).detach().requires_grad_())


def test_an_input_that_its_producer_saved(device):
    up = torch.tensor([2.0, 3.0], device=device)
    x = torch.tensor([1.0, -1.0], device=device, requires_grad=True)
    check(lambda x: lk.swiglu(x.tanh(), up), lambda x: swiglu(x.tanh(), up.to(x)), x)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(device, shape):
    gate = randn(*shape, device=device)
    check(lk.swiglu, swiglu, gate, randn(*shape, device=device), kernels=False)
    check(lk.swiglu, swiglu, gate, kernels=False)


def test_fp64_takes_the_formula():
    check(lk.swiglu, swiglu, randn(3, 8, dtype=torch.float64), kernels=False)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("gate", lambda x: lk.swiglu(x.long(), x)),
        ("up", lambda x: lk.swiglu(x, x.long())),
        ("up", lambda x: lk.swiglu(x, x[:1])),
        ("up", lambda x: lk.swiglu(x, x.to("meta"))),
        ("without up, gate", lambda x: lk.swiglu(x[:, :7])),
        ("approximate", lambda x: lk.geglu(x, x, approximate="erf")),
        ("activation", lambda x: lk.glu(x, x, activation="mish")),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(randn(2, 8, device=device))


def clamped_swiglu(gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_limit_clamps_the_gate_from_above_and_up_both_ways(device, dtype):
    gate, up = ((2 * randn(5, 208, device=device, grad=False)).to(dtype) for _ in range(2))
    gate[0, :2], up[1, :2] = torch.tensor([1.5, -1.5]), torch.tensor([1.5, -1.5])
    ours = partial(lk.glu, activation="silu", limit=1.5)
    check(ours, clamped_swiglu, gate.requires_grad_(), up.requires_grad_())
    check(ours, clamped_swiglu, gate)


def test_a_limit_hides_no_nan(device):
    gate, up = torch.tensor([[torch.nan, 1.0], [1.0, torch.nan]], device=device)
    assert lk.glu(gate, up, activation="silu", limit=2).isnan().all()


@pytest.mark.parametrize("limit", [0, -1.0, float("nan"), "7"])
def test_a_bad_limit_is_named(device, limit):
    with pytest.raises((TypeError, ValueError), match=r"^limit"):
        lk.glu(randn(2, 8, device=device), activation="silu", limit=limit)


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_geglu_rounds_the_gate_s_gradient_as_eager_does(device, launches, approximate):
    gate, up, dy = (randn(8, 512, dtype=torch.bfloat16, device=device) for _ in range(3))
    ours, eager = lk.geglu(gate, up, approximate=approximate), F.gelu(gate, approximate=approximate) * up
    (got,), (want,) = (torch.autograd.grad(y, gate, dy) for y in (ours, eager))
    assert launches and (got == want).float().mean() >= 0.98
