"""Neighbourhood attention's forward and backward on the kernel."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .kernels import band_kernel
from .reference import Neighborhood

Mode = Literal["dot", "gather", "scatter"]


class Attended(NamedTuple):
    output: Tensor
    weights: Tensor  #: the band of probabilities


class QkvWanted(NamedTuple):
    q: bool
    k: bool
    v: bool


class QkvGrads(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


@rt.planned
def _plan(a: Layout, b: Layout, mode: Mode, window: Neighborhood) -> rt.Launch:
    batch, heads, n_rows, width = a.shape
    size, streamed = rt.ceil_pow2(width), a.dtype.itemsize + b.dtype.itemsize
    tiles = rt.plan_tiles(rt.chip(a.device), rt.Pattern.ROWS, size, streamed=streamed, fp32_values=5)
    n_tiles = batch * heads * rt.ceil_div(n_rows, tiles.rows) if width else 0
    (a_batch, a_head, a_row, _), (b_batch, b_head, b_row, _) = a.strides, b.strides
    return rt.Launch(
        band_kernel,
        a.device,
        tiles,
        programs=tiles.grid(n_tiles),
        n_tiles=n_tiles,
        n_rows=n_rows,
        heads=heads,
        a_batch=a_batch,
        a_head=a_head,
        a_row=a_row,
        b_batch=b_batch,
        b_head=b_head,
        b_row=b_row,
        step=-window.step if mode == "scatter" else window.step,
        scale=window.scale,
        MODE=mode,
        TAPS=window.taps,
        WIDTH=width,
        ROWS=tiles.rows,
        COLS=max(tiles.cols, size),
        UNROLL=window.taps if window.taps <= tiles.unroll else 1,
    )


def _launch(a: Tensor, b: Tensor, band: Tensor, mode: Mode, window: Neighborhood) -> None:
    a, b = (x if x.stride(3) == 1 else x.contiguous() for x in (a, b))
    _plan(layout(a), layout(b), mode, window)(a, b, band)


def _new_band(like: Tensor, window: Neighborhood, fill: float = 0.0) -> Tensor:
    batch, heads, n_tokens, _ = like.shape
    return like.new_full((batch, heads, window.taps, n_tokens), fill, dtype=torch.float32)


def _empty_sequence(like: Tensor) -> Tensor:
    """Tokens stay outside heads if they were, so that neither side of a projection needs a copy."""
    order = (0, 2, 1, 3) if like.stride(1) < like.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _dots(a: Tensor, b: Tensor, window: Neighborhood, *, outside: float) -> Tensor:
    band = _new_band(a, window, outside)
    _launch(a, b, band, "dot", window)
    return band


def _mix(b: Tensor, band: Tensor, mode: Mode, window: Neighborhood, *, like: Tensor) -> Tensor:
    mixed = _empty_sequence(like)
    _launch(mixed, b, band.contiguous(), mode, window)
    return mixed


@rt.op_pass("neighborhood_forward", outputs=lambda q, window, **_: Attended(_empty_sequence(q), _new_band(q, window)))
def forward(q: Tensor, k: Tensor, v: Tensor, window: Neighborhood) -> Attended:
    weights = _dots(q, k, window, outside=-math.inf).softmax(2)
    return Attended(_mix(v, weights, "gather", window._replace(scale=1.0), like=q), weights)


def _empty_grads(q: Tensor, k: Tensor, v: Tensor, wanted: QkvWanted, **_: object) -> QkvGrads:
    return QkvGrads(*(_empty_sequence(x) if wants else None for x, wants in zip((q, k, v), wanted, strict=True)))


@rt.op_pass("neighborhood_backward", outputs=_empty_grads)
def backward(
    q: Tensor, k: Tensor, v: Tensor, weights: Tensor, dy: Tensor, window: Neighborhood, wanted: QkvWanted
) -> QkvGrads:
    unscaled = window._replace(scale=1.0)
    if wanted.q or wanted.k:
        d_scores = rt.private.softmax_backward(_dots(dy, v, unscaled, outside=0.0), weights, axis=2)
    return QkvGrads(
        q=_mix(k, d_scores, "gather", window, like=q) if wanted.q else None,
        k=_mix(q, d_scores, "scatter", window, like=k) if wanted.k else None,
        v=_mix(dy, weights, "scatter", unscaled, like=v) if wanted.v else None,
    )
