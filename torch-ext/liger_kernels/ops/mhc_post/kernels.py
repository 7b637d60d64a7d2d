"""The kernels that mix the streams. X is (tokens, N, WIDTH), F is the layer's result, and all are contiguous.

MIXING may be None, and DX and DMIXING with it.
"""

from ..._runtime import jit, tl
from .._shared.streams import stream_rows
from .._shared.tile_access import load, store


@jit
def mhc_post_kernel(
    X, F, POST, MIXING, OUT, n_tokens, N: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, COLS: tl.constexpr
):
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    streams, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), n_tokens * ACROSS, tl.num_programs(0)):
        token = tl.cast(item // ACROSS, tl.int64)
        cols = item % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        tile, mask = token * (N * WIDTH) + streams * WIDTH + cols, exists & (cols < WIDTH)
        out = load(POST + token * N + streams, exists) * load(F + token * WIDTH + cols, cols < WIDTH)
        if MIXING is None:
            out += load(X + tile, mask)
        else:
            for source in tl.static_range(N):
                row = token * N + source
                out += load(MIXING + row * N + streams, exists) * load(X + row * WIDTH + cols, cols < WIDTH)
        store(OUT + tile, out, mask)


@jit
def mhc_post_backward_kernel(
    X,
    F,
    POST,
    MIXING,
    DY,
    DX,
    DF,
    DPOST,
    DMIXING,
    n_tokens,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """All of a tile's loads come before its stores, so that they are in flight together."""
    streams, exists = stream_rows(N, SLOTS)
    targets = tl.arange(0, SLOTS)[None, :]
    for item in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        token = tl.cast(item, tl.int64)
        post = load(POST + token * N + streams, exists)
        dpost, dmixing = tl.zeros((SLOTS, 1), tl.float32), tl.zeros((SLOTS, SLOTS), tl.float32)
        for start in tl.range(0, WIDTH, COLS, num_stages=STAGES):
            cols = start + tl.arange(0, COLS)[None, :]
            dy = load(DY + token * (N * WIDTH) + streams * WIDTH + cols, exists & (cols < WIDTH))
            dpost += tl.sum(dy * load(F + token * WIDTH + cols, cols < WIDTH), 1, keep_dims=True)
            if MIXING is not None:
                for source in tl.static_range(N):
                    x = load(X + (token * N + source) * WIDTH + cols, cols < WIDTH)
                    dmixing += tl.where(streams == source, tl.sum(dy * x, 1)[None, :], 0.0)
                for source in tl.static_range(N):
                    row = token * N + source
                    dx = tl.sum(load(MIXING + row * N + streams, exists) * dy, 0, keep_dims=True)
                    store(DX + row * WIDTH + cols, dx, cols < WIDTH)
            store(DF + token * WIDTH + cols, tl.sum(post * dy, 0, keep_dims=True), cols < WIDTH)
        store(DPOST + token * N + streams, dpost, exists)
        if MIXING is not None:
            store(DMIXING + token * (N * N) + streams * N + targets, dmixing, exists & (targets < N))
