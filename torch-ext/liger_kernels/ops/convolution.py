"""A depthwise convolution of lower triangular matrices, of which the lower triangle is kept.

Multi-token attention has few channels and large matrices, where torch's depthwise kernels leave most of a GPU idle.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import Maybe, load, store

#: where the first tap lies from an output (down, across), the distance between taps, and the output's height and width
Window = tuple[int, int, int, int, int, int]


@jit
def _lower(X, row, first, height, width, COLS: tl.constexpr):
    """A row from column `first` on, with 0 outside the triangle. Ascend takes a lower bound on columns only in 1-D."""
    span, end = tl.arange(0, COLS), tl.where((row >= 0) & (row < height), tl.minimum(row + 1, width), 0)
    high = tl.minimum(tl.maximum(end - first, 0), COLS)
    low = tl.minimum(tl.maximum(-first, 0), high)
    return load(X + (row.to(tl.int64) * width + first) + span, (span >= low) & (span < high))


@jit
def _convolution_kernel(
    X, W, B, SEEN, OUT, PARTS, n_tiles, channels, height, width, top, left, down, across, out_height, out_width,
    TALL: tl.constexpr, WIDE: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """With the window mirrored this is the backward. SEEN is then the forward's input, and PARTS each tile's dW."""
    span, in_row = tl.arange(0, COLS), tl.cdiv(out_width, COLS)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        matrix, i, j = (tile // in_row // out_height).to(tl.int64), tile // in_row % out_height, tile % in_row * COLS
        target, total = matrix * out_height * out_width, tl.zeros((COLS,), tl.float32)
        if j <= i:
            if PARTS is not None:
                seen = _lower(SEEN + target, i, j, out_height, out_width, COLS)
            for tap in range(TALL * WIDE):
                row, first = i + top + tap // WIDE * down, j + left + tap % WIDE * across
                values = _lower(X + matrix * height * width, row, first, height, width, COLS)
                total += values * tl.load(W + matrix % channels * (TALL * WIDE) + tap).to(tl.float32)
                if PARTS is not None:
                    tl.store(PARTS + tl.cast(tile, tl.int64) * (TALL * WIDE) + tap, tl.sum(seen * values))
            if B is not None:
                total += tl.load(B + matrix % channels).to(tl.float32)
            total = tl.where(span.to(tl.float32) <= i - j, total, 0.0)
        store(OUT + (target + i.to(tl.int64) * out_width + j) + span, total, span < out_width - j)


@rt.planned
def _plan(inputs: tuple[Any, ...], window: tuple[int, ...]) -> tuple[rt.Launch, int]:
    x, weight = (rt.Spec(*t) for t in inputs[:2])
    (tall, wide), (top, left, down, across, out_height, out_width) = weight.shape[2:], window
    (batch, channels, height, width), target = x.shape, rt.chip(x.device)
    tiles = rt.plan_tiles(target, rt.Pattern.ROWS, min(rt.ceil_pow2(out_width), 512), 3 * x.dtype.itemsize, 6)
    tiles = tiles._replace(warps=1)  # so that a tap's sum needs no barrier
    each = out_height * rt.ceil_div(out_width, tiles.cols)
    n_tiles, copy = batch * channels * each, [i for i, t in enumerate(inputs) if t]
    return rt.Launch(
        _convolution_kernel, x.device, tiles, tiles.grid(n_tiles), copy, n_tiles=n_tiles,
        channels=channels, height=height, width=width, top=top, left=left, down=down, across=across,
        out_height=out_height, out_width=out_width, TALL=tall, WIDE=wide, COLS=tiles.cols,
    ), each  # fmt: skip


def _outputs(x: Tensor, weight: Tensor, bias: Maybe, seen: Maybe, window: Window) -> Any:
    return x.new_empty((*x.shape[:2], *window[4:])), None if seen is None else weight.new_empty(weight.shape)


@rt.opaque(
    "convolution(Tensor x, Tensor weight, Tensor? bias, Tensor? seen, SymInt[] window) -> (Tensor, Tensor?)", _outputs
)
def _launch(x: Tensor, weight: Tensor, bias: Maybe, seen: Maybe, window: Window) -> Any:
    launch, each = _plan(tuple(map(rt.spec, (x, weight, bias, seen))), tuple(window))
    out, dw = _outputs(x, weight, bias, seen, window)
    parts = None if dw is None else x.new_zeros((*x.shape[:2], each, *dw.shape[1:]), dtype=torch.float32)
    launch(x, weight, bias, seen, out, parts)
    return out, None if parts is None else dw.copy_(parts.sum((0, 2)))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, window: Window) -> Tensor:
        ctx.save_for_backward(weight, x if weight.requires_grad else None)
        ctx.window, ctx.biased = (*(-n for n in window[:4]), *x.shape[2:]), bias is not None and bias.requires_grad
        return _launch(x, weight, bias, None, window)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("multi-token attention")
        weight, x = ctx.saved_tensors
        return *_launch(dy, weight, None, x, ctx.window), dy.tril().sum((0, 2, 3)) if ctx.biased else None, None


def convolve(x: Tensor, weight: Tensor, bias: Maybe, window: Window) -> Tensor:
    """For tensors of one dtype that the kernels take. x is not read above its diagonal."""
    return rt.apply(_Convolution, x, weight, bias, window)
