"""mHC's steps one by one, on flat tokens. A result goes into its `out_*` tensor, if that is given.

The op computes the coefficients in one piece, so their two steps are PyTorch's here.
"""

import math

import torch
from torch import Tensor

from ..._runtime import check_count, check_shape
from ...ops._shared.outputs import at_least_fp32
from ...ops.mhc_post.op import liger_mhc_post_res
from ...ops.mhc_pre.op import liger_mhc_pre
from ._autograd import gradients

__all__ = [
    "mhc_mm_norm_bwd",
    "mhc_mm_norm_fwd",
    "mhc_post_res_bwd",
    "mhc_post_res_fwd",
    "mhc_pre_bwd",
    "mhc_pre_fwd",
    "mhc_sinkhorn_bwd",
    "mhc_split_sinkhorn_fwd",
]
Out = Tensor | None


def _wide(x: Tensor) -> Tensor:
    return x.to(at_least_fp32(x.dtype))


def _delivered(results: tuple[Tensor, ...], **outs: Out) -> tuple[Tensor, ...]:
    pairs = list(zip(results, outs.items(), strict=True))
    for result, (name, out) in pairs:
        check_shape(result.shape, **{name: out})
    return tuple(result if out is None else out.copy_(result) for result, (_, out) in pairs)


@torch.no_grad()
def mhc_mm_norm_fwd(
    x: Tensor,
    phi: Tensor,
    eps: float,
    *,
    out_mix: Out = None,
    out_invr: Out = None,
    block_n: int = 32,
    block_k: int = 256,
    block_m: int = 32,
    num_warps: int = 4,
) -> tuple[Tensor, ...]:
    """`x @ phi` over each row's root mean square, and the inverse of that."""
    invr = (_wide(x).square().mean(1) + eps).rsqrt()
    return _delivered((_wide(x) @ _wide(phi) * invr[:, None], invr), out_mix=out_mix, out_invr=out_invr)


@torch.no_grad()
def mhc_mm_norm_bwd(
    x: Tensor,
    phi: Tensor,
    mix: Tensor,
    invr: Tensor,
    grad_mix: Tensor,
    *,
    out_grad_x: Out = None,
    out_grad_phi: Out = None,
    block_n: int = 32,
    block_k: int = 256,
    block_m: int = 32,
    num_warps: int = 4,
) -> tuple[Tensor, ...]:
    d_product = grad_mix * invr[:, None]
    through_norm = (grad_mix * mix).sum(1, keepdim=True) * invr[:, None].square() / x.shape[1]
    dx, d_phi = d_product @ _wide(phi).T - through_norm * x, _wide(x).T @ d_product
    return _delivered((dx.to(x.dtype), d_phi.to(phi.dtype)), out_grad_x=out_grad_x, out_grad_phi=out_grad_phi)


def _sinkhorn_steps(logits: Tensor, tmax: int, eps: float) -> list[Tensor]:
    steps: list[Tensor] = []
    for _ in range(check_count("tmax", tmax)):
        rows = steps[-1] / (steps[-1].sum(2, keepdim=True) + eps) if steps else logits.softmax(2) + eps
        steps.append(rows / (rows.sum(1, keepdim=True) + eps))
    return steps


def _residual_logits(mix: Tensor, b: Tensor, alpha_res: Tensor) -> Tensor:
    streams = math.isqrt(mix.shape[1] + 1) - 1
    if streams * (streams + 2) != mix.shape[1]:
        raise ValueError(f"mix must have N x N + 2 x N columns for N streams, not {mix.shape[1]}")
    check_shape(mix.shape[1:], b=b)
    return (_wide(mix) * alpha_res + b)[:, 2 * streams :].unflatten(1, (streams, streams))


@torch.no_grad()
def mhc_split_sinkhorn_fwd(
    mix: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    tmax: int,
    pre_eps: float,
    sinkhorn_eps: float,
    post_mult: float,
    out_hpre: Out = None,
    out_hpost: Out = None,
    out_hres: Out = None,
    out_hist: Out = None,
    return_hist: bool = False,
    num_warps: int = 1,
) -> tuple[Tensor, ...]:
    """`h_pre`, `h_post` and `h_res`; with `return_hist`, also the last after each iteration."""
    steps = _sinkhorn_steps(_residual_logits(mix, b, alpha_res), tmax, sinkhorn_eps)
    streams = steps[0].shape[1]
    pre = (_wide(mix) * alpha_pre + b)[:, :streams].sigmoid() + pre_eps
    post = (_wide(mix) * alpha_post + b)[:, streams : 2 * streams].sigmoid() * post_mult
    results = _delivered((pre, post, steps[-1]), out_hpre=out_hpre, out_hpost=out_hpost, out_hres=out_hres)
    return results + _delivered((torch.stack(steps, 1),), out_hist=out_hist) if return_hist else results


@torch.no_grad()
def mhc_sinkhorn_bwd(
    mix: Tensor,
    b: Tensor,
    alpha_res: Tensor,
    grad_hres: Tensor,
    *,
    tmax: int,
    sinkhorn_eps: float,
    hist: Tensor | None = None,
    out_grad_logits: Out = None,
    num_warps: int = 1,
) -> Tensor:
    """The gradient of `h_res`'s logits. The iterations run again, so `hist` is not read."""
    logits = _residual_logits(mix, b, alpha_res)
    grads = gradients(lambda logits: _sinkhorn_steps(logits, tmax, sinkhorn_eps)[-1], (logits,), grad_hres)
    return _delivered(grads, out_grad_logits=out_grad_logits)[0]


@torch.no_grad()
def mhc_pre_fwd(
    x: Tensor, h_pre: Tensor, *, out: Out = None, block_n: int = 32, block_c: int = 128, num_warps: int = 4
) -> Tensor:
    return _delivered((liger_mhc_pre(x, h_pre),), out=out)[0]


@torch.no_grad()
def mhc_pre_bwd(
    x: Tensor,
    h_pre: Tensor,
    grad_out: Tensor,
    *,
    out_grad_x: Out = None,
    out_grad_h: Out = None,
    block_n: int = 32,
    block_c: int = 128,
    num_warps: int = 4,
) -> tuple[Tensor, ...]:
    return _delivered(gradients(liger_mhc_pre, (x, h_pre), grad_out), out_grad_x=out_grad_x, out_grad_h=out_grad_h)


@torch.no_grad()
def mhc_post_res_fwd(
    x: Tensor,
    f_out: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    *,
    out: Out = None,
    block_n: int | None = None,
    block_c: int | None = None,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> Tensor:
    return _delivered((liger_mhc_post_res(x, f_out, h_post, h_res),), out=out)[0]


@torch.no_grad()
def mhc_post_res_bwd(
    x: Tensor,
    f_out: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    grad_out: Tensor,
    *,
    out_grad_x: Out = None,
    out_grad_f: Out = None,
    out_grad_hpost: Out = None,
    out_grad_hres: Out = None,
    block_n: int | None = None,
    block_c: int | None = None,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> tuple[Tensor, ...]:
    return _delivered(
        gradients(liger_mhc_post_res, (x, f_out, h_post, h_res), grad_out),
        out_grad_x=out_grad_x,
        out_grad_f=out_grad_f,
        out_grad_hpost=out_grad_hpost,
        out_grad_hres=out_grad_hres,
    )
