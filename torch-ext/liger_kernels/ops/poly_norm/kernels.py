"""PolyNorm's kernel. It is the forward into OUT; with DY it is the backward, and OUT is x's gradient.

A pointer that is None switches its part off. DW and DB get each program's part of a gradient. SUMS is
described in _shared/split_rows.py.
"""

from ..._runtime import jit, tl
from .._shared.split_rows import row_rms
from .._shared.tile_access import load, store, store_if_given, tile_rows


@jit
def poly_norm_kernel(
    SUMS,
    OUT,
    X,
    DY,
    W,
    B,
    STATS,
    DW,
    DB,
    n_rows,
    n_shares,
    x_stride,
    dy_stride,
    eps,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """In a row, the result is a cubic in x. The digit in a name is the power of x."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    item, across = tl.program_id(0), tl.program_id(0) % ACROSS
    cols = across * COLS + tl.arange(0, COLS)[None, :]
    w3, w2, w1 = tl.load(W).to(tl.float32), tl.load(W + 1).to(tl.float32), tl.load(W + 2).to(tl.float32)
    dw3, dw2, dw1, db = (tl.zeros((ROWS, 1), tl.float32),) * 4
    for tile in tl.range(item // ACROSS, tl.cdiv(n_rows, ROWS), n_shares, num_stages=STAGES):
        rows, live = tile_rows(tile, n_rows, ROWS)
        mask, below = live & (cols < WIDTH), rows + n_rows
        x = load(X + rows * x_stride + cols, mask)
        dy = x if DY is None else load(DY + rows * dy_stride + cols, mask)
        x2, terms, step = x * x, x * dy, x * x if DY is None else x
        r1, m1 = row_rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH, SLOTS)
        r2, m2 = row_rms(terms * step, DY, STATS, SUMS, OUT, below, live, across, eps, WIDTH, SLOTS)
        r3, m3 = row_rms(terms * step * step, DY, STATS, SUMS, OUT, below + n_rows, live, across, eps, WIDTH, SLOTS)
        c1, c2, c3, m1, m2, m3 = w1 * r1, w2 * r2, w3 * r3, m1 * r1, m2 * r2, m3 * r3
        if DY is None:
            b = 0.0 if B is None else tl.load(B).to(tl.float32)
            store_if_given(OUT, rows * WIDTH + cols, ((c3 * x + c2) * x + c1) * x + b, mask)
        elif OUT is not None:
            by_rms = ((3.0 * c3 * r3 * m3 * x2 + 2.0 * c2 * r2 * m2) * x2 + c1 * r1 * m1) * x
            store(OUT + rows * WIDTH + cols, ((3.0 * c3 * x + 2.0 * c2) * x + c1) * dy - by_rms, mask)
            dw3, dw2, dw1, db = dw3 + m3, dw2 + m2, dw1 + m1, db + tl.sum(dy, 1, keep_dims=True)
    if OUT is not None:  # each column tile has seen its rows' whole means
        store_if_given(DW, 3 * item, tl.sum(dw3) * (WIDTH / ACROSS), None)
        store_if_given(DW, 3 * item + 1, tl.sum(dw2) * (WIDTH / ACROSS), None)
        store_if_given(DW, 3 * item + 2, tl.sum(dw1) * (WIDTH / ACROSS), None)
        store_if_given(DB, item, tl.sum(db), None)
