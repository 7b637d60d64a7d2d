"""One kernel for both passes. A program takes a tile of one output row at a time."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store


@jit
def _lower(X, row, first, height, width, COLS: tl.constexpr):
    """A row from column `first` on, with 0 outside the triangle. Ascend takes a lower bound on columns only in 1-D."""
    span, end = tl.arange(0, COLS), tl.where((row >= 0) & (row < height), tl.minimum(row + 1, width), 0)
    high = tl.minimum(tl.maximum(end - first, 0), COLS)
    low = tl.minimum(tl.maximum(-first, 0), high)
    return load(X + (row.to(tl.int64) * width + first) + span, (span >= low) & (span < high))


@jit
def convolution_kernel(
    X,
    W,
    B,
    FORWARD_X,
    OUT,
    PARTS,
    n_tiles,
    channels,
    height,
    width,
    top,
    left,
    down,
    across,
    out_height,
    out_width,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    COLS: tl.constexpr,
):
    """With the window mirrored this is the backward. FORWARD_X is then given, and PARTS gets each tile's dW."""
    span, in_row = tl.arange(0, COLS), tl.cdiv(out_width, COLS)
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        matrix, i, j = (tile // in_row // out_height).to(tl.int64), tile // in_row % out_height, tile % in_row * COLS
        target, total = matrix * out_height * out_width, tl.zeros((COLS,), tl.float32)
        if j <= i:
            if PARTS is not None:
                forward_x = _lower(FORWARD_X + target, i, j, out_height, out_width, COLS)
            for tap in range(TALL * WIDE):
                row, first = i + top + tap // WIDE * down, j + left + tap % WIDE * across
                values = _lower(X + matrix * height * width, row, first, height, width, COLS)
                total += values * tl.load(W + matrix % channels * (TALL * WIDE) + tap).to(tl.float32)
                if PARTS is not None:
                    tl.store(PARTS + tl.cast(tile, tl.int64) * (TALL * WIDE) + tap, tl.sum(forward_x * values))
            if B is not None:
                total += tl.load(B + matrix % channels).to(tl.float32)
            total = tl.where(span.to(tl.float32) <= i - j, total, 0.0)
        store(OUT + (target + i.to(tl.int64) * out_width + j) + span, total, span < out_width - j)
