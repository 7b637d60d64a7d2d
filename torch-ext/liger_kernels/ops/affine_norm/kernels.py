"""One kernel for both. It is the forward into OUT; with DY it is the backward, and OUT is x's gradient.

A pointer that is None switches its part off. DW, DB and D_SCALE get each program's part of a gradient. SUMS is
described in _shared/split_rows.py.
"""

from ..._runtime import jit, tl
from .._shared.activations import tanh_and_slope
from .._shared.split_rows import row_rms
from .._shared.tile_access import load, load_weight, rounded, store, store_if_given, tile_rows


@jit
def affine_norm_kernel(
    SUMS,
    OUT,
    X,
    DY,
    W,
    B,
    SCALE,
    STATS,
    DW,
    DB,
    D_SCALE,
    n_rows,
    n_shares,
    n_samples,
    x_stride,
    dy_stride,
    b_stride,
    scale_stride,
    eps,
    offset,
    TANH: tl.constexpr,
    PER_ROW: tl.constexpr,
    ROUND: tl.constexpr,
    KEEP: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """rms_norm(X) * W * (1 + SCALE) + B, or with TANH tanh(X * SCALE) * W + B.

    SCALE and B have a row for each sample of `n_rows` rows, or with PER_ROW for each row of the only sample.
    """
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    for item in range(tl.program_id(0), n_shares * n_samples * ACROSS, tl.num_programs(0)):
        part, across = item // ACROSS, item % ACROSS
        sample, cols = tl.cast(part % n_samples, tl.int64), across * COLS + tl.arange(0, COLS)[None, :]
        inside = cols < WIDTH
        if KEEP:
            kept = load_weight(W, cols, inside, offset)
            kept *= load_weight(None if TANH else SCALE, sample * scale_stride + cols, inside, 1.0)
        dw, db, d_alpha = (tl.zeros((ROWS, COLS), tl.float32),) * 3
        for tile in tl.range(part // n_samples, tl.cdiv(n_rows, ROWS), n_shares, num_stages=STAGES):
            rows, live = tile_rows(tile, n_rows, ROWS)
            rows, mask = rows + sample * n_rows, live & inside
            at, held = rows if PER_ROW else sample, mask if PER_ROW else inside
            x = load(X + rows * x_stride + cols, mask)
            dy = x if DY is None else load(DY + rows * dy_stride + cols, mask)
            if KEEP:
                gain = kept
            else:
                w = load_weight(W, cols, inside, offset)
                factor = load_weight(None if TANH else SCALE, at * scale_stride + cols, held, 1.0)
                gain = w * factor
            if TANH:
                alpha = tl.load(SCALE).to(tl.float32)
                y, slope = tanh_and_slope(alpha * x)
                slope *= dy * gain
                dx = alpha * slope
            else:
                terms = x * x if DY is None else x * dy * gain
                rstd, mean = row_rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH, SLOTS)
                y = x * rstd
                dx = (dy * gain - y * (rstd * mean)) * rstd
            if DY is None and OUT is not None:
                y = (rounded(y, X) if ROUND else y) * gain
                store(OUT + rows * WIDTH + cols, y if B is None else y + load(B + at * b_stride + cols, held), mask)
            elif OUT is not None:
                store(OUT + rows * WIDTH + cols, dx, mask)
                if PER_ROW:
                    store_if_given(DB, rows * WIDTH + cols, dy, mask)
                    store_if_given(D_SCALE, rows * WIDTH + cols, dy * y * w, mask)
                    y *= factor
                dw, db = dw + dy * y, db + dy
                if TANH:
                    d_alpha += slope * x
        if OUT is not None:
            own, along = tl.cast(part, tl.int64) * WIDTH + cols, tl.sum(dw, 0, keep_dims=True)
            if not PER_ROW:
                store_if_given(DB, own, tl.sum(db, 0, keep_dims=True), inside)
                if TANH:
                    store_if_given(D_SCALE, item, tl.sum(d_alpha), None)
                else:
                    store_if_given(D_SCALE, own, along * load_weight(W, cols, inside, offset), inside)
                    along *= load_weight(SCALE, sample * scale_stride + cols, inside, 1.0)
            store_if_given(DW, own, along, inside)
