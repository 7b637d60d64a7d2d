"""Attention residuals (arXiv:2603.15031), with Liger-Kernel's names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.attn_res import passes
from ..ops.attn_res.op import liger_attn_res, stacked
from ..ops.attn_res.reference import check, reference, reference_backward

__all__ = ["LigerAttnResFunction", "attn_res_backward", "attn_res_forward", "liger_attn_res"]


class LigerAttnResFunction:
    @staticmethod
    def apply(V_stacked: Tensor, w_query: Tensor, w_norm: Tensor, eps: float) -> Tensor:
        return liger_attn_res(V_stacked, w_query, w_norm, eps)


@torch.no_grad()
def attn_res_forward(
    blocks: Tensor | Sequence[Tensor], w_query: Tensor, w_norm: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, then what `attn_res_backward` takes: the blocks as (blocks, tokens, width), `Alpha` and `RSTD`."""
    V, w_query, w_norm = rt.waited((stacked(blocks), w_query, w_norm))
    check(V, w_query, w_norm, eps)
    V_3d = V.reshape(len(V), V.shape[1:-1].numel(), V.shape[-1])
    forward = reference if rt.route(V, w_query, w_norm) == rt.REFERENCE else passes.forward
    result = forward(V_3d, w_query, w_norm, eps)
    return result.output.reshape(V.shape[1:]), V_3d, result.shares, result.rstd


@torch.no_grad()
def attn_res_backward(
    dh: Tensor, V_3d: Tensor, w_query: Tensor, w_norm: Tensor, Alpha: Tensor, RSTD: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `V_3d`, `w_query` and `w_norm`, from that of the result. The forward's `eps` is in `RSTD`."""
    check(V_3d, w_query, w_norm, eps)
    rt.require(dh=dh, Alpha=Alpha, RSTD=RSTD)
    rt.check_floats(V_3d=V_3d, dh=dh, Alpha=Alpha, RSTD=RSTD)
    dh, V_3d, w_query, w_norm, Alpha, RSTD = rt.waited((dh, V_3d, w_query, w_norm, Alpha, RSTD))
    dy = dh.reshape(dh.shape[:-1].numel(), dh.shape[-1])
    rt.check_shape(V_3d.shape[1:], dh=dy)
    rt.check_shape((len(dy), len(V_3d)), Alpha=Alpha, RSTD=RSTD)
    if rt.route(V_3d, w_query, w_norm, dy, Alpha, RSTD) == rt.REFERENCE:
        return reference_backward(V_3d, w_query, w_norm, dy, Alpha, RSTD)
    return passes.backward(V_3d, w_query, w_norm, dy, Alpha.float().contiguous(), RSTD.float().contiguous())
