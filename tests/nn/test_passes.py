"""The separate passes, scheduled as Liger's Functions schedule them, against autograd on PyTorch's formulas in fp64.

Each case takes leaves and incoming gradients. `by_hand` gives the outputs and then the leaves' gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import nn

from ..oracle import as_tuple, randn, recording

EPS = 0.1  # large enough to show if a backward forgets it


class Case(NamedTuple):
    shapes: list
    plain: Callable
    by_hand: Callable
    has_kernel: bool = True


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def labels(like):
    return torch.tensor([1, -100, 5, 0], device=like.device)


def teacher(like, width=8):
    return torch.arange(4.0 * width, device=like.device).view(4, width).cos().to(like.dtype)


def jsd(log_q, log_p):
    mixed = ((log_q.exp() + log_p.exp()) / 2).log()
    return (log_q.exp() * (log_q - mixed) + log_p.exp() * (log_p - mixed)).sum() / 2 / len(log_q)


def add_rms_norm(x, r, w, dy, ds):
    y, s, rstd, *tiles, mode = nn.fused_add_rms_norm_forward(x, r, w, EPS, 1.0, "gemma")
    return y, s, *nn.fused_add_rms_norm_backward(dy, ds, s, w, rstd, 1.0, mode, *tiles, True)


def layer_norm(x, w, b, dy):
    y, rows, mean, rstd, *_ = nn.layer_norm_forward(x, w, b, EPS)
    torch.testing.assert_close(mean, x.mean(-1).flatten())
    return y, *nn.layer_norm_backward(dy, rows, w, b, mean, rstd)


def group_norm(x, w, b, dy):
    y, x, mean, rstd, _ = nn.group_norm_forward(x, 4, 2, w, b, EPS)
    return y, *nn.group_norm_backward(dy, x, w, b, mean, rstd, 4, 2)


def poly_norm(x, w, b, dy):
    y, rows, rstd, *tiles = nn.poly_norm_forward(x, w, b, EPS)
    return y, *nn.poly_norm_backward(dy, rows, w, rstd, *tiles, True)


def modulated(x, w, scale, shift, dy):
    y, rstd, *tiles, mode, run = nn.modulated_rms_norm_forward(x, w, scale, shift, EPS, 1.0, "gemma")
    return y, *nn.modulated_rms_norm_backward(dy, x, w, scale, shift, rstd, 1.0, mode, *tiles, run, True)


def cross_entropy(x, dy):
    loss, *_, grad = nn.cross_entropy_forward(x, labels(x), None, -100, 0.0, 0.1, "none", None, False)
    return loss, nn.cross_entropy_backward(grad, dy)


def fused_cross_entropy(x, w, b, dy):
    loss, _, _, _, *grads = nn.fused_linear_cross_entropy_forward(x, w, labels(x), None, b)
    return loss, *nn.fused_linear_cross_entropy_backward(dy, *grads)


def fused_cross_entropy_of_each(x, w, dy):
    found = nn.fused_linear_cross_entropy_forward(x, w, labels(x), reduction="none", token_grad_output=dy)
    return found[0], *found[4:6]


def plain_jsd(x, dy):
    loss, grad = nn.jsd_forward(x, teacher(x), None, 0.5, -100, False)
    return loss, nn.jsd_backward(grad, dy)


def kl(x, dy):
    loss = nn.kldiv_forward_triton(x, teacher(x), True, "sum", 1e-10)
    return loss, nn.kldiv_backward_triton(teacher(x), dy, torch.empty_like(x), True)


def tvd(x, dy):
    loss, grads = nn.tv_distance_forward_triton(x, teacher(x), None, "none", -100, False)
    return loss, nn.tvd_backward_triton(dy, grads)


def fused_jsd(x, w, dy):
    loss, *grads = nn.fused_linear_jsd_forward(x, w, teacher(x), w, None, 0.5, -100, False, 1.0)
    return loss, *nn.fused_linear_jsd_backward(dy, *grads)


def fused_kl(x, w, dy):
    loss, *grads = nn.fused_linear_kl_div_forward(x, w, teacher(x, 6).softmax(1), None, "sum", -100, False, 1.0, 1e-10)
    return loss, *nn.fused_linear_kl_div_backward(dy, *grads)


def ce_tvd(x, d_ce, d_tvd):
    ce, distances, *stats = nn.fused_ce_tvd_forward(x, teacher(x), labels(x), -100)
    torch.testing.assert_close(stats[0], x.logsumexp(1) * (labels(x) >= 0))
    return ce, distances, nn.fused_ce_tvd_backward(d_ce, d_tvd, x, teacher(x), labels(x), ce, *stats, -100)


def plain_ce_tvd(x):
    distances = (x.softmax(1) - teacher(x).softmax(1)).abs().sum(1) / 2
    return F.cross_entropy(x, labels(x), reduction="none"), distances * (labels(x) >= 0)


def reinforce(x, w, dy):
    ids, ones = labels(x).clamp(min=0)[:, None], x.new_ones(4)
    options = None, 1 / abs(dy.item()), False, None, 1.0, 1e-6
    each, _, _, _, dx, dw, _ = nn.fused_linear_score_centering_forward(
        x, w, ids, ones, -ones, x.new_ones(4, 0), *options, True, True, False
    )
    return each.sum(), dx * dy.sign(), dw * dy.sign()


def angles(like, *shape):
    return torch.arange(float(torch.Size(shape).numel()), device=like.device).view(shape).to(like.dtype)


def plain_mrope(*q_and_k):
    table = angles(q_and_k[0], 3, 1, 3, 8)
    table = torch.cat([part[i % 3] for i, part in enumerate(table.split([1, 2, 1] * 2, -1))], -1)
    return [x * table.cos() + torch.cat((-x[..., 4:], x[..., :4]), -1) * table.sin() for x in q_and_k]


def mrope(q, k, dq, dk):
    table = angles(q, 3, 1, 3, 8)
    q, k, cos, sin = nn.qwen2vl_mrope_forward(q, k, table.cos(), table.sin(), [1, 2, 1])
    return q, k, *nn.qwen2vl_mrope_backward(dq, dk, cos, sin, [1, 2, 1])


def plain_llama4_rope(*q_and_k):
    turns = (1j * angles(q_and_k[0], 3, 1, 4)).exp()
    return [torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2) for x in q_and_k]


def llama4_rope(q, k, dq, dk):
    turns = (1j * angles(q, 3, 4)).exp()
    back = nn.llama4_rope_forward(dq, dk, torch.view_as_real(turns), imag_sign=-1.0)
    torch.testing.assert_close(nn.llama4_rope_forward(dq, dk, turns, imag_sign=-1.0), back)
    return *nn.llama4_rope_forward(q, k, turns), *back


def mm_norm(x, phi, dy):
    out = torch.empty_like(dy)
    mix, invr = nn.mhc_mm_norm_fwd(x, phi, EPS, out_mix=out)
    return out, *nn.mhc_mm_norm_bwd(x, phi, mix, invr, dy)


ROWS, WIDTH, HEAD = (2, 3, 8), (8,), [(4, 8), (6, 8)]
CASES = {
    "swiglu": Case(
        [ROWS, ROWS],
        lambda a, b: F.silu(a / 2) * b,
        lambda a, b, dc: (nn.swiglu_forward(a, b, 0.5)[2], *nn.swiglu_backward(a, b, dc.view(6, 8), 0.5)),
    ),
    "packed swiglu": Case(
        [ROWS],
        lambda y: F.silu(y[..., :4]) * y[..., 4:],
        lambda y, dc: (nn.swiglu_fused_gate_up_forward(y)[1], nn.swiglu_fused_gate_up_backward(y, dc)),
    ),
    "geglu": Case(
        [ROWS, ROWS],
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        lambda a, b, dc: (nn.geglu_forward(a, b)[2], *nn.geglu_backward(a, b, dc)),
    ),
    "relu squared": Case(
        [ROWS], lambda x: x.relu() ** 2, lambda x, dy: (nn.relu_squared_forward(x), nn.relu_squared_backward(x, dy))
    ),
    "dyt": Case(
        [ROWS, (1,), WIDTH, WIDTH],
        lambda x, a, g, b: (a * x).tanh() * g + b,
        lambda x, a, g, b, dy: (nn.liger_dyt_fwd(x, a, g, b), *nn.liger_dyt_bwd(dy, x, a, g, b)),
    ),
    "add rms norm": Case([ROWS, ROWS, WIDTH], lambda x, r, w: (rms(x + r) * (1 + w), x + r), add_rms_norm),
    "layer norm": Case([ROWS, WIDTH, WIDTH], lambda x, w, b: F.layer_norm(x, WIDTH, w, b, EPS), layer_norm),
    "group norm": Case([(2, 4, 3, 2), (4,), (4,)], lambda x, w, b: F.group_norm(x, 2, w, b, EPS), group_norm),
    "poly norm": Case(
        [ROWS, (3,), ()], lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b, poly_norm
    ),
    "modulated norm": Case(
        [ROWS, WIDTH, (2, 8), (2, 8)], lambda x, w, a, b: rms(x) * (1 + w) * (1 + a[:, None]) + b[:, None], modulated
    ),
    "cross entropy": Case(
        [(4, 8)], lambda x: F.cross_entropy(x, labels(x), label_smoothing=0.1, reduction="none"), cross_entropy
    ),
    "fused cross entropy": Case(
        [*HEAD, (6,)], lambda x, w, b: F.cross_entropy(x @ w.T + b, labels(x)), fused_cross_entropy
    ),
    "fused cross entropy of each token": Case(
        HEAD, lambda x, w: F.cross_entropy(x @ w.T, labels(x), reduction="none"), fused_cross_entropy_of_each
    ),
    "jsd": Case([(4, 8)], lambda x: jsd(x, teacher(x)), plain_jsd),
    "kl": Case([(4, 8)], lambda x: F.kl_div(x, teacher(x), reduction="sum", log_target=True), kl),
    "tvd": Case([(4, 8)], lambda x: (x - teacher(x)).abs() / 2, tvd),
    "fused jsd": Case(
        HEAD, lambda x, w: jsd((x @ w.T).log_softmax(1), (teacher(x) @ w.detach().T).log_softmax(1)), fused_jsd
    ),
    "fused kl": Case(
        HEAD, lambda x, w: F.kl_div((x @ w.T).log_softmax(1), teacher(x, 6).softmax(1), reduction="sum"), fused_kl
    ),
    "ce and tvd": Case([(4, 8)], plain_ce_tvd, ce_tvd),
    "score centring": Case(
        HEAD, lambda x, w: F.cross_entropy(x @ w.T, labels(x).clamp(min=0), reduction="sum"), reinforce
    ),
    "mrope": Case([(1, 2, 3, 8), (1, 1, 3, 8)], plain_mrope, mrope),
    "llama 4 rope": Case([(1, 3, 2, 8), (1, 3, 1, 8)], plain_llama4_rope, llama4_rope),
    "mhc matmul": Case([(4, 8), (8, 3)], lambda x, phi: rms(x) @ phi, mm_norm, has_kernel=False),
    "mhc pre": Case(
        [(3, 2, 8), (3, 2)],
        lambda x, h: (x * h[..., None]).sum(1),
        lambda x, h, dy: (nn.mhc_pre_fwd(x, h), *nn.mhc_pre_bwd(x, h, dy)),
    ),
    "mhc post": Case(
        [(3, 2, 8), (3, 8), (3, 2), (3, 2, 2)],
        lambda x, f, post, res: res @ x + post[..., None] * f[:, None],
        lambda *tensors: (nn.mhc_post_res_fwd(*tensors[:4]), *nn.mhc_post_res_bwd(*tensors)),
    ),
}


@pytest.mark.parametrize("route", ["kernel", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_a_forward_and_its_backward(device, name, route):
    case = CASES[name]
    place = (
        {"device": device, "dtype": torch.float32} if route == "kernel" else {"device": "cpu", "dtype": torch.float64}
    )
    exact = [torch.randn(shape).double().requires_grad_() for shape in case.shapes]
    outputs = as_tuple(case.plain(*exact))
    upstream = [torch.randn(y.shape).double() for y in outputs]
    want = outputs + torch.autograd.grad(outputs, exact, upstream)
    given = [x.detach().to(**place, copy=True).requires_grad_(x.requires_grad) for x in exact + upstream]
    with recording() as launched, torch.no_grad():
        got = case.by_hand(*given)
    assert bool(launched) == (case.has_kernel and route == "kernel")
    assert not any(result.requires_grad for result in got)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)
    torch.testing.assert_close(given, exact + upstream, rtol=0, atol=0, check_dtype=False, check_device=False)


def test_mhc_s_coefficients_in_two_steps_are_the_op_s(device):
    x, phi, b, *alphas = (randn(*shape, device=device) for shape in ((3, 2, 4), (8, 8), (8,), (1,), (1,), (1,)))
    options = {"tmax": 3, "sinkhorn_eps": 0.01}
    more = {"pre_eps": 0.1, "post_mult": 1.5}
    want = nn.liger_mhc_coeffs(x, phi, b, *alphas, allow_fp32=True, rms_eps=EPS, **options, **more)
    mix, _ = nn.mhc_mm_norm_fwd(x.flatten(1), phi, EPS)
    *got, history = nn.mhc_split_sinkhorn_fwd(mix, b, *alphas, return_hist=True, **options, **more)
    torch.testing.assert_close([*got, history[:, 2]], [*want, want[2]])
    upstream = torch.randn_like(want[2])
    (d_bias,) = torch.autograd.grad(want[2], b, upstream)
    torch.testing.assert_close(nn.mhc_sinkhorn_bwd(mix, b, alphas[2], upstream, **options).sum(0).flatten(), d_bias[4:])


def test_neighborhood_attention_s_weights_give_its_output(device):
    q, k, v = (randn(1, 2, 7, 8, device=device) for _ in range(3))
    output, weights, _ = nn.fused_neighborhood_attention_forward(q, k, v, kernel_size=3, dilation=2)
    torch.testing.assert_close(weights @ v, output)


def test_statistics_and_gradients_of_another_shape_are_refused(device):
    x, w = randn(*ROWS, device=device), randn(*WIDTH, device=device)
    _, _, mean, rstd, *_ = nn.layer_norm_forward(x, w, w, EPS)
    for name, call in (
        ("RSTD", lambda: nn.layer_norm_backward(x, x, w, w, mean, rstd[1:])),
        ("dY", lambda: nn.layer_norm_backward(x[1:], x, w, w, mean, rstd)),
        ("incoming gradient", lambda: nn.geglu_backward(x, x, x[1:])),
        ("grad_output", lambda: nn.fused_linear_cross_entropy_backward(w, x, None, None)),
    ):
        with pytest.raises(ValueError, match=name):
            call()
