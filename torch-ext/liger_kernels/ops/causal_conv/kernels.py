"""A kernel for each order in memory, and one for the update.

With DY a kernel computes the forward again on its way to the gradients. DW and DB then get each program's part of a
gradient. IDS has each token's sequence. A pointer that is None switches its part off. A tap's lag is how many steps of
the dilation it looks back: the weight's last column has lag 0.
"""

from ..._runtime import jit, tl
from .._shared.activations import activate
from .._shared.tile_access import load, store, store_if_given

#: The widest convolution whose inputs `window_kernel` holds.
WINDOW = 4


@jit
def _activate(z, KIND: tl.constexpr, UNFUSED: tl.constexpr):
    """`activate`. On a GPU the backward is nearly bound by arithmetic, of which `tl.sigmoid` would be a third."""
    if KIND == "identity":
        y, slope = z, 1.0
    elif KIND == "silu" and not UNFUSED:
        root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))
        sigmoid = root * root
        y = z * sigmoid
        slope = sigmoid + y * (1.0 - sigmoid)
    else:
        y, slope = activate(z, KIND)
    return y, slope


@jit
def _tap(W, channels, inside, LAG: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BY_TAP: tl.constexpr):
    """The channels' weights for one lag. With BY_TAP, W is transposed."""
    if LAG >= WIDTH:
        weights = tl.zeros(channels.shape, tl.float32)
    elif BY_TAP:
        weights = load(W + (WIDTH - 1 - LAG) * CHANNELS + channels, inside)
    else:
        weights = load(W + (WIDTH - 1 - LAG) + channels * WIDTH, inside)
    return weights


@jit
def _store_tap(DW, values, inside, LAG: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    if LAG < WIDTH:
        store(DW + (WIDTH - 1 - LAG) * CHANNELS, values, inside)


@jit
def _across(values, same_sequence, IDS, LAG: tl.constexpr, WIDTH: tl.constexpr):
    """What passes between two tokens that are LAG apart. A product with 0 would let a NaN through."""
    if LAG >= WIDTH:
        values = tl.zeros(values.shape, tl.float32)
    elif IDS is not None:
        values = tl.where(same_sequence, values, 0.0)
    return values


@jit
def window_kernel(
    X,
    W,
    B,
    IDS,
    DY,
    OUT,
    DW,
    DB,
    n_items,
    n_tokens,
    n_runs,
    n_rounds,
    x_batch_stride,
    dy_batch_stride,
    X_STRIDE: tl.constexpr,
    DY_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEAD: tl.constexpr,
    UNFUSED: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Channels last. A program walks along a run of tokens with COLS channels, and so reads each element once.

    It holds the last three inputs, and in the backward their unfinished gradients, so OUT trails by three steps there.
    Its first LEAD steps only fill that window. With a dilation, a run takes every so-manyth token.
    """
    ACROSS: tl.constexpr = (CHANNELS + COLS - 1) // COLS
    span = tl.arange(0, COLS)
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        start, part = item % ACROSS * COLS, item // ACROSS
        phase, run, batch = part % DILATION, part // DILATION % n_runs, tl.cast(part // DILATION // n_runs, tl.int64)
        channels, present = start + span, COLS if CHANNELS % COLS == 0 else CHANNELS - start
        inside = span < present
        w0 = _tap(W, channels, inside, 0, WIDTH, CHANNELS, UNFUSED)
        w1 = _tap(W, channels, inside, 1, WIDTH, CHANNELS, UNFUSED)
        w2 = _tap(W, channels, inside, 2, WIDTH, CHANNELS, UNFUSED)
        w3 = _tap(W, channels, inside, 3, WIDTH, CHANNELS, UNFUSED)
        if B is not None:
            bias = load(B + channels, inside)
        # Each has zeros of its own. With shared ones, Triton takes `x2 = x1` for no change, and does not carry x2.
        x1, x2, x3 = tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32)
        dx1, dx2, dx3 = (tl.zeros((COLS,), tl.float32),) * 3
        dw0, dw1, dw2, dw3, db = (tl.zeros((COLS,), tl.float32),) * 5
        id1, id2, id3 = 0, 0, 0
        first = run * (n_rounds * UNROLL - LEAD) * DILATION + phase
        for turn in tl.range(0, n_rounds, num_stages=STAGES):
            top = first + (turn * UNROLL - LEAD) * DILATION
            x_at = batch * x_batch_stride + tl.cast(top, tl.int64) * X_STRIDE + start
            dy_at = batch * dy_batch_stride + tl.cast(top, tl.int64) * DY_STRIDE + start
            out_at = (batch * n_tokens + top) * CHANNELS + start
            for ahead in tl.static_range(0, UNROLL * DILATION, DILATION):
                token = top + ahead
                exists, owned = (token >= 0) & (token < n_tokens), token >= first
                readable = span < tl.where(exists, present, 0)
                x0 = load(X + x_at + span + ahead * X_STRIDE, readable)
                id0 = 0 if IDS is None else tl.load(IDS + batch * n_tokens + tl.where(exists, token, 0))
                seen1 = _across(x1, id1 == id0, IDS, 1, WIDTH)
                seen2 = _across(x2, id2 == id0, IDS, 2, WIDTH)
                seen3 = _across(x3, id3 == id0, IDS, 3, WIDTH)
                z = w0 * x0 if B is None else bias + w0 * x0
                y, slope = _activate(z + w1 * seen1 + w2 * seen2 + w3 * seen3, ACTIVATION, UNFUSED)
                if DY is None:
                    writable = span < tl.where(exists & owned, present, 0)
                    store(OUT + out_at + span + ahead * CHANNELS, y, writable)
                else:
                    dz = slope * load(DY + dy_at + span + ahead * DY_STRIDE, readable)
                    finished = dx3 + w3 * _across(dz, id3 == id0, IDS, 3, WIDTH)
                    dx3 = dx2 + w2 * _across(dz, id2 == id0, IDS, 2, WIDTH)
                    dx2 = dx1 + w1 * _across(dz, id1 == id0, IDS, 1, WIDTH)
                    dx1 = w0 * dz
                    behind = token - 3 * DILATION
                    writable = span < tl.where(owned & (behind >= 0) & (behind < n_tokens), present, 0)
                    store(OUT + out_at + span + (ahead - 3 * DILATION) * CHANNELS, finished, writable)
                    dz = tl.where(owned, dz, 0.0)
                    dw0, dw1, dw2, dw3 = dw0 + dz * x0, dw1 + dz * seen1, dw2 + dz * seen2, dw3 + dz * seen3
                    db += dz
                x1, x2, x3 = x0, x1, x2
                id1, id2, id3 = id0, id1, id2
        own = tl.cast(part, tl.int64) * CHANNELS
        store_if_given(DB, own + channels, db, inside)
        if DW is not None:
            _store_tap(DW + own * WIDTH + channels, dw0, inside, 0, WIDTH, CHANNELS)
            _store_tap(DW + own * WIDTH + channels, dw1, inside, 1, WIDTH, CHANNELS)
            _store_tap(DW + own * WIDTH + channels, dw2, inside, 2, WIDTH, CHANNELS)
            _store_tap(DW + own * WIDTH + channels, dw3, inside, 3, WIDTH, CHANNELS)


@jit
def _shifted(ROW, IDS, ids, first, n_tokens, COLS: tl.constexpr):
    """A channel from token `first` on, with 0 outside the row and where the sequence is not that in `ids`."""
    span = tl.arange(0, COLS)
    high = tl.minimum(tl.maximum(n_tokens - first, 0), COLS)
    low = tl.minimum(tl.maximum(-first, 0), high)
    exists = (span >= low) & (span < high)
    values = load(ROW + first + span, exists)
    if IDS is not None:
        values = tl.where(tl.load(IDS + first + span, mask=exists, other=0) == ids, values, 0.0)
    return values


@jit
def taps_kernel(
    X,
    W,
    B,
    IDS,
    DY,
    OUT,
    DW,
    DB,
    n_items,
    n_tokens,
    n_x_batch,
    n_x_row,
    n_dy_batch,
    n_dy_row,
    step,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNFUSED: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Channels first, with any width. A program takes COLS tokens of a channel, and loads them once for each tap.

    The backward is two launches. With DY, OUT is the gradient before the activation. The forward of that, with a
    negative `step` for the dilation, is x's gradient.
    """
    span, in_row = tl.arange(0, COLS), tl.cdiv(n_tokens, COLS)
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        first, row = item % in_row * COLS, tl.cast(item // in_row, tl.int64)
        batch, channel, inside = row // CHANNELS, row % CHANNELS, span < n_tokens - first
        x_row, newest = X + (batch * n_x_batch + channel * n_x_row), W + (channel * WIDTH + WIDTH - 1)
        row_ids = None if IDS is None else IDS + batch * n_tokens
        ids = 0 if IDS is None else tl.load(row_ids + first + span, mask=inside, other=0)
        z = tl.zeros((COLS,), tl.float32)
        for lag in tl.range(0, WIDTH, loop_unroll_factor=UNROLL):
            z += _shifted(x_row, row_ids, ids, first - lag * step, n_tokens, COLS) * tl.load(newest - lag).to(
                tl.float32
            )
        if B is not None:
            z += tl.load(B + channel).to(tl.float32)
        result, slope = _activate(z, ACTIVATION, UNFUSED)
        if DY is not None:
            result = slope * load(DY + (batch * n_dy_batch + channel * n_dy_row + first) + span, inside)
            part = batch * in_row + item % in_row
            store_if_given(DB, part * CHANNELS + channel, tl.sum(result), None)
            if DW is not None:
                for lag in tl.range(0, WIDTH, loop_unroll_factor=UNROLL):
                    seen = _shifted(x_row, row_ids, ids, first - lag * step, n_tokens, COLS)
                    store(DW + (part * WIDTH + WIDTH - 1 - lag) * CHANNELS + channel, tl.sum(result * seen), None)
        store(OUT + (row * n_tokens + first) + span, result, inside)


@jit
def update_kernel(
    X,
    STATE,
    W,
    B,
    OUT,
    n_items,
    x_stride,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNFUSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """One more token. Each channel's STATE has its last LENGTH inputs, and moves on by one."""
    ACROSS: tl.constexpr = (CHANNELS + ROWS - 1) // ROWS
    span, slots = tl.arange(0, ROWS), tl.arange(0, COLS)[None, :]
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        start, batch = item % ACROSS * ROWS, tl.cast(item // ACROSS, tl.int64)
        inside, rows, live = span < CHANNELS - start, start + span[:, None], span[:, None] < CHANNELS - start
        state = STATE + batch * (CHANNELS * LENGTH) + rows * LENGTH + slots
        x = load(X + (batch * x_stride + start) + span, inside)[:, None]
        window = tl.where(slots == WIDTH - 1, x, load(state + (LENGTH - WIDTH + 1), live & (slots < WIDTH - 1)))
        moved = tl.where(slots == LENGTH - 1, x, load(state + 1, live & (slots < LENGTH - 1)))
        z = tl.sum(window * load(W + rows * WIDTH + slots, live & (slots < WIDTH)), 1)
        if B is not None:
            z += load(B + start + span, inside)
        y, _ = _activate(z, ACTIVATION, UNFUSED)
        store(OUT + (batch * CHANNELS + start) + span, y, inside)
        if not UNFUSED:  # a GPU's threads overwrite what others read
            tl.debug_barrier()
        store(state, moved, live & (slots < LENGTH))
