"""GroupNorm's kernel. It is the forward into OUT; with DY it is the backward, and OUT is x's gradient.

A pointer that is None switches its part off. DW and DB get each program's part of a gradient. SUMS is
described in _shared/split_rows.py.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load, load_weight, store, store_if_given, tile_rows


@jit
def _near_mean(X, size):
    """The mean of up to 16 short runs, spread over `size` elements."""
    run, span, step = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.maximum(size // 17, 1)
    runs, length = tl.minimum(size, 16).to(tl.int32), tl.minimum(step, 16).to(tl.int32)
    x = load(X + run.to(tl.int64) * step + span, (run < runs) & (span < length))
    return tl.sum(x) / (runs * length)


@jit
def group_norm_kernel(
    SUMS,
    OUT,
    X,
    DY,
    W,
    B,
    STATS,
    DW,
    DB,
    n_groups,
    n_shares,
    length,
    eps,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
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
                w = load_weight(None if DY is None else W, first + rows, live, 0.0)
                total, along = total + tl.sum(w * db), along + tl.sum(w * dw)
                if DY is not None:
                    store_if_given(DB, tl.cast(item, tl.int64) * CHANNELS + rows, db, live)
                    store_if_given(DW, tl.cast(item, tl.int64) * CHANNELS + rows, dw * rstd, live)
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
                w = load_weight(W, first + rows, live, 0.0)
                b = 0.0 if B is None else load(B + first + rows, live)
                for start in tl.range(share * COLS, length, n_shares * COLS, num_stages=STAGES):
                    at, mask = base + rows * length + start + span, live & (start + span < length)
                    y = (load(X + at, mask) - mean) * rstd
                    out = y * w + b if DY is None else (load(DY + at, mask) * w - total - y * (along * rstd)) * rstd
                    store(OUT + at, out, mask)
