"""RMSNorm of each head and RoPE in one pass, forward or backward. A program takes one token at a time.

A head is three tiles: the first channels of the pairs that turn, their second ones, and the channels that do not turn.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store
from ..rope.kernels import split_load


@jit
def _load_pairs(P, live, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        first, second = split_load(P, live, tl.arange(0, 2 * PAIRS)[None, :], 2 * HALF)
    else:
        pairs = tl.arange(0, PAIRS)[None, :]
        mask = live & (pairs < HALF)
        first, second = load(P + pairs, mask), load(P + HALF + pairs, mask)
    return first, second


@jit
def _load_head(
    P,
    live,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    rest = tl.arange(0, REST)[None, :]
    third = load(P + (0 if START > 0 else 2 * HALF) + rest, live & (rest < SIZE - 2 * HALF)) if 2 * HALF < SIZE else 0.0
    first, second = _load_pairs(P + START, live, HALF, PAIRS, INTERLEAVED)
    return first, second, third


@jit
def _store_head(
    P,
    a,
    b,
    c,
    live,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    pairs, rest = tl.arange(0, PAIRS)[None, :], tl.arange(0, REST)[None, :]
    if INTERLEAVED:
        channels = tl.arange(0, 2 * PAIRS)[None, :]
        store(P + START + channels, tl.interleave(a, b), live & (channels < 2 * HALF))
    else:
        store(P + START + pairs, a, live & (pairs < HALF))
        store(P + START + HALF + pairs, b, live & (pairs < HALF))
    if 2 * HALF < SIZE:
        store(P + (0 if START > 0 else 2 * HALF) + rest, c, live & (rest < SIZE - 2 * HALF))


@jit
def _head_mean(turned, rest, HALF: tl.constexpr, SIZE: tl.constexpr):
    total = tl.sum(turned, 1, keep_dims=True)
    if 2 * HALF < SIZE:
        total += tl.sum(rest, 1, keep_dims=True)
    return total / SIZE


@jit
def _heads(
    X,
    DY,
    OUT,
    x_stride,
    dy_stride,
    out_stride,
    w1,
    w2,
    w3,
    dw1,
    dw2,
    dw3,
    cos1,
    cos2,
    sin1,
    sin2,
    eps,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    SUMS: tl.constexpr,
):
    for first in range(0, HEADS, ROWS):
        heads = first + tl.arange(0, ROWS)[:, None]
        live, at = heads < HEADS, heads.to(tl.int64)
        x1, x2, x3 = _load_head(X + at * x_stride, live, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
        # The floor keeps the rows beyond the last head finite when eps is 0.
        rstd = tl.rsqrt(_head_mean(x1 * x1 + x2 * x2, x3 * x3, HALF, SIZE) + tl.maximum(eps, 1e-37))
        x1, x2, x3 = x1 * rstd, x2 * rstd, x3 * rstd
        if BACKWARD:
            d1, d2, g3 = _load_head(DY + at * dy_stride, live, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
            g1, g2 = d1 * cos1 + d2 * sin2, d2 * cos2 - d1 * sin1
            if SUMS:  # Ascend's compiler fails on some sums that nothing reads
                dw1, dw2 = dw1 + g1 * x1, dw2 + g2 * x2
                if 2 * HALF < SIZE:
                    dw3 += g3 * x3
            g1, g2, g3 = g1 * w1, g2 * w2, g3 * w3
            along = _head_mean(g1 * x1 + g2 * x2, g3 * x3, HALF, SIZE)
            y1, y2, y3 = (g1 - x1 * along) * rstd, (g2 - x2 * along) * rstd, (g3 - x3 * along) * rstd
        else:
            x1, x2 = x1 * w1, x2 * w2
            y1, y2, y3 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, x3 * w3
        _store_head(OUT + at * out_stride, y1, y2, y3, live, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
    return dw1, dw2, dw3


@jit
def _weights(
    W,
    offset,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    if W is None:
        w1, w2, w3 = 1.0, 1.0, 1.0
    else:
        w1, w2, w3 = _load_head(W, tl.arange(0, 1)[:, None] < 1, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
        w1, w2, w3 = w1 + offset, w2 + offset, w3 + offset
    return w1, w2, w3


@jit
def _zeros(ROWS: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr):
    return tl.zeros((ROWS, PAIRS), tl.float32), tl.zeros((ROWS, PAIRS), tl.float32), tl.zeros((ROWS, REST), tl.float32)


@jit
def _store_share(
    P,
    a,
    b,
    c,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    a, b, c = tl.sum(a, 0, keep_dims=True), tl.sum(b, 0, keep_dims=True), tl.sum(c, 0, keep_dims=True)
    _store_head(P, a, b, c, tl.arange(0, 1)[:, None] < 1, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)


@jit
def norm_rope_kernel(
    Q,
    K,
    COS,
    SIN,
    Q_WEIGHT,
    K_WEIGHT,
    DQ,
    DK,
    Q_OUT,
    K_OUT,
    PARTS,
    n_tokens,
    n_steps,
    q_batch,
    q_step,
    q_head,
    k_batch,
    k_step,
    k_head,
    dq_batch,
    dq_step,
    dq_head,
    dk_batch,
    dk_step,
    dk_head,
    q_out_batch,
    q_out_step,
    q_out_head,
    k_out_batch,
    k_out_step,
    k_out_head,
    cos_batch,
    cos_step,
    sin_batch,
    sin_step,
    eps,
    offset,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PER_PAIR: tl.constexpr,
    Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    STAGES: tl.constexpr,
):
    """With DQ and DK, the backward. A program's share of each weight's gradient goes to a row of PARTS."""
    BACKWARD: tl.constexpr = DQ is not None
    Q_SUMS: tl.constexpr = (PARTS is not None) & (Q_WEIGHT is not None)
    K_SUMS: tl.constexpr = (PARTS is not None) & (K_WEIGHT is not None)
    qw1, qw2, qw3 = _weights(Q_WEIGHT, offset, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
    kw1, kw2, kw3 = _weights(K_WEIGHT, offset, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
    dqw1, dqw2, dqw3 = _zeros(Q_ROWS, PAIRS, REST)
    dkw1, dkw2, dkw3 = _zeros(K_ROWS, PAIRS, REST)
    pairs = tl.arange(0, PAIRS)[None, :]
    for token in tl.range(tl.program_id(0), n_tokens, tl.num_programs(0), num_stages=STAGES):
        batch, step = tl.cast(token // n_steps, tl.int64), tl.cast(token % n_steps, tl.int64)
        cos, sin = COS + batch * cos_batch + step * cos_step, SIN + batch * sin_batch + step * sin_step
        if INTERLEAVED and not PER_PAIR:
            cos1, cos2 = _load_pairs(cos, tl.arange(0, 1)[:, None] < 1, HALF, PAIRS, INTERLEAVED)
            sin1, sin2 = _load_pairs(sin, tl.arange(0, 1)[:, None] < 1, HALF, PAIRS, INTERLEAVED)
        else:
            cos1, sin1 = load(cos + pairs, pairs < HALF), load(sin + pairs, pairs < HALF)
            cos2, sin2 = cos1, sin1
            if not PER_PAIR:
                cos2, sin2 = load(cos + HALF + pairs, pairs < HALF), load(sin + HALF + pairs, pairs < HALF)
        dqw1, dqw2, dqw3 = _heads(
            Q + batch * q_batch + step * q_step,
            DQ + batch * dq_batch + step * dq_step if BACKWARD else Q,
            Q_OUT + batch * q_out_batch + step * q_out_step,
            q_head,
            dq_head,
            q_out_head,
            qw1,
            qw2,
            qw3,
            dqw1,
            dqw2,
            dqw3,
            cos1,
            cos2,
            sin1,
            sin2,
            eps,
            Q_HEADS,
            Q_ROWS,
            HALF,
            SIZE,
            PAIRS,
            REST,
            START,
            INTERLEAVED,
            BACKWARD,
            Q_SUMS,
        )
        dkw1, dkw2, dkw3 = _heads(
            K + batch * k_batch + step * k_step,
            DK + batch * dk_batch + step * dk_step if BACKWARD else K,
            K_OUT + batch * k_out_batch + step * k_out_step,
            k_head,
            dk_head,
            k_out_head,
            kw1,
            kw2,
            kw3,
            dkw1,
            dkw2,
            dkw3,
            cos1,
            cos2,
            sin1,
            sin2,
            eps,
            K_HEADS,
            K_ROWS,
            HALF,
            SIZE,
            PAIRS,
            REST,
            START,
            INTERLEAVED,
            BACKWARD,
            K_SUMS,
        )
    if PARTS is not None:
        share = PARTS + tl.program_id(0).to(tl.int64) * SIZE
        if Q_SUMS:
            _store_share(share, dqw1, dqw2, dqw3, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
            share += tl.num_programs(0).to(tl.int64) * SIZE
        if K_SUMS:
            _store_share(share, dkw1, dkw2, dkw3, HALF, SIZE, PAIRS, REST, START, INTERLEAVED)
