"""The rotary kernel. A program loads a token's angles once, and turns every head by them."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store


@jit
def split_load(POINTERS, live, channels, bound):
    """Neighbouring channels as two tiles. A strided load would fall off Ascend's vector unit."""
    both = load(POINTERS + channels, live & (channels < bound))
    return tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))


@jit
def _angles(TABLE, pairs, axis_stride, HALF: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr):
    """One value for each pair. In a multimodal table, those from SECOND and from THIRD on follow other axes."""
    values = load(TABLE + pairs, pairs < SECOND)
    if SECOND < THIRD:
        values += load(TABLE + axis_stride + pairs, (pairs >= SECOND) & (pairs < THIRD))
    if THIRD < HALF:
        values += load(TABLE + axis_stride + axis_stride + pairs, (pairs >= THIRD) & (pairs < HALF))
    return values


@jit
def _turn(
    X,
    OUT,
    x_stride,
    out_stride,
    pairs,
    channels,
    cos1,
    cos2,
    sin1,
    sin2,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OUT_INTERLEAVED: tl.constexpr,
):
    for first in range(0, HEADS, ROWS):
        heads = first + tl.arange(0, ROWS)[:, None]
        live = heads < HEADS
        source, target = X + heads.to(tl.int64) * x_stride, OUT + heads.to(tl.int64) * out_stride
        mask = live & (pairs < HALF)
        if INTERLEAVED:
            x1, x2 = split_load(source, live, channels, 2 * HALF)
        else:
            x1, x2 = load(source + pairs, mask), load(source + HALF + pairs, mask)
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
        if OUT_INTERLEAVED:
            store(target + channels, tl.interleave(y1, y2), live & (channels < 2 * HALF))
        else:
            store(target + pairs, y1, mask)
            store(target + HALF + pairs, y2, mask)


@jit
def copy_channels(
    X,
    OUT,
    x_stride,
    out_stride,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    COLS: tl.constexpr,
):
    """Those from START to SIZE, of each of a token's heads."""
    for first in range(0, HEADS, ROWS):
        heads = first + tl.arange(0, ROWS)[:, None]
        for start in range(START, SIZE, COLS):
            cols = start + tl.arange(0, COLS)[None, :]
            mask = (heads < HEADS) & (cols < SIZE)
            x = load(X + heads.to(tl.int64) * x_stride + cols, mask)
            store(OUT + heads.to(tl.int64) * out_stride + cols, x, mask)


@jit
def _halves_swapped(x):
    """x is (tokens, heads, 2, half). Integers wrap around, so their sum less one of them is exactly the other."""
    bits = x.to(tl.int32, bitcast=True)
    other = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.uint32)  # Triton 3.2's interpreter sums in 64 bits
    return other.to(tl.float32, bitcast=True)


@jit
def _turn_whole_heads(
    X,
    OUT,
    COS,
    SIN,
    n_tokens,
    n_steps,
    x_batch,
    x_step,
    x_head,
    out_batch,
    out_step,
    out_head,
    cos_batch,
    cos_step,
    sin_batch,
    sin_step,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    DENSE: tl.constexpr,
    REVERSE: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A tile is ROWS heads of STEPS tokens, and ROWS divides HEADS."""
    if DENSE:  # with strides that it knows, the compiler makes one copy of a whole tile
        x_step, x_head, out_step, out_head, cos_step, sin_step = HEADS * SIZE, SIZE, HEADS * SIZE, SIZE, SIZE, SIZE
    GROUPS: tl.constexpr = HEADS // ROWS
    in_sequence = tl.cdiv(n_steps, STEPS)
    channels = tl.arange(0, SIZE)[None, None, :]
    sign = (2.0 * tl.arange(0, 2).to(tl.float32) - 1.0)[None, None, :, None] * (-1.0 if REVERSE else 1.0)
    for tile in range(tl.program_id(0), n_tokens // n_steps * in_sequence * GROUPS, tl.num_programs(0)):
        batch, first = tl.cast(tile // GROUPS // in_sequence, tl.int64), tile // GROUPS % in_sequence * STEPS
        index = tl.arange(0, STEPS)[:, None, None]
        # One step is one copy only with a constant mask, on which compiler 1.0.0 fails if the strides are unknown.
        steps, live = tl.cast(first, tl.int64) + index, index < (1 if DENSE and STEPS == 1 else n_steps - first)
        heads = tl.cast(tile % GROUPS * ROWS, tl.int64) + tl.arange(0, ROWS)[None, :, None]
        cos = load(COS + batch * cos_batch + steps * cos_step + channels, live).reshape(STEPS, 1, 2, SIZE // 2)
        sin = load(SIN + batch * sin_batch + steps * sin_step + channels, live).reshape(STEPS, 1, 2, SIZE // 2) * sign
        x = load(X + batch * x_batch + steps * x_step + heads * x_head + channels, live)
        x = x.reshape(STEPS, ROWS, 2, SIZE // 2)
        y = x * cos + (_halves_swapped(x * sin) if BACKWARD else _halves_swapped(x) * sin)
        target = OUT + batch * out_batch + steps * out_step + heads * out_head + channels
        store(target, y.reshape(STEPS, ROWS, SIZE), live)


@jit
def rope_kernel(
    Q,
    K,
    COS,
    SIN,
    Q_OUT,
    K_OUT,
    n_tokens,
    n_steps,
    q_batch,
    q_step,
    q_head,
    k_batch,
    k_step,
    k_head,
    q_out_batch,
    q_out_step,
    q_out_head,
    k_out_batch,
    k_out_step,
    k_out_head,
    cos_axis,
    cos_batch,
    cos_step,
    sin_axis,
    sin_batch,
    sin_step,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    START: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OUT_INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    REVERSE: tl.constexpr,
    BACKWARD: tl.constexpr,
    Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    Q_STEPS: tl.constexpr,
    K_STEPS: tl.constexpr,
    DENSE: tl.constexpr,
):
    """From START on, 2 * HALF of a head's SIZE channels turn. Without SIN, COS holds complex numbers.

    With Q_STEPS, which is for Llama's rotation alone, a tile has that many tokens and its heads are copied whole.
    """
    if Q_STEPS > 0:
        _turn_whole_heads(
            Q,
            Q_OUT,
            COS,
            SIN,
            n_tokens,
            n_steps,
            q_batch,
            q_step,
            q_head,
            q_out_batch,
            q_out_step,
            q_out_head,
            cos_batch,
            cos_step,
            sin_batch,
            sin_step,
            Q_HEADS,
            SIZE,
            Q_STEPS,
            Q_ROWS,
            DENSE,
            REVERSE,
            BACKWARD,
        )
        if K_HEADS > 0:
            _turn_whole_heads(
                K,
                K_OUT,
                COS,
                SIN,
                n_tokens,
                n_steps,
                k_batch,
                k_step,
                k_head,
                k_out_batch,
                k_out_step,
                k_out_head,
                cos_batch,
                cos_step,
                sin_batch,
                sin_step,
                K_HEADS,
                SIZE,
                K_STEPS,
                K_ROWS,
                DENSE,
                REVERSE,
                BACKWARD,
            )
    else:
        for token in tl.range(tl.program_id(0), n_tokens, tl.num_programs(0), num_stages=STAGES):
            batch, step = tl.cast(token // n_steps, tl.int64), tl.cast(token % n_steps, tl.int64)
            q, q_out = Q + batch * q_batch + step * q_step, Q_OUT + batch * q_out_batch + step * q_out_step
            k, k_out = K + batch * k_batch + step * k_step, K_OUT + batch * k_out_batch + step * k_out_step
            cos = COS + batch * cos_batch + step * cos_step
            for start in range(0, HALF, COLS // 2):
                pairs, channels = start + tl.arange(0, COLS // 2)[None, :], 2 * start + tl.arange(0, COLS)[None, :]
                one_row = tl.arange(0, 1)[:, None] < 1
                if SIN is None:
                    cos1, sin1 = split_load(cos, one_row, channels, 2 * HALF)
                    cos2, sin2 = cos1, sin1
                else:
                    sin = SIN + batch * sin_batch + step * sin_step
                    if (INTERLEAVED and OUT_INTERLEAVED) and not PER_PAIR:
                        cos1, cos2 = split_load(cos, one_row, channels, 2 * HALF)
                        sin1, sin2 = split_load(sin, one_row, channels, 2 * HALF)
                    else:
                        cos1 = _angles(cos, pairs, cos_axis, HALF, SECOND, THIRD)
                        sin1 = _angles(sin, pairs, sin_axis, HALF, SECOND, THIRD)
                        cos2, sin2 = cos1, sin1
                        if not PER_PAIR:
                            cos2 = _angles(cos + HALF, pairs, cos_axis, HALF, SECOND, THIRD)
                            sin2 = _angles(sin + HALF, pairs, sin_axis, HALF, SECOND, THIRD)
                if BACKWARD:  # the transposed matrix
                    sin1, sin2 = -sin2, -sin1
                if REVERSE:
                    sin1, sin2 = -sin1, -sin2
                _turn(
                    q + START,
                    q_out + START,
                    q_head,
                    q_out_head,
                    pairs,
                    channels,
                    cos1,
                    cos2,
                    sin1,
                    sin2,
                    Q_HEADS,
                    Q_ROWS,
                    HALF,
                    INTERLEAVED,
                    OUT_INTERLEAVED,
                )
                _turn(
                    k + START,
                    k_out + START,
                    k_head,
                    k_out_head,
                    pairs,
                    channels,
                    cos1,
                    cos2,
                    sin1,
                    sin2,
                    K_HEADS,
                    K_ROWS,
                    HALF,
                    INTERLEAVED,
                    OUT_INTERLEAVED,
                )
            if START > 0:
                copy_channels(q, q_out, q_head, q_out_head, Q_HEADS, Q_ROWS, 0, START, COLS)
                copy_channels(k, k_out, k_head, k_out_head, K_HEADS, K_ROWS, 0, START, COLS)
            elif 2 * HALF < SIZE:
                copy_channels(q, q_out, q_head, q_out_head, Q_HEADS, Q_ROWS, 2 * HALF, SIZE, COLS)
                copy_channels(k, k_out, k_head, k_out_head, K_HEADS, K_ROWS, 2 * HALF, SIZE, COLS)
