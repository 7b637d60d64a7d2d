"""The forward and backward of attention residuals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .._shared.partial_sums import PartialSum
from .._shared.streams import GpuTile, not_contiguous, plan_streams
from .kernels import attn_res_backward_kernel, attn_res_dots_kernel, attn_res_kernel
from .reference import AttnResGrads, AttnResResult, check

_WHOLE_FORWARD = GpuTile(elements=32768, warps=8)
_WHOLE_BACKWARD = GpuTile(elements=32768, warps=16, stages=3)
_PART = GpuTile(elements=8192, warps=4, stages=3)


def _count_tokens(V: Layout) -> int:
    return math.prod(V.shape[1:-1])


def _tiles(V: Layout, whole: GpuTile, *, passes: int, fp32_values: int) -> rt.Tiles:
    """`whole` is for a token that fits it."""
    on_gpu = whole if rt.ceil_pow2(V.shape[0]) * V.width <= whole.elements else _PART
    return plan_streams(V, V.shape[0], on_gpu, streamed=passes * V.dtype.itemsize, fp32_values=fp32_values)


def _sizes(V: Layout, tiles: rt.Tiles) -> dict[str, int]:
    return {"n_tokens": _count_tokens(V), "N": V.shape[0], "WIDTH": V.width, "SLOTS": tiles.rows, "COLS": tiles.cols}


@rt.planned
def _plan_forward(V: Layout, w_query: Layout, w_norm: Layout, eps: float) -> rt.Launch:
    check(V, w_query, w_norm, eps)
    tiles = _tiles(V, _WHOLE_FORWARD, passes=3, fp32_values=5)
    programs, copy = tiles.grid(_count_tokens(V)), not_contiguous(V, w_query, w_norm)
    return rt.Launch(attn_res_kernel, V.device, tiles, programs, copy=copy, eps=float(eps), **_sizes(V, tiles))


class _BackwardPlan(NamedTuple):
    dots: rt.Launch | None
    launch: rt.Launch
    query_sum: PartialSum
    norm_sum: PartialSum


@rt.planned
def _plan_backward(V: Layout, w_query: Layout, w_norm: Layout, dy: Layout) -> _BackwardPlan:
    tiles, n_tokens = _tiles(V, _WHOLE_BACKWARD, passes=1, fp32_values=8), _count_tokens(V)
    across, dots = rt.ceil_div(V.width, tiles.cols), None
    if across > 1:
        dots = rt.Launch(attn_res_dots_kernel, V.device, tiles, tiles.grid(n_tokens), copy=(), **_sizes(V, tiles))
    resident = 1 if tiles.unfused else max(1, 16 // tiles.warps)
    n_parts = max(1, min(n_tokens, resident * rt.chip(V.device).cores // across))
    launch = rt.Launch(
        attn_res_backward_kernel,
        V.device,
        tiles,
        programs=tiles.grid(across * n_parts),
        copy=(),
        n_parts=n_parts,
        STAGES=tiles.stages,
        **_sizes(V, tiles),
    )
    return _BackwardPlan(dots, launch, PartialSum(w_query, n_parts), PartialSum(w_norm, n_parts))


def _empty_result(V: Tensor, **_: object) -> AttnResResult:
    shares = V.new_empty((*V.shape[1:-1], V.shape[0]), dtype=torch.float32)
    return AttnResResult(V.new_empty(V.shape[1:]), shares, rstd=torch.empty_like(shares))


@rt.op_pass("attn_res_forward", outputs=_empty_result)
def forward(V: Tensor, w_query: Tensor, w_norm: Tensor, eps: float) -> AttnResResult:
    launch = _plan_forward(layout(V), layout(w_query), layout(w_norm), eps)
    result = _empty_result(V)
    launch(V, w_query, w_norm, *result)
    return result


def _empty_grads(V: Tensor, w_query: Tensor, w_norm: Tensor, **_: object) -> AttnResGrads:
    return AttnResGrads(empty_like(V), empty_like(w_query), empty_like(w_norm))


@rt.op_pass("attn_res_backward", outputs=_empty_grads)
def backward(V: Tensor, w_query: Tensor, w_norm: Tensor, dy: Tensor, shares: Tensor, rstd: Tensor) -> AttnResGrads:
    """`shares` and `rstd` are as the forward gave them."""
    inputs = V.contiguous(), w_query.contiguous(), w_norm.contiguous(), dy.contiguous()
    plan, grads = _plan_backward(*map(layout, inputs)), _empty_grads(V, w_query, w_norm)
    dots = dshares = None
    if plan.dots is not None:
        dots, dshares = torch.empty_like(shares), torch.empty_like(shares)
        plan.dots(*inputs, dots, dshares)
    query_parts, norm_parts = plan.query_sum.parts_for(grads.w_query), plan.norm_sum.parts_for(grads.w_norm)
    plan.launch(*inputs, shares, rstd, dots, dshares, grads.V, query_parts, norm_parts)
    plan.query_sum.add_up(query_parts, grads.w_query)
    plan.norm_sum.add_up(norm_parts, grads.w_norm)
    return grads
