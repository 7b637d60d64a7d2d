"""The gradient without atomics. The tokens are sorted by index, and the first of each index sums them.

A frequent index would keep one program busy for long, so a first launch sums each run of RUN tokens that share one.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store


@jit
def _add_tokens(total, DY, ORDER, first, last, stride, inside):
    for at in range(first, last):
        total += load(DY + tl.load(ORDER + at) * stride, inside)
    return total


@jit
def embedding_kernel(
    DY,
    ORDER,
    KEYS,
    ENDS,
    RUNS,
    TABLE,
    n_items,
    n_rows,
    stride,
    padding,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    COLS: tl.constexpr,
):
    """KEYS is the sorted indices, and ENDS where each one's tokens end. Without a TABLE, it fills RUNS."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        start, cols = item // ACROSS * (RUN if TABLE is None else 1), item % ACROSS * COLS + tl.arange(0, COLS)
        row, end = tl.load(KEYS + start), tl.load(ENDS + start)
        inside, total = cols < WIDTH, tl.zeros((COLS,), tl.float32)
        wanted = (row >= 0) & (row < n_rows) & (row != padding)
        if TABLE is None:
            if end >= start + RUN:
                total = _add_tokens(total, DY + cols, ORDER, start, start + RUN, stride, inside)
                store(RUNS + tl.cast(start // RUN, tl.int64) * WIDTH + cols, total, inside)
        elif ((tl.cast(start, tl.int32) == 0) | (tl.load(KEYS + tl.maximum(start - 1, 0)) != row)) & wanted:
            aligned = tl.minimum(tl.cdiv(start, RUN) * RUN, end)
            total = _add_tokens(total, DY + cols, ORDER, start, aligned, stride, inside)
            for run in range(tl.cdiv(aligned, RUN), end // RUN):
                total += load(RUNS + tl.cast(run, tl.int64) * WIDTH + cols, inside)
            total = _add_tokens(total, DY + cols, ORDER, tl.maximum(end // RUN * RUN, aligned), end, stride, inside)
            store(TABLE + row.to(tl.int64) * WIDTH + cols, total, inside)
