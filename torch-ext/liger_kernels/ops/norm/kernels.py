"""The kernels behind every row norm. A pointer that is None switches its part off.

A row that fits a tile is read once. A wider one is read again for each statistic, by column tiles.
"""

from ..._runtime import jit, tl
from .._shared.activations import activate
from .._shared.tile_access import load, rounded, store, tile_rows


@jit
def _scale(W, cols, offset, WIDTH: tl.constexpr):
    if W is None:
        w = 1.0
    else:
        w = load(W + cols, cols < WIDTH) + offset
    return w


@jit
def _summed(X, RESIDUAL, SUMMED, x_stride, residual_stride, rows, cols, mask):
    x = load(X + rows * x_stride + cols, mask)
    if SUMMED is not None:
        x = rounded(x + load(RESIDUAL + rows * residual_stride + cols, mask), SUMMED)
    return x


@jit
def _centered(x, mean, cols, WIDTH: tl.constexpr, COLS: tl.constexpr):
    if WIDTH % COLS == 0:
        x -= mean
    else:  # Ascend compares floats on its vector unit, and integers one by one
        x = tl.where(cols.to(tl.float32) < WIDTH, x - mean, 0.0)
    return x


@jit
def _row_mean(values, WIDTH: tl.constexpr):
    return tl.sum(values, 1, keep_dims=True) / WIDTH


@jit
def norm_forward_kernel(
    X,
    RESIDUAL,
    GATE,
    W,
    B,
    FACTOR,
    Y,
    SUMMED,
    STATS,
    n_rows,
    x_stride,
    residual_stride,
    gate_stride,
    eps,
    offset,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    ROUND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    KEEP: tl.constexpr,
):
    """Y is the norm of SUMMED, X + RESIDUAL. Without SUMMED, it is (RESIDUAL + the norm of X) * FACTOR.

    STATS gets each row's 1 / deviation, then each row's mean if CENTER.
    """
    if FACTOR is not None:
        last_factor = tl.load(FACTOR).to(tl.float32)
    span = tl.arange(0, COLS)[None, :]
    if KEEP:
        w = _scale(W, span, offset, WIDTH)
    for tile in tl.range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows, live = tile_rows(tile, n_rows, ROWS)
        if WIDTH <= COLS:
            x = _summed(X, RESIDUAL, SUMMED, x_stride, residual_stride, rows, span, live & (span < WIDTH))
            if CENTER:
                mean = _row_mean(x, WIDTH)
                squares = _centered(x, mean, span, WIDTH, COLS)
            else:
                squares = x
            squares *= squares
        else:
            if CENTER:
                total = tl.zeros((ROWS, COLS), tl.float32)
                for start in range(0, WIDTH, COLS):
                    at = start + span
                    total += _summed(X, RESIDUAL, SUMMED, x_stride, residual_stride, rows, at, live & (at < WIDTH))
                mean = _row_mean(total, WIDTH)
            squares = tl.zeros((ROWS, COLS), tl.float32)
            for start in range(0, WIDTH, COLS):
                at = start + span
                part = _summed(X, RESIDUAL, SUMMED, x_stride, residual_stride, rows, at, live & (at < WIDTH))
                if CENTER:
                    part = _centered(part, mean, at, WIDTH, COLS)
                squares += part * part
        rstd = tl.rsqrt(_row_mean(squares, WIDTH) + eps)
        if STATS is not None:
            tl.store(STATS + rows, rstd, mask=live)
            if CENTER:
                tl.store(STATS + n_rows + rows, mean, mask=live)

        for start in range(0, WIDTH, COLS):
            cols = start + span
            mask = live & (cols < WIDTH)
            if WIDTH <= COLS:
                y = x
            else:
                y = _summed(X, RESIDUAL, SUMMED, x_stride, residual_stride, rows, cols, mask)
            if SUMMED is not None:
                store(SUMMED + rows * WIDTH + cols, y, mask)
            if CENTER:
                y -= mean
            y *= rstd
            if ROUND:
                y = rounded(y, X if SUMMED is None else SUMMED)
            y *= w if KEEP else _scale(W, cols, offset, WIDTH)
            if B is not None:
                y += load(B + cols, cols < WIDTH)
            if GATE is not None:
                if ROUND and W is not None:
                    if W.dtype.element_ty == X.dtype.element_ty:
                        y = rounded(y, X)
                factor, _ = activate(load(GATE + rows * gate_stride + cols, mask), ACTIVATION)
                y *= factor
            if RESIDUAL is not None and SUMMED is None:
                y += load(RESIDUAL + rows * residual_stride + cols, mask)
            if FACTOR is not None:
                y *= last_factor
            store(Y + rows * WIDTH + cols, y, mask)


@jit
def _normalized(X, STATS, n_rows, x_stride, rows, live, cols, mask, CENTER: tl.constexpr):
    x = load(X + rows * x_stride + cols, mask)
    if CENTER:
        x -= load(STATS + n_rows + rows, live)
    rstd = load(STATS + rows, live)
    return x * rstd, rstd


@jit
def norm_row_means_kernel(
    X,
    DY,
    GATE,
    W,
    STATS,
    FACTOR,
    MEANS,
    n_rows,
    x_stride,
    dy_stride,
    gate_stride,
    offset,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """For rows wider than a tile: the means over each row that the backward would else find by itself."""
    if FACTOR is not None:
        last_factor = tl.load(FACTOR).to(tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows, live = tile_rows(tile, n_rows, ROWS)
        along, total = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            mask = live & (cols < WIDTH)
            x, _rstd = _normalized(X, STATS, n_rows, x_stride, rows, live, cols, mask, CENTER)
            g = load(DY + rows * dy_stride + cols, mask) * _scale(W, cols, offset, WIDTH)
            if GATE is not None:
                factor, _slope = activate(load(GATE + rows * gate_stride + cols, mask), ACTIVATION)
                g *= factor
            if FACTOR is not None:
                g *= last_factor
            along += g * x
            if CENTER:
                total += g
        tl.store(MEANS + rows, _row_mean(along, WIDTH), mask=live)
        if CENTER:
            tl.store(MEANS + n_rows + rows, _row_mean(total, WIDTH), mask=live)


@jit
def norm_backward_kernel(
    X,
    DY,
    D_SUMMED,
    GATE,
    W,
    STATS,
    MEANS,
    FACTOR,
    DX,
    D_GATE,
    D_RESIDUAL,
    Y,
    PARTS,
    n_rows,
    x_stride,
    dy_stride,
    d_summed_stride,
    gate_stride,
    offset,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUM_DW: tl.constexpr,
    SUM_DB: tl.constexpr,
    ROUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    KEEP: tl.constexpr,
):
    """A program keeps to one column tile, and leaves its share of the parameters' gradients in a row of PARTS.

    Y gets the forward's result again, for a norm with neither a bias nor a gate. With a FACTOR, D_RESIDUAL gets
    DY times that.
    """
    if FACTOR is not None:
        last_factor = tl.load(FACTOR).to(tl.float32)
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    share, shares = tl.program_id(0) // ACROSS, tl.num_programs(0) // ACROSS
    cols = tl.program_id(0) % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    if KEEP:
        kept = _scale(W, cols, offset, WIDTH)
    dw, db = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for tile in tl.range(share, tl.cdiv(n_rows, ROWS), shares, num_stages=STAGES):
        rows, live = tile_rows(tile, n_rows, ROWS)
        mask = live & (cols < WIDTH)
        x, rstd = _normalized(X, STATS, n_rows, x_stride, rows, live, cols, mask, CENTER)
        dy = load(DY + rows * dy_stride + cols, mask)
        if FACTOR is not None:
            dy *= last_factor
            store(D_RESIDUAL + rows * WIDTH + cols, dy, mask)
        w = kept if KEEP else _scale(W, cols, offset, WIDTH)
        if Y is not None:
            store(Y + rows * WIDTH + cols, (rounded(x, X) if ROUND else x) * w, mask)
        if GATE is not None:
            factor, slope = activate(load(GATE + rows * gate_stride + cols, mask), ACTIVATION)
            store(D_GATE + rows * WIDTH + cols, dy * x * w * slope, mask)
            dy *= factor
        if SUM_DW:
            dw += dy * x
        if SUM_DB:
            db += dy
        g = dy * w
        dx = g - x * (_row_mean(g * x, WIDTH) if MEANS is None else load(MEANS + rows, live))
        if CENTER:
            dx -= _row_mean(g, WIDTH) if MEANS is None else load(MEANS + n_rows + rows, live)
        dx *= rstd
        if D_SUMMED is not None:
            dx += load(D_SUMMED + rows * d_summed_stride + cols, mask)
        store(DX + rows * WIDTH + cols, dx, mask)
    if SUM_DW:
        tl.store(PARTS + share.to(tl.int64) * WIDTH + cols, tl.sum(dw, 0, keep_dims=True), mask=cols < WIDTH)
    if SUM_DB:
        row = (shares * SUM_DW + share).to(tl.int64)
        tl.store(PARTS + row * WIDTH + cols, tl.sum(db, 0, keep_dims=True), mask=cols < WIDTH)
