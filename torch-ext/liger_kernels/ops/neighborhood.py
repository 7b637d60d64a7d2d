"""Attention to the neighbours on both sides of a token. The scores are a band, (batch, heads, taps, tokens), in fp32.

One kernel forms a band from two sequences, or a sequence from a band and another. That is both directions.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import load, store, tile_rows


def formula(q: Tensor, k: Tensor, v: Tensor, taps: int, step: int, scale: float) -> Tensor:
    def shifted(x: Tensor, fill: float = 0.0) -> list[Tensor]:
        x = F.pad(x.to(torch.promote_types(q.dtype, torch.float32)), (0, 0, *[taps // 2 * step] * 2), value=fill)
        return [x.narrow(-2, tap * step, q.shape[2]) for tap in range(taps)]

    scores = torch.stack([(q * near).sum(-1, keepdim=True) for near in shifted(k)]) * scale
    weights = (scores + torch.stack(shifted(q.new_zeros(1, 1, q.shape[2], 1), -math.inf))).softmax(0)
    return sum((w * near for w, near in zip(weights, shifted(v), strict=True)), torch.zeros_like(q)).to(q.dtype)


@jit
def _band_kernel(
    A, B, BAND, n_tiles, n_rows, heads, a_batch, a_head, a_row, b_batch, b_head, b_row, step, scale,
    MODE: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """With j the neighbour of i at tap t, "dot" gives BAND[t, i] = A[i] . B[j], and "gather" A[i] = the sum of
    BAND[t, i] * B[j]. "scatter" takes BAND[t, j], so with the step negated it is the transpose of "gather".
    """
    index, cols, down = tl.arange(0, ROWS), tl.arange(0, COLS)[None, :], tl.cdiv(n_rows, ROWS)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        batch, head = (tile // down // heads).to(tl.int64), (tile // down % heads).to(tl.int64)
        first = (tile % down).to(tl.int64) * ROWS
        rows, live = tile_rows(tile % down, n_rows, ROWS)
        a = A + batch * a_batch + head * a_head + rows * a_row + cols
        b = B + batch * b_batch + head * b_head + rows * b_row + cols
        own = load(a, live & (cols < WIDTH)) if MODE == "dot" else tl.zeros((ROWS, COLS), tl.float32)
        for tap in tl.range(TAPS, loop_unroll_factor=UNROLL):
            shift = tl.cast(tap - TAPS // 2, tl.int64) * step
            high = tl.minimum(tl.maximum(n_rows - first - tl.maximum(shift, 0), 0), ROWS)
            low = tl.minimum(tl.maximum(-first - shift, 0), high)  # on Ascend, low > high is a copy of negative size
            near = (index >= low.to(tl.int32)) & (index < high.to(tl.int32))
            other = load(b + shift * b_row, near[:, None] & (cols < WIDTH))
            at = ((batch * heads + head) * TAPS + tap) * n_rows + first + (shift if MODE == "scatter" else 0)
            if MODE == "dot":
                store(BAND + at + index, tl.sum(own * other, 1) * scale, near)
            else:
                own += load(BAND + at + index, near)[:, None] * other
        if MODE != "dot":
            store(a, own * scale, live & (cols < WIDTH))


@rt.planned
def _plan(a: Any, b: Any, mode: str, taps: int, step: int, scale: float) -> rt.Launch:
    a, b = rt.Spec(*a), rt.Spec(*b)
    batch, heads, n_rows, width = a.shape
    size = rt.ceil_pow2(width)
    tiles = rt.plan_tiles(rt.chip(a.device), rt.Pattern.ROWS, size, a.dtype.itemsize + b.dtype.itemsize, 5)
    n_tiles = batch * heads * rt.ceil_div(n_rows, tiles.rows) if width else 0
    return rt.Launch(
        _band_kernel, a.device, tiles, tiles.grid(n_tiles), n_tiles=n_tiles, n_rows=n_rows, heads=heads,
        a_batch=a.strides[0], a_head=a.strides[1], a_row=a.strides[2],
        b_batch=b.strides[0], b_head=b.strides[1], b_row=b.strides[2],
        step=step, scale=scale, MODE=mode, TAPS=taps, WIDTH=width, ROWS=tiles.rows, COLS=max(tiles.cols, size),
        UNROLL=taps if taps <= tiles.unroll else 1,
    )  # fmt: skip


def _launch(a: Tensor, b: Tensor, band: Tensor, mode: str, step: int, scale: float) -> None:
    a, b = (x if x.stride(3) == 1 else x.contiguous() for x in (a, b))
    _plan(rt.spec(a), rt.spec(b), mode, band.shape[2], step, scale)(a, b, band)


def _band(a: Tensor, b: Tensor, taps: int, step: int, scale: float, outside: float) -> Tensor:
    return a.new_full((*a.shape[:2], taps, a.shape[2]), outside, dtype=torch.float32)


@rt.opaque("band_dots(Tensor a, Tensor b, int taps, int step, float scale, float outside) -> Tensor", _band)
def dots(a: Tensor, b: Tensor, taps: int, step: int, scale: float, outside: float) -> Tensor:
    band = _band(a, b, taps, step, scale, outside)
    _launch(a, b, band, "dot", step, scale)
    return band


def _sequence(like: Tensor, *_: Any) -> Tensor:
    """Tokens stay outside heads if they were, so that neither side of a projection needs a copy."""
    order = (0, 2, 1, 3) if like.stride(1) < like.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


@rt.opaque("band_mix(Tensor like, Tensor b, Tensor band, str mode, int step, float scale) -> Tensor", _sequence)
def mix(like: Tensor, b: Tensor, band: Tensor, mode: str, step: int, scale: float) -> Tensor:
    a = _sequence(like)
    _launch(a, b, band.contiguous(), mode, step, scale)
    return a


class _Neighborhood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, taps: int, step: int, scale: float) -> Tensor:
        weights = dots(q, k, taps, step, scale, -math.inf).softmax(2)
        ctx.save_for_backward(q, k, v, weights)
        ctx.options = taps, step, scale, *(x.requires_grad for x in (q, k, v))
        return mix(q, v, weights, "gather", step, 1.0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("neighborhood attention")
        (q, k, v, weights), (taps, step, scale, want_q, want_k, want_v) = ctx.saved_tensors, ctx.options
        if want_q or want_k:
            ds = torch._softmax_backward_data(dots(dy, v, taps, step, 1.0, 0.0), weights, 2, torch.float32)
        dq = mix(q, k, ds, "gather", step, scale) if want_q else None
        dk = mix(k, q, ds, "scatter", -step, scale) if want_k else None
        return dq, dk, mix(v, dy, weights, "scatter", -step, 1.0) if want_v else None, None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, taps: int, step: int, scale: float) -> Tensor:
    """For (batch, heads, tokens, size) tensors that the caller has checked, and an odd number of taps."""
    if rt.route(q, k, v) == rt.FORMULA or q.shape[3] > 1024:  # the kernel takes a head whole
        return formula(q, k, v, taps, step, scale)
    return rt.apply(_Neighborhood, q, k, v, taps, step, scale)
