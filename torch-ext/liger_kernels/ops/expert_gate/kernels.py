"""One kernel for both passes. A program has whole rows, since the gradient of a row's share is a sum over it."""

from ..._runtime import jit, tl
from .._shared.activations import activate_clamped, clamp_both_ways
from .._shared.tile_access import load, rounded, store, tile_rows


@jit
def _load_pair(BOTH, live, start, PACKING: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The gate and up from column `start` on. BOTH points to the beginning of each row."""
    if PACKING == "interleaved":
        cols = 2 * start + tl.arange(0, 2 * COLS)[None, :]
        gate, up = tl.split(tl.reshape(load(BOTH + cols, live & (cols < 2 * WIDTH)), (ROWS, COLS, 2)))
    else:
        cols = start + tl.arange(0, COLS)[None, :]
        gate = load(BOTH + cols, live & (cols < WIDTH))
        up = load(BOTH + WIDTH + cols, live & (cols < WIDTH)) if PACKING == "halves" else gate
    return gate, up


@jit
def _store_pair(BOTH, gate, up, live, start, PACKING: tl.constexpr, WIDTH: tl.constexpr, COLS: tl.constexpr):
    if PACKING == "interleaved":
        cols = 2 * start + tl.arange(0, 2 * COLS)[None, :]
        store(BOTH + cols, tl.interleave(gate, up), live & (cols < 2 * WIDTH))
    else:
        cols = start + tl.arange(0, COLS)[None, :]
        store(BOTH + cols, gate, live & (cols < WIDTH))
        if PACKING == "halves":
            store(BOTH + WIDTH + cols, up, live & (cols < WIDTH))


@jit
def expert_gate_kernel(
    BOTH,
    BIAS,
    ENDS,
    SHARES,
    EXPERTS,
    DY,
    Y,
    D_BOTH,
    D_SHARES,
    LAST_EXPERT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PACKING: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """The forward into Y, and with DY the backward. A pointer that is None switches its part off.

    With a BIAS, a tile is one row.
    """
    STRIDE: tl.constexpr = WIDTH if PACKING == "gate alone" else 2 * WIDTH
    n_rows = tl.load(ENDS + LAST_EXPERT)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0)):
        rows, live = tile_rows(tile, n_rows, ROWS)
        shares, shares_grad = load(SHARES + rows, live), tl.zeros((ROWS, COLS), tl.float32)
        if BIAS is not None:
            bias = BIAS + tl.load(EXPERTS + tile).to(tl.int64) * STRIDE
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            mask = live & (cols < WIDTH)
            gate, up = _load_pair(BOTH + rows * STRIDE, live, start, PACKING, WIDTH, ROWS, COLS)
            if BIAS is not None:  # rounded as a layer's output is, so that the same elements are clamped
                gate_bias, up_bias = _load_pair(bias, live, start, PACKING, WIDTH, ROWS, COLS)
                gate, up = rounded(gate + gate_bias, BOTH), rounded(up + up_bias, BOTH)
            if ACTIVATION is None:
                active, slope = gate, 1.0
            else:
                active, slope = activate_clamped(gate, ACTIVATION, LIMIT)
            if PACKING == "gate alone":
                y, up_slope = active, 0.0
            else:
                up, up_slope = clamp_both_ways(up, LIMIT)
                if UP_OFFSET != 0.0:
                    up += UP_OFFSET
                y, slope = active * up, slope * up
            if Y is not None:
                store(Y + rows * WIDTH + cols, y * shares, mask)
            if DY is not None:
                dy = load(DY + rows * WIDTH + cols, mask)
                shares_grad += dy * y
                dy *= shares
                up_grad = dy * active if LIMIT is None else dy * active * up_slope
                _store_pair(D_BOTH + rows * STRIDE, dy * slope, up_grad, live, start, PACKING, WIDTH, COLS)
        if D_SHARES is not None:
            store(D_SHARES + rows, tl.sum(shares_grad, 1)[:, None], live)
