"""A forward and its backward as separate calls, for callers that schedule them inside an autograd Function."""

import torch
from torch import Tensor

from .._runtime import REFERENCE, check_floats, route, waited
from ..ops.norm import passes
from ..ops.norm.passes import NormSaved, NormWanted
from ..ops.norm.reference import NormOptions
from .functional import liger_rms_norm, rounding_of
from .rotary import Pair, liger_rotary_pos_emb, tables

__all__ = ["rms_norm_backward", "rms_norm_forward", "rope_backward", "rope_forward"]


def _options(W: Tensor | None, eps: float, offset: float, casting_mode: str | int) -> NormOptions:
    return NormOptions(eps, weight_offset=0.0 if W is None else offset, rounding=rounding_of(casting_mode))


@torch.no_grad()
def rms_norm_forward(
    X: Tensor, W: Tensor | None, eps: float, offset: float, casting_mode: str, row_mode: bool | None
) -> tuple[Tensor, Tensor, Tensor, int, int, str]:
    """The result, then what `rms_norm_backward` takes: X as rows, RSTD, BLOCK_SIZE, num_warps and casting_mode.

    The planner chooses the tiles, so BLOCK_SIZE and num_warps are 0, and neither they nor `row_mode` are read.
    """
    X, W = waited((X, W))
    if route(X, W) == REFERENCE:
        y = liger_rms_norm(X, W, eps, offset, casting_mode)
        rstd = (X.to(torch.promote_types(X.dtype, torch.float32)).square().mean(-1) + eps).rsqrt()
    else:
        result = passes.forward(X, W, _options(W, eps, offset, casting_mode), keep_stats=True)
        assert result.stats is not None
        y, rstd = result.output, result.stats
    return y, X.reshape(rstd.numel(), X.shape[-1]), rstd.flatten(), 0, 0, casting_mode


@torch.no_grad()
def rms_norm_backward(
    dY: Tensor,
    X: Tensor,
    W: Tensor | None,
    RSTD: Tensor,
    offset: float,
    casting_mode: str | int,
    BLOCK_SIZE: int,
    num_warps: int,
    in_place: bool,
    row_mode: bool | None,
    needs_dw: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of X, in dY's shape, and of W."""
    check_floats(X=X, dY=dY, W=W, RSTD=RSTD)
    dY, X, W, RSTD = waited((dY, X, W, RSTD))
    width = X.shape[-1]
    if dY.numel() != X.numel() or dY.shape[-1] != width:
        raise ValueError(f"dY must have the rows of X, {tuple(X.shape)}, not shape {tuple(dY.shape)}")
    if RSTD.numel() * width != X.numel() or RSTD.dtype.itemsize < 4:
        raise ValueError("RSTD must be the one that rms_norm_forward returned for this X")
    if W is not None and W.shape != (width,):
        raise ValueError(f"W must have shape ({width},), not {tuple(W.shape)}")
    x, dy, rstd = X.reshape(RSTD.numel(), width), dY.reshape(RSTD.numel(), width), RSTD.flatten().contiguous()
    dw_dtype = None if W is None or needs_dw is False else W.dtype
    options = _options(W, 0.0, offset, casting_mode)
    if route(x, dy, W, rstd) != REFERENCE:
        grads = passes.backward(NormSaved(x, W, rstd[None]), dy, options, NormWanted(weight_grad=dw_dtype is not None))
        return grads.input.view(dY.shape), grads.weight
    unit, dy = x * rstd[:, None], dy.to(rstd.dtype)
    d_unit = dy if W is None else dy * (W.to(rstd.dtype) + offset)
    dx = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * rstd[:, None]
    return dx.to(X.dtype).reshape(dY.shape), None if dw_dtype is None else (dy * unit).sum(0).to(dw_dtype)


@torch.no_grad()
def rope_forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The turned q and k, then the tables for `rope_backward`."""
    return *liger_rotary_pos_emb(q, k, cos, sin, position_ids, unsqueeze_dim, rotary_dim), cos, sin


@torch.no_grad()
def rope_backward(
    dq: Tensor,
    dk: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> Pair:
    """The gradients of q and k: the transposed rotation, in which each channel takes minus its partner's sine."""
    check_floats(dq=dq, cos=cos, sin=sin)
    cos, sin, rotary_dim = tables(dq, cos, sin, position_ids, unsqueeze_dim, rotary_dim)
    if sin.shape[-1] == rotary_dim:
        sin = sin.roll(sin.shape[-1] // 2, -1)
    return liger_rotary_pos_emb(dq, dk, cos, -sin, None, unsqueeze_dim, rotary_dim)
