"""One kernel for both passes. A pointer that is None switches its part off."""

from ..._runtime import jit, tl
from .._shared.activations import activate_clamped, clamp_both_ways
from .._shared.tile_access import load, rounded, store, tile_rows


@jit
def glu_kernel(
    GATE,
    UP,
    DY,
    OUT,
    D_UP,
    Y,
    n_rows,
    width,
    gate_stride,
    up_stride,
    dy_stride,
    out_stride,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """The forward into OUT; with DY, the backward: OUT is the gate's gradient, and Y the forward's result again."""
    if PACKED:
        UP, D_UP = GATE + width, OUT + width
    across = tl.cdiv(width, COLS)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * across, tl.num_programs(0)):
        rows, live = tile_rows(tile // across, n_rows, ROWS)
        cols = tile % across * COLS + tl.arange(0, COLS)[None, :]
        mask = live & (cols < width)
        y, slope = activate_clamped(load(GATE + rows * gate_stride + cols, mask), ACTIVATION, LIMIT)
        y = rounded(y, GATE)
        if DY is None:
            out = y
        else:
            dy = load(DY + rows * dy_stride + cols, mask)
            out = dy * slope
        if UP is not None:
            up, up_slope = clamp_both_ways(load(UP + rows * up_stride + cols, mask), LIMIT)
            if DY is not None and (ACTIVATION == "gelu" or ACTIVATION == "gelu_tanh"):
                out = rounded(dy * up, GATE) * slope  # where eager PyTorch and Liger's GeGLU round
            else:
                out *= up
            if Y is not None:
                store(Y + rows * width + cols, y * up, mask)
            if DY is not None:
                store(D_UP + rows * out_stride + cols, dy * y if LIMIT is None else dy * y * up_slope, mask)
        store(OUT + rows * out_stride + cols, out, mask)
