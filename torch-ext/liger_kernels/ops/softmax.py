"""Softmax and sparsemax. A row that fits a tile is read once, and a wider one again for each statistic.

With `above` set, the rows are causal: row i of each square matrix sees the columns up to i, and the result has
`above` rows of zeros on top, as a convolution over the queries wants them. A row that sees only -inf, as padding does,
then gives zeros.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import as_matrices, empty_like, load, store, tile_rows


def formula(x: Tensor, sparse: bool, above: int | None) -> Tensor:
    z = x.to(torch.promote_types(x.dtype, torch.float32))
    if above is not None:
        z = z.masked_fill(x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        blind = (z == -math.inf).all(-1, keepdim=True)
        z = z.masked_fill(blind, 0)
    if sparse and x.numel():
        z = z - z.detach().amax(-1, keepdim=True)
        ordered, ranks = z.detach().clamp(min=-2).sort(descending=True).values, z.new_ones(z.shape[-1]).cumsum(0)
        out = z < ordered.masked_fill(ordered * ranks <= ordered.cumsum(-1) - 1, 0).amin(-1, keepdim=True)
        level = (z.masked_fill(out, 0).sum(-1, keepdim=True) - 1) / (~out).sum(-1, keepdim=True)
        y = (z - level).masked_fill(out, 0).clamp(min=0).to(x.dtype)
    else:
        y = z.softmax(-1).to(x.dtype)
    return y if above is None else F.pad(y.masked_fill(blind, 0), (0, 0, above, 0))


@jit
def _place(tile, n_rows, width, above, CAUSAL: tl.constexpr, ROWS: tl.constexpr):
    """A tile's rows in x and in y, which of them exist, where their columns end, and the last that each one sees."""
    if CAUSAL:
        matrix, block = (tile // tl.cdiv(width, ROWS)).to(tl.int64), tile % tl.cdiv(width, ROWS)
        rows, live = tile_rows(block, width, ROWS)
        x_rows, y_rows = matrix * width + rows, matrix * (width + above) + above + rows
        end = tl.minimum(tl.cdiv(block * ROWS + ROWS, 16) * 16, width)  # a multiple of 16 keeps the loads wide
        last = (block * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.float32)
    else:
        x_rows, live = tile_rows(tile, n_rows, ROWS)
        y_rows, end, last = x_rows, width, 0.0
    return x_rows, y_rows, live, end, last


@jit
def _scores(X, cols, live, end, last, CAUSAL: tl.constexpr):
    x = tl.load(X + cols, mask=live & (cols < end), other=float("-inf")).to(tl.float32)
    return tl.where(cols.to(tl.float32) > last, float("-inf"), x) if CAUSAL else x


@jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True)


@jit
def _support(z, count, level):
    """The number and the sum of the values above level / count. With no division, a tie is seen as one."""
    return _total(tl.where(z * count > level, 1.0, 0.0)), _total(tl.where(z * count <= level, 0.0, z))


@jit
def _softmax_forward_kernel(
    X, Y, n_tiles, n_rows, width, above, stride,
    SPARSE: tl.constexpr, CAUSAL: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    span = tl.arange(0, COLS)[None, :]
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        x_rows, y_rows, live, end, last = _place(tile, n_rows, width, above, CAUSAL, ROWS)
        source = X + x_rows * stride
        x = _scores(source, span, live, end, last, CAUSAL)
        top = tl.maximum(tl.max(x, 1, keep_dims=True), -3.4028234663852886e38)  # finite, so -inf - top is no NaN
        count = _total(tl.exp(x - top))
        if not WHOLE:
            for start in range(COLS, end, COLS):
                part = _scores(source, start + span, live, end, last, CAUSAL)
                raised = tl.maximum(top, tl.max(part, 1, keep_dims=True))
                top, count = raised, count * tl.exp(top - raised) + _total(tl.exp(part - raised))
        seen = count  # 0 only for a row of -inf
        if SPARSE:  # Michelot's iteration: the threshold, level / count, rises from -1 until the support stays
            count, level = tl.full((ROWS, 1), 2.0**32, tl.float32), tl.full((ROWS, 1), -(2.0**32), tl.float32)
            dropped = tl.full((), 1.0, tl.float32)
            for _ in range(40):  # each step quarters count * (sum of y - 1). Ascend's compiler takes no `while`.
                if dropped > 0.0:
                    kept, total = _support(x - top, count, level)
                    if not WHOLE:
                        for start in range(COLS, end, COLS):
                            a, b = _support(_scores(source, start + span, live, end, last, CAUSAL) - top, count, level)
                            kept, total = kept + a, total + b
                    dropped = tl.max(count - kept)
                    level, count = tl.where(kept < count, total - 1.0, level), tl.minimum(kept, count)
        for start in range(0, COLS if WHOLE else width, COLS):
            z = (x if WHOLE else _scores(source, start + span, live, end, last, CAUSAL)) - top
            y = tl.where(z * count <= level, 0.0, z * count - level) if SPARSE else tl.exp(z)
            y *= 1.0 / count
            store(
                Y + y_rows * width + start + span,
                tl.where(seen == 0.0, 0.0, y) if CAUSAL else y,
                live & (start + span < width),
            )


@jit
def _sums(y, dy, SPARSE: tl.constexpr):
    """The weights' sum and dy's under them. Softmax sets dy apart where y is near 1, for there dy - sum cancels."""
    w = tl.where(y > 0.0, 1.0, y) if SPARSE else tl.where(y > 0.75, 0.0, y)
    return _total(w), _total(w * dy), _total(tl.where(y > 0.75, dy, 0.0))


@jit
def _softmax_backward_kernel(
    DY, Y, DX, n_tiles, n_rows, width, above, stride,
    SPARSE: tl.constexpr, CAUSAL: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    span = tl.arange(0, COLS)[None, :]
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        x_rows, y_rows, live, end, _ = _place(tile, n_rows, width, above, CAUSAL, ROWS)
        ys, dys = Y + y_rows * width + span, DY + y_rows * stride + span
        first_y, first_dy = load(ys, live & (span < end)), load(dys, live & (span < end))
        mass, along, pivot = _sums(first_y, first_dy, SPARSE)
        if not WHOLE:
            for start in range(COLS, end, COLS):
                seen = live & (start + span < end)
                a, b, c = _sums(load(ys + start, seen), load(dys + start, seen), SPARSE)
                mass, along, pivot = mass + a, along + b, pivot + c
        for start in range(0, COLS if WHOLE else width, COLS):
            y = first_y if WHOLE else load(ys + start, live & (start + span < end))
            dy = first_dy if WHOLE else load(dys + start, live & (start + span < end))
            dx = tl.where(y > 0.0, dy - along / mass, y) if SPARSE else y * (dy - pivot - (along - pivot * mass))
            store(DX + x_rows * width + start + span, dx, live & (start + span < width))


@rt.planned
def _plan(given: Any, sparse: bool, above: int | None, backward: bool) -> rt.Launch:
    """`given` is x, or dy. Its width is often a number of tokens, so only the tile's is compiled in."""
    given = rt.Spec(*given)
    n_rows, width = math.prod(given.shape[:-1]), given.shape[-1]
    (stride,), copy = as_matrices(given)
    streamed, live = given.dtype.itemsize * (2 + backward), 6 + 2 * sparse + (above is not None)
    tiles = rt.plan_tiles(rt.chip(given.device), rt.Pattern.ROWS, rt.ceil_pow2(width), streamed, live)
    matrices, height = (1, n_rows) if above is None else (math.prod(given.shape[:-2]), width)
    n_tiles = matrices * rt.ceil_div(height, tiles.rows) if width else 0
    kernel = _softmax_backward_kernel if backward else _softmax_forward_kernel
    return rt.Launch(
        kernel, given.device, tiles, tiles.grid(n_tiles), copy,
        n_tiles=n_tiles, n_rows=n_rows, width=width, above=above or 0, stride=stride,
        SPARSE=sparse, CAUSAL=above is not None, WHOLE=width <= tiles.cols, ROWS=tiles.rows, COLS=tiles.cols,
    )  # fmt: skip


def _taller(x: Tensor, rows: int | None) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-2] + rows, x.shape[-1])) if rows else empty_like(x)


@rt.opaque("softmax_forward(Tensor x, bool sparse, int? above) -> Tensor", lambda x, _, above: _taller(x, above))
def forward_pass(x: Tensor, sparse: bool, above: int | None) -> Tensor:
    y = _taller(x, above)
    if above:
        y[..., :above, :].zero_()
    _plan(rt.spec(x), sparse, above, False)(x, y)
    return y


def _gradient(dy: Tensor, y: Tensor, sparse: bool, above: int | None) -> Tensor:
    return _taller(y, above and -above)


@rt.opaque("softmax_backward(Tensor dy, Tensor y, bool sparse, int? above) -> Tensor", _gradient)
def backward_pass(dy: Tensor, y: Tensor, sparse: bool, above: int | None) -> Tensor:
    dx = _gradient(dy, y, sparse, above)
    _plan(rt.spec(dy), sparse, above, True)(dy, y.contiguous(), dx)
    return dx


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sparse: bool, above: int | None) -> Tensor:
        y = forward_pass(x, sparse, above)
        ctx.save_for_backward(y)
        ctx.options = sparse, above
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("softmax")
        return backward_pass(dy, *ctx.saved_tensors, *ctx.options), None, None


def probabilities(x: Tensor, sparse: bool, above: int | None = None) -> Tensor:
    """Over the last axis of an x that the caller has checked."""
    way = rt.route(x)
    if way == rt.AUTOGRAD:
        return rt.apply(_Softmax, x, sparse, above)
    return (formula if way == rt.FORMULA else forward_pass)(x, sparse, above)
