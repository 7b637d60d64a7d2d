"""The kernels of attention residuals. V is (N, tokens, WIDTH), and all tensors are contiguous.

A tile has a row for each of a token's N blocks. Where that is the whole token, each direction reads V once.
"""

from ..._runtime import jit, tl
from .._shared.streams import stream_rows
from .._shared.tile_access import load, store


@jit
def _load_blocks(V, token, cols, n_tokens, N: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr):
    blocks, exists = stream_rows(N, SLOTS)
    return load(V + (blocks * n_tokens.to(tl.int64) + token) * WIDTH + cols, exists & (cols < WIDTH))


@jit
def _load_direction(QUERY, NORM, cols, WIDTH: tl.constexpr):
    """The two weights act only as their product."""
    return load(QUERY + cols, cols < WIDTH) * load(NORM + cols, cols < WIDTH)


@jit
def attn_res_kernel(
    V,
    QUERY,
    NORM,
    OUT,
    SHARES,
    RSTD,
    n_tokens,
    eps,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
):
    blocks, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        token = tl.cast(item, tl.int64)
        squares, dots = tl.zeros((SLOTS, 1), tl.float32), tl.zeros((SLOTS, 1), tl.float32)
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            v = _load_blocks(V, token, cols, n_tokens, N, WIDTH, SLOTS)
            squares += tl.sum(v * v, 1, keep_dims=True)
            dots += tl.sum(v * _load_direction(QUERY, NORM, cols, WIDTH), 1, keep_dims=True)
        rstd = 1.0 / tl.sqrt(squares / WIDTH + eps)
        scores = tl.where(blocks.to(tl.float32) < N, dots * rstd, float("-inf"))
        exps = tl.exp(scores - tl.max(scores))
        shares = exps / tl.sum(exps)
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            v = _load_blocks(V, token, cols, n_tokens, N, WIDTH, SLOTS)
            store(OUT + token * WIDTH + cols, tl.sum(shares * v, 0, keep_dims=True), cols < WIDTH)
        store(SHARES + token * N + blocks, shares, exists)
        store(RSTD + token * N + blocks, rstd, exists)


@jit
def attn_res_dots_kernel(
    V,
    QUERY,
    NORM,
    DY,
    DOTS,
    DSHARES,
    n_tokens,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
):
    """The backward's sums over each row, for tokens that no tile holds whole."""
    blocks, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        token = tl.cast(item, tl.int64)
        dots, dshares = tl.zeros((SLOTS, 1), tl.float32), tl.zeros((SLOTS, 1), tl.float32)
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            v = _load_blocks(V, token, cols, n_tokens, N, WIDTH, SLOTS)
            dots += tl.sum(v * _load_direction(QUERY, NORM, cols, WIDTH), 1, keep_dims=True)
            dshares += tl.sum(v * load(DY + token * WIDTH + cols, cols < WIDTH), 1, keep_dims=True)
        store(DOTS + token * N + blocks, dots, exists)
        store(DSHARES + token * N + blocks, dshares, exists)


@jit
def attn_res_backward_kernel(
    V,
    QUERY,
    NORM,
    DY,
    SHARES,
    RSTD,
    DOTS,
    DSHARES,
    DV,
    DQUERY,
    DNORM,
    n_tokens,
    n_parts,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """DOTS and DSHARES are None if a tile is whole. DQUERY and DNORM have a row for each part of the tokens."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    blocks, exists = stream_rows(N, SLOTS)
    for item in range(tl.program_id(0), ACROSS * n_parts, tl.num_programs(0)):
        part, cols = item // ACROSS, item % ACROSS * COLS + tl.arange(0, COLS)[None, :]
        direction = _load_direction(QUERY, NORM, cols, WIDTH)
        ddirection = tl.zeros((1, COLS), tl.float32)
        for index in tl.range(part, n_tokens, n_parts, num_stages=STAGES):
            token = tl.cast(index, tl.int64)
            v = _load_blocks(V, token, cols, n_tokens, N, WIDTH, SLOTS)
            dy = load(DY + token * WIDTH + cols, cols < WIDTH)
            shares, rstd = load(SHARES + token * N + blocks, exists), load(RSTD + token * N + blocks, exists)
            if DOTS is None:
                dots, dshares = tl.sum(v * direction, 1, keep_dims=True), tl.sum(v * dy, 1, keep_dims=True)
            else:
                dots, dshares = load(DOTS + token * N + blocks, exists), load(DSHARES + token * N + blocks, exists)
            ddots = shares * (dshares - tl.sum(shares * dshares)) * rstd
            dv = shares * dy + ddots * direction - (ddots * dots * rstd * rstd / WIDTH) * v
            store(DV + (blocks * n_tokens.to(tl.int64) + token) * WIDTH + cols, dv, exists & (cols < WIDTH))
            ddirection += tl.sum(ddots * v, 0, keep_dims=True)
        store(DQUERY + part * WIDTH + cols, ddirection * load(NORM + cols, cols < WIDTH), cols < WIDTH)
        store(DNORM + part * WIDTH + cols, ddirection * load(QUERY + cols, cols < WIDTH), cols < WIDTH)
