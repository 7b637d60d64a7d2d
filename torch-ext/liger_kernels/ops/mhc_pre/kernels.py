"""The kernels of the streams' weighted sum. X is (tokens, N, WIDTH), and all tensors are contiguous."""

from ..._runtime import jit, tl
from .._shared.streams import stream_rows
from .._shared.tile_access import load, store


@jit
def mhc_pre_kernel(
    X, PRE, OUT, n_tokens, N: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, COLS: tl.constexpr
):
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    streams, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), n_tokens * ACROSS, tl.num_programs(0)):
        token = tl.cast(item // ACROSS, tl.int64)
        cols = item % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        pre = load(PRE + token * N + streams, exists)
        x = load(X + token * (N * WIDTH) + streams * WIDTH + cols, exists & (cols < WIDTH))
        store(OUT + token * WIDTH + cols, tl.sum(pre * x, 0, keep_dims=True), cols < WIDTH)


@jit
def mhc_pre_backward_kernel(
    X,
    PRE,
    DY,
    DX,
    DPRE,
    n_tokens,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """DX may be None."""
    streams, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        token = tl.cast(item, tl.int64)
        pre = load(PRE + token * N + streams, exists)
        dpre = tl.zeros((SLOTS, 1), tl.float32)
        for start in tl.range(0, WIDTH, COLS, num_stages=STAGES):
            cols = start + tl.arange(0, COLS)[None, :]
            tile, mask = token * (N * WIDTH) + streams * WIDTH + cols, exists & (cols < WIDTH)
            dy = load(DY + token * WIDTH + cols, cols < WIDTH)
            dpre += tl.sum(load(X + tile, mask) * dy, 1, keep_dims=True)
            if DX is not None:
                store(DX + tile, pre * dy, mask)
        store(DPRE + token * N + streams, dpre, exists)
