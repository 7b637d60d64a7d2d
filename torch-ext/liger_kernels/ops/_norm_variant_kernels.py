"""The kernels of norm_variants.py. Each is the forward into OUT; with DY it is the backward, and OUT is x's gradient.

A pointer that is None switches its part off. DW, DB and D_SCALE get each program's share of a gradient. Where several
programs share a row or a group, a first launch without OUT leaves their sums in SUMS, and a second adds these up.
"""

from .._runtime import jit, tl
from ._tiles import load, rounded, store, tile_rows


@jit
def _tanh(u):
    """tanh and its derivative. The exponential form cancels near 0, where the series serves."""
    u2, e = u * u, tl.exp2(tl.abs(u) * -2.8853900817779268)
    series, r = u + u * u2 * (-1 / 3 + u2 * (2 / 15 + u2 * (-17 / 315 + u2 * (62 / 2835)))), 1.0 / (1.0 + e)
    return tl.where(u2 < 0.1, series, tl.where(u < 0.0, e - 1.0, 1.0 - e) * r), 4.0 * e * r * r


@jit
def _rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH: tl.constexpr, SLOTS: tl.constexpr):
    """Each row's 1 / rms(u) and the mean of its terms, which are u * u in the forward and u * du in the backward."""
    if SUMS is not None and OUT is not None:
        total = load(SUMS + rows * SLOTS, live)
        for slot in tl.static_range(1, (WIDTH + terms.shape[1] - 1) // terms.shape[1]):
            total += load(SUMS + rows * SLOTS + slot, live)
    else:
        total = tl.sum(terms, 1, keep_dims=True)
    rstd = tl.rsqrt(total / WIDTH + eps) if DY is None else load(STATS + rows, live)
    if OUT is None:
        tl.store(SUMS + rows * SLOTS + across, total, mask=live)
    elif DY is None:
        tl.store(STATS + rows, rstd, mask=live)  # a row's column tiles all write the same bits
    return rstd, total / WIDTH


@jit
def _weight(W, offsets, mask, offset):
    return 1.0 if W is None else load(W + offsets, mask) + offset


@jit
def _put(POINTER, offsets, values, mask):
    if POINTER is not None:
        store(POINTER + offsets, values, mask)


@jit
def affine_norm_kernel(
    X, DY, W, B, STATS, SUMS, OUT, DW, DB, SCALE, D_SCALE, n_rows, n_shares, n_samples, x_stride, dy_stride, b_stride,
    scale_stride, eps, offset, TANH: tl.constexpr, PER_ROW: tl.constexpr, ROUND: tl.constexpr, KEEP: tl.constexpr,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """rms_norm(X) * W * (1 + SCALE) + B, or with TANH tanh(X * SCALE) * W + B.

    SCALE and B have a row for each sample of `n_rows` rows, or with PER_ROW for each row of the only sample.
    """
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    for item in range(tl.program_id(0), n_shares * n_samples * ACROSS, tl.num_programs(0)):
        part, across = item // ACROSS, item % ACROSS
        sample, cols = tl.cast(part % n_samples, tl.int64), across * COLS + tl.arange(0, COLS)[None, :]
        inside = cols < WIDTH
        if KEEP:
            kept = _weight(W, cols, inside, offset)
            kept *= _weight(None if TANH else SCALE, sample * scale_stride + cols, inside, 1.0)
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
                w = _weight(W, cols, inside, offset)
                factor = _weight(None if TANH else SCALE, at * scale_stride + cols, held, 1.0)
                gain = w * factor
            if TANH:
                alpha = tl.load(SCALE).to(tl.float32)
                y, slope = _tanh(alpha * x)
                slope *= dy * gain
                dx = alpha * slope
            else:
                terms = x * x if DY is None else x * dy * gain
                rstd, mean = _rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH, SLOTS)
                y = x * rstd
                dx = (dy * gain - y * (rstd * mean)) * rstd
            if DY is None and OUT is not None:
                y = (rounded(y, X) if ROUND else y) * gain
                store(OUT + rows * WIDTH + cols, y if B is None else y + load(B + at * b_stride + cols, held), mask)
            elif OUT is not None:
                store(OUT + rows * WIDTH + cols, dx, mask)
                if PER_ROW:
                    _put(DB, rows * WIDTH + cols, dy, mask)
                    _put(D_SCALE, rows * WIDTH + cols, dy * y * w, mask)
                    y *= factor
                dw, db = dw + dy * y, db + dy
                if TANH:
                    d_alpha += slope * x
        if OUT is not None:
            own, along = tl.cast(part, tl.int64) * WIDTH + cols, tl.sum(dw, 0, keep_dims=True)
            if not PER_ROW:
                _put(DB, own, tl.sum(db, 0, keep_dims=True), inside)
                if TANH:
                    _put(D_SCALE, item, tl.sum(d_alpha), None)
                else:
                    _put(D_SCALE, own, along * _weight(W, cols, inside, offset), inside)
                    along *= _weight(SCALE, sample * scale_stride + cols, inside, 1.0)
            _put(DW, own, along, inside)


@jit
def poly_norm_kernel(
    X, DY, W, B, STATS, SUMS, OUT, DW, DB, n_rows, n_shares, x_stride, dy_stride, eps,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """In a row, the result is a cubic in x. The digit in a name is the power of x."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    item, across = tl.program_id(0), tl.program_id(0) % ACROSS
    cols = across * COLS + tl.arange(0, COLS)[None, :]
    w3, w2, w1 = tl.load(W).to(tl.float32), tl.load(W + 1).to(tl.float32), tl.load(W + 2).to(tl.float32)
    dw3, dw2, dw1, db = (tl.zeros((ROWS, 1), tl.float32),) * 4
    for tile in tl.range(item // ACROSS, tl.cdiv(n_rows, ROWS), n_shares, num_stages=STAGES):
        rows, live = tile_rows(tile, n_rows, ROWS)
        mask, below = live & (cols < WIDTH), rows + n_rows
        x = load(X + rows * x_stride + cols, mask)
        dy = x if DY is None else load(DY + rows * dy_stride + cols, mask)
        x2, terms, step = x * x, x * dy, x * x if DY is None else x
        r1, m1 = _rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH, SLOTS)
        r2, m2 = _rms(terms * step, DY, STATS, SUMS, OUT, below, live, across, eps, WIDTH, SLOTS)
        r3, m3 = _rms(terms * step * step, DY, STATS, SUMS, OUT, below + n_rows, live, across, eps, WIDTH, SLOTS)
        c1, c2, c3, m1, m2, m3 = w1 * r1, w2 * r2, w3 * r3, m1 * r1, m2 * r2, m3 * r3
        if DY is None:
            b = 0.0 if B is None else tl.load(B).to(tl.float32)
            _put(OUT, rows * WIDTH + cols, ((c3 * x + c2) * x + c1) * x + b, mask)
        elif OUT is not None:
            by_rms = ((3.0 * c3 * r3 * m3 * x2 + 2.0 * c2 * r2 * m2) * x2 + c1 * r1 * m1) * x
            store(OUT + rows * WIDTH + cols, ((3.0 * c3 * x + 2.0 * c2) * x + c1) * dy - by_rms, mask)
            dw3, dw2, dw1, db = dw3 + m3, dw2 + m2, dw1 + m1, db + tl.sum(dy, 1, keep_dims=True)
    if OUT is not None:  # each column tile has seen its rows' whole means
        _put(DW, 3 * item, tl.sum(dw3) * (WIDTH / ACROSS), None)
        _put(DW, 3 * item + 1, tl.sum(dw2) * (WIDTH / ACROSS), None)
        _put(DW, 3 * item + 2, tl.sum(dw1) * (WIDTH / ACROSS), None)
        _put(DB, item, tl.sum(db), None)


@jit
def _near_mean(X, size):
    """The mean of up to 16 short runs, spread over `size` elements."""
    run, span, step = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.maximum(size // 17, 1)
    runs, length = tl.minimum(size, 16).to(tl.int32), tl.minimum(step, 16).to(tl.int32)
    x = load(X + run.to(tl.int64) * step + span, (run < runs) & (span < length))
    return tl.sum(x) / (runs * length)


@jit
def group_norm_kernel(
    X, DY, W, B, STATS, SUMS, OUT, DW, DB, n_groups, n_shares, length, eps, GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A group is CHANNELS rows of `length`, and a share of it is every `n_shares`th column tile.

    The forward sums d and d * d, where d is x less an estimate of its mean, so that the variance does not cancel.
    The backward sums w * dy and w * dy * d, with the mean itself.
    """
    span, size = tl.arange(0, COLS)[None, :], tl.cast(length, tl.int64) * CHANNELS
    for item in range(tl.program_id(0), n_groups * n_shares, tl.num_programs(0)):
        group, share = tl.cast(item % n_groups, tl.int64), item // n_groups
        base, first = group * size, group % GROUPS * CHANNELS
        if DY is None:
            mean = _near_mean(X + base, size)
        else:
            mean, rstd = tl.load(STATS + group), tl.load(STATS + n_groups + group)
        if SUMS is None or OUT is None:
            total, along = 0.0, 0.0
            for tile in range(tl.cdiv(CHANNELS, ROWS)):
                rows, live = tile_rows(tile, CHANNELS, ROWS)
                totals, products = (tl.zeros((ROWS, COLS), tl.float32),) * 2
                for start in tl.range(share * COLS, length, n_shares * COLS, num_stages=STAGES):
                    at, mask = base + rows * length + start + span, live & (start + span < length)
                    d = load(X + at, mask) - mean
                    if DY is None:  # Ascend compares floats on its vector unit, and integers one by one
                        real = tl.arange(0, ROWS)[:, None].to(tl.float32) < CHANNELS - tile * ROWS
                        d = tl.where(real & (span.to(tl.float32) < length - start), d, 0.0)
                    dy = d if DY is None else load(DY + at, mask)
                    totals, products = totals + dy, products + dy * d
                db, dw = tl.sum(totals, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)
                w = _weight(None if DY is None else W, first + rows, live, 0.0)
                total, along = total + tl.sum(w * db), along + tl.sum(w * dw)
                if DY is not None:
                    _put(DB, tl.cast(item, tl.int64) * CHANNELS + rows, db, live)
                    _put(DW, tl.cast(item, tl.int64) * CHANNELS + rows, dw * rstd, live)
        else:
            slots = tl.arange(0, SLOTS)
            total = tl.sum(load(SUMS + group * SLOTS + slots, slots < n_shares))
            along = tl.sum(load(SUMS + (n_groups + group) * SLOTS + slots, slots < n_shares))
        if OUT is None:
            tl.store(SUMS + group * SLOTS + share, total)
            tl.store(SUMS + (n_groups + group) * SLOTS + share, along)
        else:
            total, along = total / size.to(tl.float32), along / size.to(tl.float32)
            if DY is None:
                mean, rstd = mean + total, tl.rsqrt(tl.maximum(along - total * total, 0.0) + eps)
                tl.store(STATS + group, mean)
                tl.store(STATS + n_groups + group, rstd)
            for tile in range(tl.cdiv(CHANNELS, ROWS)):
                rows, live = tile_rows(tile, CHANNELS, ROWS)
                w = _weight(W, first + rows, live, 0.0)
                b = 0.0 if B is None else load(B + first + rows, live)
                for start in tl.range(share * COLS, length, n_shares * COLS, num_stages=STAGES):
                    at, mask = base + rows * length + start + span, live & (start + span < length)
                    y = (load(X + at, mask) - mean) * rstd
                    out = y * w + b if DY is None else (load(DY + at, mask) * w - total - y * (along * rstd)) * rstd
                    store(OUT + at, out, mask)
