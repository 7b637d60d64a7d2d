"""The kernel behind every loss. A program takes one row of logits at a time, tile by tile.

It fills STATS if FIND, and else reads them. With a GRADIENT it writes the logits' gradient there, for the statistics'
gradient UPSTREAM. If SHARDED, a row has only the words from `first_word` on: FIND gives partials, and a later launch
gets the statistics that all ranks' make.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load_span, quick_exp, store_span
from . import reference

# The columns of a token's statistics, as a kernel may name them.
N_STATS = tl.constexpr(reference.COLUMNS)
AT_LOG_PROB = tl.constexpr(reference.LOG_PROB)
AT_LSE = tl.constexpr(reference.LSE)
AT_LSE_SQUARED = tl.constexpr(reference.LSE_SQUARED)
AT_ENTROPY = tl.constexpr(reference.ENTROPY)
AT_TOTAL = tl.constexpr(reference.TOTAL)
AT_TOP = tl.constexpr(reference.TOP)
AT_LOG_SUM = tl.constexpr(reference.LOG_SUM)
AT_ARGMAX = tl.constexpr(reference.ARGMAX)
AT_TARGET = tl.constexpr(reference.TARGET)
AT_REST = tl.constexpr(reference.REST)
AT_MOMENT = tl.constexpr(reference.MOMENT)


@jit
def _shaped(x, scale, softcap, SCALED: tl.constexpr, CAPPED: tl.constexpr):
    """z from a logit, and dz / dx."""
    slope = 1.0
    if SCALED:
        x, slope = x * scale, scale
    if CAPPED:
        u = x * (1.0 / softcap)
        tanh = 2.0 * tl.sigmoid(2.0 * u) - 1.0
        if CAPPED == 2:  # the exact tanh: the quick one cancels near 0, where a Padé approximant is good to an ulp
            u2 = u * u
            near = u * (945.0 + u2 * (105.0 + u2)) / (945.0 + u2 * (420.0 + 15.0 * u2))
            tanh = tl.where(u2 < 0.8, near, tanh)
        x, slope = softcap * tanh, slope * (1.0 - tanh * tanh)
    return x, slope


@jit
def _replace_at(values, at, value, UNFUSED: tl.constexpr):
    """A tile with `value` in the place `at`, which may lie outside it. Looking for it is three passes if UNFUSED."""
    if not UNFUSED:
        values = tl.where(tl.arange(0, values.shape[0]) == at, value, values)
    elif (at >= 0) & (at < values.shape[0]):
        values = tl.where(tl.arange(0, values.shape[0]) == at, value, values)
    return values


@jit
def _gather(
    X,
    WEIGHT,
    start,
    label,
    top,
    best,
    sums,
    moments,
    totals,
    scale,
    softcap,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    TOTAL: tl.constexpr,
    ARGMAX: tl.constexpr,
    VALID: tl.constexpr,
    COLS: tl.constexpr,
    UNFUSED: tl.constexpr,
):
    """Takes a tile into the running maximum `top`, and into the sums of e and of e * (z - top), e = exp(z - top).

    The sums leave the label out. When its probability is near 1, the loss and its gradient are what the rest add up to.
    """
    z, _ = _shaped(load_span(X, start, VALID, COLS), scale, softcap, SCALED, CAPPED)
    if TOTAL:
        totals += z if WEIGHT is None else z * load_span(WEIGHT, start, VALID, COLS)
    lanes = tl.arange(0, COLS).to(tl.float32)  # Ascend compares floats on its vector unit, and integers one by one
    if VALID < COLS:
        z = tl.where(lanes < VALID, z, float("-inf"))
    peak = tl.max(z, 0)
    if ARGMAX:
        best = tl.where(peak > top, start + tl.min(tl.where(z == peak, lanes, COLS * 1.0), 0), best)
    if UNFUSED:
        raised = tl.where(peak > top, peak, top)  # Ascend takes a maximum of scalars on its vector unit, in six ops
        shrink, e = tl.exp(top - raised), _replace_at(tl.exp(z - raised), label - start, 0.0, UNFUSED)
    else:
        raised = tl.maximum(top, peak)
        shrink, e = quick_exp(top - raised), tl.where(tl.arange(0, COLS) == label - start, 0.0, quick_exp(z - raised))
    if ENTROPY:  # the floors keep 0 * -inf out
        moments = shrink * (moments + sums * tl.maximum(top - raised, -1e4)) + e * tl.maximum(z - raised, -1e4)
    return raised, best, shrink * sums + e, moments, totals


@jit
def _differentiate(
    X,
    WEIGHT,
    OUT,
    start,
    label,
    top,
    log_sum,
    by_p,
    at_label,
    by_entropy,
    by_total,
    scale,
    softcap,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    TOTAL: tl.constexpr,
    VALID: tl.constexpr,
    COLS: tl.constexpr,
    UNFUSED: tl.constexpr,
):
    z, slope = _shaped(load_span(X, start, VALID, COLS), scale, softcap, SCALED, CAPPED)
    log_p = z - top - log_sum
    p = tl.exp(log_p) if UNFUSED else quick_exp(log_p)  # Ascend's exp2 is a multiplication and an exp
    if ENTROPY:
        dz = p * (by_p - by_entropy * tl.maximum(log_p, -1e4))
    else:
        dz = p * by_p
    dz = _replace_at(dz, label - start, at_label, UNFUSED)
    if TOTAL:
        dz += by_total if WEIGHT is None else by_total * load_span(WEIGHT, start, VALID, COLS)
    store_span(OUT, start, dz * slope, VALID, COLS)


@jit
def token_kernel(
    LOGITS,
    WEIGHT,
    LABELS,
    STATS,
    UPSTREAM,
    GRADIENT,
    n_rows,
    stride,
    out_stride,
    first_word,
    scale,
    softcap,
    WIDTH: tl.constexpr,
    FIND: tl.constexpr,
    SHARDED: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    TOTAL: tl.constexpr,
    ARGMAX: tl.constexpr,
    BY_PROB: tl.constexpr,
    COLS: tl.constexpr,
    UNFUSED: tl.constexpr,
    STAGES: tl.constexpr,
):
    TAIL: tl.constexpr = WIDTH % COLS
    FULL: tl.constexpr = WIDTH - TAIL
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        x, stats, label = LOGITS + row * stride, STATS + row * N_STATS, tl.load(LABELS + row)
        if label >= 0:
            if SHARDED:  # it may now lie outside the row, where no tile finds it
                label -= first_word
            if FIND:
                read_at = label
                if SHARDED:
                    read_at = tl.where((label >= 0) & (label < WIDTH), label, 0)
                target, _ = _shaped(tl.load(x + read_at).to(tl.float32), scale, softcap, SCALED, CAPPED)
                # The least finite number, so that -inf - top is -inf and not NaN.
                top, best = tl.full((), -3.4028234663852886e38, tl.float32), tl.full((), 0.0, tl.float32)
                sums = tl.zeros((COLS,), tl.float32)
                moments, totals = sums, sums
                for start in tl.range(0, FULL, COLS, num_stages=STAGES):
                    top, best, sums, moments, totals = _gather(
                        x,
                        WEIGHT,
                        start,
                        label,
                        top,
                        best,
                        sums,
                        moments,
                        totals,
                        scale,
                        softcap,
                        SCALED,
                        CAPPED,
                        ENTROPY,
                        TOTAL,
                        ARGMAX,
                        COLS,
                        COLS,
                        UNFUSED,
                    )
                if TAIL > 0:
                    top, best, sums, moments, totals = _gather(
                        x,
                        WEIGHT,
                        FULL,
                        label,
                        top,
                        best,
                        sums,
                        moments,
                        totals,
                        scale,
                        softcap,
                        SCALED,
                        CAPPED,
                        ENTROPY,
                        TOTAL,
                        ARGMAX,
                        TAIL,
                        COLS,
                        UNFUSED,
                    )
                if SHARDED:
                    tl.store(stats + AT_TARGET, tl.where(label == read_at, target, 0.0))
                    tl.store(stats + AT_REST, tl.sum(sums, 0))
                    if ENTROPY:
                        tl.store(stats + AT_MOMENT, tl.sum(moments, 0))
                    best += first_word
                else:
                    own, rest = tl.exp(target - top), tl.sum(sums, 0)
                    log_sum, odds = tl.log(own + rest), rest / own
                    small = odds * (odds * (0.5 - odds * (1 / 3 - 0.25 * odds)) - 1.0)  # -log(1 + odds)
                    log_prob, lse = tl.where(odds < 0.02, small, target - top - log_sum), top + log_sum
                    tl.store(stats + AT_LOG_PROB, log_prob)
                    tl.store(stats + AT_LSE, lse)
                    tl.store(stats + AT_LSE_SQUARED, tl.minimum(lse * lse, 1e38))  # finite: it is often multiplied by 0
                    if ENTROPY:
                        entropy = log_sum - (tl.sum(moments, 0) + own * tl.maximum(target - top, -1e4)) / (own + rest)
                        tl.store(stats + AT_ENTROPY, entropy)
                    tl.store(stats + AT_LOG_SUM, log_sum)
                if TOTAL:
                    tl.store(stats + AT_TOTAL, tl.sum(totals, 0))
                tl.store(stats + AT_TOP, top)
                if ARGMAX:
                    tl.store(stats + AT_ARGMAX, best)
            else:
                log_prob, entropy = tl.load(stats + AT_LOG_PROB), tl.load(stats + AT_ENTROPY)
                top, log_sum = tl.load(stats + AT_TOP), tl.load(stats + AT_LOG_SUM)

            if GRADIENT is not None:
                upstream, out = UPSTREAM + row * N_STATS, GRADIENT + row * out_stride
                factor = tl.exp(log_prob) if BY_PROB else 1.0
                by_label, by_total = factor * tl.load(upstream + AT_LOG_PROB), factor * tl.load(upstream + AT_TOTAL)
                by_entropy = factor * tl.load(upstream + AT_ENTROPY)
                by_p = factor * (
                    tl.load(upstream + AT_LSE) + 2.0 * tl.load(upstream + AT_LSE_SQUARED) * (top + log_sum)
                )
                if ENTROPY:
                    by_p -= by_entropy * entropy
                p = tl.exp(log_prob)
                small = -log_prob * (1.0 + log_prob * (0.5 + log_prob * (1 / 6 + log_prob / 24)))  # 1 - p
                at_label = by_label * tl.where(log_prob > -0.02, small, 1.0 - p) + by_p * p
                if ENTROPY:
                    at_label -= by_entropy * p * tl.maximum(log_prob, -1e4)
                by_p -= by_label
                # From the row's end, which is the part most likely to be in the cache still.
                if TAIL > 0:
                    _differentiate(
                        x,
                        WEIGHT,
                        out,
                        FULL,
                        label,
                        top,
                        log_sum,
                        by_p,
                        at_label,
                        by_entropy,
                        by_total,
                        scale,
                        softcap,
                        SCALED,
                        CAPPED,
                        ENTROPY,
                        TOTAL,
                        TAIL,
                        COLS,
                        UNFUSED,
                    )
                for done in tl.range(0, FULL, COLS, num_stages=STAGES):
                    _differentiate(
                        x,
                        WEIGHT,
                        out,
                        FULL - COLS - done,
                        label,
                        top,
                        log_sum,
                        by_p,
                        at_label,
                        by_entropy,
                        by_total,
                        scale,
                        softcap,
                        SCALED,
                        CAPPED,
                        ENTROPY,
                        TOTAL,
                        COLS,
                        COLS,
                        UNFUSED,
                    )
        elif GRADIENT is not None:
            for first in range(0, FULL, COLS):
                store_span(GRADIENT + row * out_stride, first, tl.zeros((COLS,), tl.float32), COLS, COLS)
            if TAIL > 0:
                store_span(GRADIENT + row * out_stride, FULL, tl.zeros((COLS,), tl.float32), TAIL, COLS)
