"""One kernel makes a band from two sequences, or a sequence from a band and another. That serves both passes."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store, tile_rows


@jit
def band_kernel(
    A,
    B,
    BAND,
    n_tiles,
    n_rows,
    heads,
    a_batch,
    a_head,
    a_row,
    b_batch,
    b_head,
    b_row,
    step,
    scale,
    MODE: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
):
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
