"""mHC's ops at the options, stream counts and dtypes that their specs leave out."""

import copy
from functools import partial

import pytest
import torch

from liger_kernels import nn
from liger_kernels._check.op_spec import wide
from liger_kernels._runtime import dispatch

from ..oracle import assert_accurate, check, randn, strided

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEFAULTS = {"tmax": 20, "rms_eps": 1e-6, "pre_eps": 0.0, "sinkhorn_eps": 1e-6, "post_mult": 2.0}


def eager_coeffs(x, phi, b, alphas, *, tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult):
    n, flat = x.shape[-2], wide(x).flatten(-2)
    mix = flat @ phi.to(flat.dtype) / (flat.square().mean(-1, keepdim=True) + rms_eps).sqrt()
    logits = mix * torch.cat([alphas[:1].expand(n), alphas[1:2].expand(n), alphas[2:].expand(n * n)]) + b
    res = logits[..., 2 * n :].unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    for iteration in range(tmax):
        if iteration:
            res = res / (res.sum(-1, keepdim=True) + sinkhorn_eps)
        res = res / (res.sum(-2, keepdim=True) + sinkhorn_eps)
    return logits[..., :n].sigmoid() + pre_eps, post_mult * logits[..., n : 2 * n].sigmoid(), res


def eager_whole(x, phi, joined, layer=torch.sin, **options):
    pre, post, res = eager_coeffs(x, phi, joined[:-3], joined[-3:], **DEFAULTS | options)
    output = layer(torch.einsum("...i,...ic->...c", pre, wide(x)).to(x.dtype))
    mixed = torch.einsum("...oi,...ic->...oc", res.to(x.dtype), x)
    return mixed + post.to(x.dtype)[..., None] * output[..., None, :], pre, post, res


def our_whole(x, phi, joined, **options):
    output, coefficients = nn.liger_mhc_forward(
        x, torch.sin, phi, joined[:-3], *joined[-3:], allow_fp32=True, return_coeffs=True, **options
    )
    return output, *coefficients


def in_three_steps(x, phi, joined, **options):
    pre, post, res = nn.LigerMHCCoeffsFunction.apply(x, phi, joined[:-3], *joined[-3:], True, *DEFAULTS.values())
    output = nn.LigerMHCPreFunction.apply(x, pre).sin()
    return nn.LigerMHCPostResFunction.apply(x, output, post, res), pre, post, res


def inputs(device, *shape, dtype=FP32, phi_dtype=None):
    """The biases and the three scales are one tensor, since a lone scalar's gradient may cancel."""
    n, width = shape[-2:]
    phi = (torch.randn(n * width, n * n + 2 * n) / (n * width) ** 0.5).to(device, phi_dtype or dtype)
    return randn(*shape, dtype=dtype, device=device), phi.requires_grad_(), randn(n * n + 2 * n + 3, device=device)


def check_whole(x, phi, joined, ours=our_whole, **options):
    eps = torch.finfo(x.dtype).eps
    return check(partial(ours, **options), partial(eager_whole, **options), x, phi, joined, precision=eps)


@pytest.mark.parametrize(("streams", "dtype"), [(1, FP32), (2, BF16), (3, FP32), (5, FP16), (8, BF16), (12, BF16)])
def test_any_number_of_streams(device, streams, dtype):
    check_whole(*inputs(device, 2, 3, streams, 40, dtype=dtype), tmax=4)


@pytest.mark.parametrize(("dtype", "phi_dtype"), [(BF16, BF16), (BF16, FP32), (BF16, FP16), (FP16, FP32), (FP32, BF16)])
def test_several_tiles_in_every_direction(device, dtype, phi_dtype):
    tokens, width = (35, 300) if device.type == "cpu" else (1000, 2304)
    check_whole(
        *inputs(device, tokens, 2 if device.type == "cpu" else 4, width, dtype=dtype, phi_dtype=phi_dtype), tmax=2
    )


def test_a_projection_in_several_spans(device, tiling):
    check_whole(*inputs(device, 2, 2, 1100, dtype=BF16), tmax=2)


def test_an_fp32_weight_is_not_rounded_to_the_streams_dtype(device):
    x, phi, joined = inputs(device, 5, 4, 64, dtype=BF16, phi_dtype=FP32)
    for got, want in zip(our_whole(x, phi, joined)[1:], eager_whole(x, phi, joined)[1:], strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"tmax": 1},
        {"tmax": 2, "sinkhorn_eps": 0.0},
        {"rms_eps": 0.5, "pre_eps": 0.1, "sinkhorn_eps": 0.2, "post_mult": 3.0},
    ],
)
def test_options(device, options):
    check_whole(*inputs(device, 5, 3, 24), **options)


def test_the_gradient_goes_through_iterations_that_have_not_converged(device):
    x, phi, joined = inputs(device, 6, 4, 16)
    with torch.no_grad():
        joined[-1] = 8.0
    *_, res = check(our_whole, eager_whole, x, phi, joined, precision=1e-5)
    assert (res.sum(-1) - 1).abs().max() > 1e-2


def test_the_functions_one_by_one(device):
    check_whole(*inputs(device, 2, 3, 4, 24), ours=in_three_steps)


@pytest.mark.parametrize("used", range(4))
def test_one_output_alone(device, used):
    """The others have no gradient."""
    ours, eager = (lambda *tensors, f=f: f(*tensors, tmax=2)[used] for f in (our_whole, eager_whole))
    check(ours, eager, *inputs(device, 4, 2, 16))


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2)])
def test_frozen_inputs(device, frozen):
    tensors = inputs(device, 4, 2, 32, dtype=BF16)
    check_whole(*(tensor.requires_grad_(i not in frozen) for i, tensor in enumerate(tensors)), tmax=2)


def test_streams_that_are_one_tensor_expanded(device):
    x, phi, joined = inputs(device, 4, 3, 16)
    check_whole(strided(x.transpose(0, 1), "expanded").transpose(0, 1), phi, joined, tmax=2)


@pytest.mark.parametrize("shape", [(0, 2, 8), (2, 8)])
def test_no_tokens_and_no_axis_for_them(device, shape):
    tensors = inputs(device, *shape)
    got, want = our_whole(*tensors)[0], eager_whole(*tensors)[0]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), tensors), torch.autograd.grad(want.sum(), tensors))


def test_passes_over_the_streams(device, launches):
    """Three forward and three backward, of which the last has added up the gradients in the first one's result."""
    x, phi, joined = inputs(device, 4, 2, 32, dtype=BF16)
    output = nn.liger_mhc_forward(x, torch.sin, phi, joined[:-3], *joined[-3:])
    from_mixing = []
    output.grad_fn.register_hook(lambda grads, _: from_mixing.append(grads[0]))
    (dx,) = torch.autograd.grad(output, x, torch.ones_like(output))
    assert dx.data_ptr() == from_mixing[0].data_ptr()
    assert [name.removeprefix("mhc_").removesuffix("_kernel") for name in launches] == [
        *("project", "coefficients", "pre", "post"),
        *("post_backward", "pre_backward", "coefficients_backward", "project_backward"),
    ]


def test_without_gradients_and_under_autocast(device):
    tensors = inputs(device, 4, 2, 32)
    want = our_whole(*tensors)
    with torch.no_grad(), torch.autocast(device.type, BF16):
        got = our_whole(*tensors)
    assert all(map(torch.equal, got, want))


def test_autocast_does_not_narrow_the_formula(monkeypatch, launches):
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", frozenset())
    tensors = inputs("cpu", 4, 2, 32)
    with torch.autocast("cpu", BF16):
        got = our_whole(*tensors)
    torch.testing.assert_close(got, eager_whole(*tensors))
    assert not launches


def test_fp64_takes_the_formula(launches):
    tensors = [tensor.detach().double().requires_grad_() for tensor in inputs("cpu", 3, 3, 8)]
    torch.testing.assert_close(our_whole(*tensors, pre_eps=0.1), eager_whole(*tensors, pre_eps=0.1))
    assert not launches


def test_apply(device):
    x, f_out, pre, post, res = (randn(2, *shape, device=device) for shape in ((3, 8), (8,), (3,), (3,), (3, 3)))
    output, x_in = nn.liger_mhc_apply(x, f_out, pre, post, res, return_x_in=True)
    torch.testing.assert_close(output, res @ x + post[..., None] * f_out[:, None])
    torch.testing.assert_close(x_in, (pre[:, None] @ x)[:, 0])
    assert torch.equal(nn.liger_mhc_apply(x, f_out, pre, post, res), output)


def test_the_module(device):
    """Its layer gets its own dtype, and its options and its state are Liger's."""
    options = {"tmax": 3, "rms_eps": 0.1, "pre_eps": 0.2, "sinkhorn_eps": 0.05, "post_mult": 1.5}
    module = copy.deepcopy(nn.LigerMHC(torch.nn.Linear(16, 16, device=device), hc=2, c=16, **options))
    own = {name: (tuple(p.shape), p.dtype) for name, p in module.named_parameters(recurse=False)}
    scales = dict.fromkeys(("alpha_pre", "alpha_post", "alpha_res"), ((), FP32))
    assert own == {"phi": ((32, 8), FP16), "b": ((8,), FP32), **scales}

    x = randn(3, 2, 16, dtype=BF16, device=device)
    joined = torch.cat([module.b, torch.ones(3, device=device)])
    eager = partial(eager_whole, phi=module.phi, joined=joined, layer=lambda y: module.layer(y.float()), **options)
    output = module(x)
    assert output.dtype == BF16
    assert_accurate(output, eager(x)[0], eager(x.float())[0])
    output.float().square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 2, 16\)"):
        module(x[..., :8])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"allow_fp32": False}, TypeError, "allow_fp32"),
        ({"x": torch.ones(8)}, ValueError, "x must have shape"),
        ({"phi": torch.ones(8, 16)}, ValueError, "phi must have shape"),
        ({"phi": None}, TypeError, "phi must be a tensor"),
        ({"b": torch.ones(7)}, ValueError, "b must have shape"),
        ({"alpha_post": torch.ones(2)}, ValueError, "alpha_post must have one element"),
        ({"alpha_res": 1.0}, TypeError, "alpha_res must be a tensor"),
        ({"tmax": 0}, ValueError, "tmax"),
        ({"sinkhorn_eps": -1.0}, ValueError, "sinkhorn_eps"),
        ({"layer": lambda x: x[:2]}, ValueError, "f_out must have shape"),
        ({"layer": lambda x: (x, None)}, TypeError, "layer must return a tensor"),
    ],
)
def test_bad_arguments(device, change, error, words):
    good = {"x": torch.ones(3, 2, 8), "layer": torch.sin, "phi": torch.ones(16, 8), "b": torch.ones(8)}
    good |= dict.fromkeys(("alpha_pre", "alpha_post", "alpha_res"), torch.ones(())) | {"allow_fp32": True}
    with pytest.raises(error, match=words):
        nn.liger_mhc_forward(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in (good | change).items()})


def test_bad_coefficients(device):
    x, f_out, post, res = (torch.ones(3, *shape, device=device) for shape in ((2, 8), (8,), (2,), (2, 2)))
    with pytest.raises(ValueError, match="h_pre must have shape"):
        nn.liger_mhc_pre(x, post[:2])
    with pytest.raises(ValueError, match="h_post must have shape"):
        nn.liger_mhc_post_res(x, f_out, post[:2], res)
    with pytest.raises(ValueError, match="h_res must have shape"):
        nn.liger_mhc_post_res(x, f_out, post, res[:, :1])
    with pytest.raises(TypeError, match="h_res must be a tensor"):
        nn.liger_mhc_post_res(x, f_out, post, None)
