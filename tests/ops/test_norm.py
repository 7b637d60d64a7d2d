import pytest
import torch
import torch.nn.functional as F

import liger_kernels as lk

from ..oracle import DTYPES, LAYOUTS, check, randn, strided

EPS = 1e-5


def normalized(x):
    return F.rms_norm(x if x.dtype == torch.float64 else x.float(), x.shape[-1:], eps=EPS)


def llama(x, weight=None):
    y = normalized(x).to(x.dtype)
    return y if weight is None else (weight * y).to(x.dtype)


def gemma(x, weight):
    y = normalized(x)
    return (y * (1 + weight.to(y.dtype))).to(x.dtype)


def plain(x, weight=None):
    return lk.rms_norm(x, weight, EPS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (3, 2), (2, 5, 64), (67, 96), (3, 577), (101, 128)])
def test_shapes(device, tiling, shape, dtype):
    check(plain, llama, randn(*shape, dtype=dtype, device=device), randn(shape[-1], dtype=dtype, device=device))


@pytest.mark.slow
@pytest.mark.parametrize("chip", [None, "Ascend910B1"])
@pytest.mark.parametrize("width", [4096, 5120, 16384, 16385, 131072])
def test_wide_rows(device, target, width, chip):
    if chip:
        target(chip)
    check(plain, llama, *(randn(*shape, dtype=torch.bfloat16, device=device) for shape in ((3, width), (width,))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_width_one(device, tiling, dtype):
    x = (randn(37, 1, device=device, grad=False) * EPS**0.5).to(dtype)  # beside eps, or the gradient is all rounding
    check(plain, llama, x.requires_grad_(), randn(1, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_weight(device, tiling, dtype):
    check(plain, llama, randn(5, 300, dtype=dtype, device=device))


@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_offset_and_mixed_dtypes(device, dtype, weight_dtype):
    x, weight = randn(9, 80, dtype=dtype, device=device), randn(80, dtype=weight_dtype, device=device)
    check(lambda x, w: lk.rms_norm(x, w, EPS, offset=1.0, rounding="gemma"), gemma, x, weight)
    wide = torch.promote_types(dtype, weight_dtype)
    check(lambda x, w: lk.rms_norm(x, w, EPS, dtype=wide), lambda x, w: w * llama(x), x, weight)


def test_each_rounding_gives_its_model_s_bits(device):
    x, weight = randn(32, 256, dtype=torch.bfloat16, device=device), randn(256, dtype=torch.bfloat16, device=device)
    wanted = {"llama": llama(x, weight), "gemma": (normalized(x) * weight).to(x.dtype)}
    for rounding in wanted:
        got = lk.rms_norm(x, weight, EPS, rounding=rounding)
        for name, want in wanted.items():
            assert ((got == want).float().mean() > 0.995) == (name == rounding)


@pytest.mark.parametrize(("dtype", "residual_dtype"), [(d, d) for d in DTYPES] + [(torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("width", [48, 333])
def test_residual(device, tiling, width, dtype, residual_dtype):
    x, residual = (randn(2, 5, width, dtype=d, device=device) for d in (dtype, residual_dtype))
    inputs = x, residual, randn(width, dtype=dtype, device=device)
    check(lambda x, r, w: lk.add_rms_norm(x, r, w, EPS), lambda x, r, w: (llama(x + r, w), x + r), *inputs)


def test_residual_with_the_sum_unused(device):
    x, residual = randn(4, 40, device=device), randn(4, 40, device=device)
    check(lambda x, r: lk.add_rms_norm(x, r, eps=EPS)[0], lambda x, r: llama(x + r), x, residual)


def test_the_sum_alone_hands_its_gradient_on_and_gives_the_weight_none(device, launches):
    x, residual, weight = randn(4, 40, device=device), randn(4, 40, device=device), randn(40, device=device)
    _, summed = lk.add_rms_norm(x, residual, weight, EPS)
    summed.backward(upstream := torch.randn_like(summed))
    assert torch.equal(summed, x + residual) and launches == ["norm_forward_kernel"]
    assert torch.equal(x.grad, upstream) and torch.equal(residual.grad, upstream) and weight.grad is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "activation"), [(32, "silu"), (200, "sigmoid")])
def test_gate(device, tiling, width, activation, dtype):
    def eager(x, gate, weight):
        wide = gate if gate.dtype == torch.float64 else gate.float()
        return (llama(x, weight) * getattr(F, activation)(wide)).to(x.dtype)

    inputs = (randn(*shape, dtype=dtype, device=device) for shape in ((11, width), (11, width), (width,)))
    check(lambda x, gate, w: lk.gated_rms_norm(x, gate, w, EPS, activation=activation), eager, *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "parameters"), [(64, "wb"), (333, "wb"), (24, "w"), (24, "b"), (24, "")])
def test_layer_norm(device, tiling, width, parameters, dtype):
    x = (randn(3, 7, width, device=device, grad=False) + 3).to(dtype).requires_grad_()
    weight, bias = (randn(width, dtype=dtype, device=device) if name in parameters else None for name in "wb")
    check(lk.layer_norm, lambda x, w, b: F.layer_norm(x, (width,), w, b), x, weight, bias)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, tiling, layout):
    x, other, weight = (strided(randn(*shape, device=device), layout) for shape in ((2, 3, 150), (2, 3, 150), (150,)))
    check(lambda x, r, w: lk.add_rms_norm(x, r, w, EPS), lambda x, r, w: (llama(x + r, w), x + r), x, other, weight)
    check(lambda x, g, w: lk.gated_rms_norm(x, g, w, EPS), lambda x, g, w: llama(x, w) * F.silu(g), x, other, weight)
    dy = strided(torch.randn_like(x), layout)
    got, want = (torch.autograd.grad(f(x, weight), (x, weight), dy) for f in (plain, llama))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 2, 1), (2, 1, 0, 3)])
def test_the_result_keeps_the_input_s_order_in_memory(device, order):
    x = randn(2, 3, 4, 8, device=device).permute(order)
    (y,) = check(plain, llama, x, randn(x.shape[-1], device=device))
    assert y.stride() == x.stride()


@pytest.mark.parametrize("frozen", [0, 1])
def test_partly_frozen(device, frozen):
    check(plain, llama, randn(4, 40, device=device, grad=frozen != 0), randn(40, device=device, grad=frozen != 1))


def test_fp16_whose_squares_overflow(device):
    x = (randn(4, 64, device=device, grad=False) * 5000).half().requires_grad_()
    check(plain, llama, x, randn(64, dtype=torch.float16, device=device))


def test_the_incoming_gradient_is_shared_with_a_skip_connection(device):
    x, skip = randn(2, 8, device=device), randn(2, 8, device=device)
    (2 * skip + lk.rms_norm(x)).backward(torch.ones_like(x))
    assert torch.equal(skip.grad, torch.full_like(skip, 2))


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)])
def test_empty(device, shape):
    x, weight, bias = (randn(*s, device=device) for s in (shape, shape[-1:], shape[-1:]))
    for y, leaves in ((lk.rms_norm(x, weight), (x, weight)), (lk.layer_norm(x, weight, bias), (x, weight, bias))):
        assert y.shape == shape
        for grad, leaf in zip(torch.autograd.grad(y.sum(), leaves), leaves, strict=True):
            assert torch.equal(grad, torch.zeros_like(leaf))


def test_fp64_takes_the_formula():
    x, other, weight, bias = (randn(*shape, dtype=torch.float64) for shape in ((3, 9), (3, 9), (9,), (9,)))
    check(lambda x, w: lk.rms_norm(x, w, EPS, offset=1.0), gemma, x, weight, kernels=False)
    check(lambda x, r: lk.add_rms_norm(x, r, eps=EPS), lambda x, r: (llama(x + r), x + r), x, other, kernels=False)
    check(lambda x, g: lk.gated_rms_norm(x, g, eps=EPS), lambda x, g: llama(x) * F.silu(g), x, other, kernels=False)
    check(lk.layer_norm, lambda x, w, b: F.layer_norm(x, (9,), w, b), x, weight, bias, kernels=False)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda x: lk.rms_norm(x.long())),
        ("x", lambda x: lk.rms_norm(x[0, 0])),
        ("x", lambda x: lk.rms_norm(x.tolist())),
        ("weight", lambda x: lk.rms_norm(x, x[0, :3])),
        ("weight", lambda x: lk.rms_norm(x, x)),
        ("weight", lambda x: lk.rms_norm(x, x[0].int())),
        ("weight", lambda x: lk.rms_norm(x, x[0].to("meta"))),
        ("bias", lambda x: lk.layer_norm(x, x[0], x[0, :3])),
        ("residual", lambda x: lk.add_rms_norm(x, x[:1])),
        ("residual", lambda x: lk.add_rms_norm(x, None)),
        ("gate", lambda x: lk.gated_rms_norm(x, x.T)),
        ("eps", lambda x: lk.rms_norm(x, eps=-1.0)),
        ("eps", lambda x: lk.rms_norm(x, eps=None)),
        ("offset", lambda x: lk.rms_norm(x, offset=1.0)),
        ("offset", lambda x: lk.rms_norm(x, x[0], offset=x[0, 0])),
        ("rounding", lambda x: lk.rms_norm(x, rounding="none")),
        ("activation", lambda x: lk.gated_rms_norm(x, x, activation="relu")),
        ("dtype", lambda x: lk.rms_norm(x, dtype=torch.int32)),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(randn(2, 8, device=device))
