"""The kernel behind every divergence. A program takes one pair of rows at a time, tile by tile.

q is the student's distribution and p the teacher's. reference.py gives the kinds.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load_span, quick_exp, store_span
from ..token_stats.kernels import AT_LOG_PROB, AT_LOG_SUM, AT_TOP, N_STATS


@jit
def _expm1(x):
    return tl.where(
        x > -0.1, x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24 + x / 120)))), quick_exp(x) - 1.0
    )  # x <= 0


@jit
def _times(probability, x):
    return tl.where(probability == 0.0, 0.0, probability * x)  # keeps 0 * inf out


@jit
def _terms(
    X,
    Y,
    start,
    x_top,
    x_log,
    y_top,
    y_log,
    scale,
    beta,
    alpha,
    eps,
    KIND: tl.constexpr,
    LOGITS: tl.constexpr,
    VALID: tl.constexpr,
    COLS: tl.constexpr,
):
    """A tile's terms of the loss, their slopes along log q, q and y. For "cosine", slopes and q are x and y.

    With LOGITS, p and q each sum to 1, so q - p may join the terms and q the slopes. Both then vanish as q nears p,
    and come from `gap`, log(q / p), whose small values the difference of two probabilities would round away.
    """
    x, y = load_span(X, start, VALID, COLS), load_span(Y, start, VALID, COLS)
    if KIND == "cosine":
        terms, slopes, q = x * y, x, y
    elif KIND == "tvd":
        terms, slopes, q = 0.5 * tl.abs(x - y), tl.where(x > y, 0.5, tl.where(x < y, -0.5, 0.0)), x
    else:
        gap = x - y
        if LOGITS:
            if KIND != "kl":  # tops that are far apart come off first, or x - y would round at their distance
                far = tl.where((x_top - y_top) * (x_top - y_top) > 1.0, 1.0, 0.0)
                gap = (x - far * x_top / scale) - (y - far * y_top / scale)
                gap, y = gap * scale - (1.0 - far) * (x_top - y_top) - (x_log - y_log), y * scale - y_top - y_log
            x = x * scale - x_top - x_log
        q, p = quick_exp(x), y if KIND == "kl" else quick_exp(y)
        if VALID < COLS:
            inside = tl.arange(0, COLS).to(tl.float32) < VALID
            q, p = tl.where(inside, q, 0.0), tl.where(inside, p, 0.0)
        gap = tl.where(q + p == 0.0, 0.0, gap)
        if KIND == "kl":
            gap = x - tl.log(tl.where(p < 0.0, p, tl.maximum(p, eps)))  # NaN for what is no probability
        shortfall = _expm1(-tl.abs(gap))  # the lesser probability over the greater, minus 1
        excess = tl.where(gap > 0.0, -q, p) * shortfall  # q - p
        if KIND == "kl":
            terms, slopes = _times(p, -gap), tl.where(p > eps, excess, q - p) if LOGITS else -p
        elif KIND == "forward":
            terms, slopes = _times(p, -gap), excess if LOGITS else -p
            if LOGITS:
                terms += excess
        elif KIND == "reverse":
            product = _times(q, gap)
            terms, slopes = product - excess if LOGITS else product, product if LOGITS else product + q
        else:  # `mixed` is the log of the mixture over the greater probability
            lesser, greater = tl.where(gap > 0.0, beta, alpha), tl.where(gap > 0.0, alpha, beta)
            mixed = tl.log(greater + lesser * quick_exp(-tl.abs(gap)))
            if LOGITS:
                r = lesser * shortfall
                series = r * (1.0 - r * (0.5 - r * (1 / 3 - r * (0.25 - r * (0.2 - r / 6)))))  # log(1 + r)
                mixed = tl.where(r > -0.1, series, mixed)
            slopes = alpha * _times(q, tl.minimum(gap, 0.0) - mixed)
            terms = slopes - beta * _times(p, tl.maximum(gap, 0.0) + mixed)
    return terms, slopes, q, y


@jit
def divergence_kernel(
    X,
    Y,
    UPSTREAM,
    LABELS,
    X_STATS,
    Y_STATS,
    HARD_STATS,
    TOTALS,
    OUT,
    n_rows,
    x_stride,
    y_stride,
    upstream_stride,
    out_stride,
    scale,
    beta,
    alpha,
    eps,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    EACH: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    LOGITS: tl.constexpr = X_STATS is not None
    TWICE: tl.constexpr = LOGITS or KIND == "cosine"  # the gradient needs sums over the row
    TAIL: tl.constexpr = WIDTH % COLS
    FULL: tl.constexpr = WIDTH - TAIL
    PARTS: tl.constexpr = 2 if TAIL > 0 else 1  # full tiles carry no mask, so the tail is a loop of its own
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        x, y, label = X + row * x_stride, Y + row * y_stride, tl.load(LABELS + row)
        if label >= 0:
            x_top, x_log, y_top, y_log, factor = 0.0, 0.0, 0.0, 0.0, 1.0
            if LOGITS:
                x_top, x_log = tl.load(X_STATS + row * N_STATS + AT_TOP), tl.load(X_STATS + row * N_STATS + AT_LOG_SUM)
            if Y_STATS is not None:
                y_top, y_log = tl.load(Y_STATS + row * N_STATS + AT_TOP), tl.load(Y_STATS + row * N_STATS + AT_LOG_SUM)
            if UPSTREAM is not None and not EACH:
                factor = tl.load(UPSTREAM)
            losses = tl.zeros((COLS,), tl.float32)
            sums, squares, coarse, fine = losses, losses, losses, losses
            for tail in tl.static_range(PARTS):
                for start in tl.range(tail * FULL, FULL + tail * TAIL, COLS, num_stages=STAGES):
                    terms, slopes, q, p = _terms(
                        x,
                        y,
                        start,
                        x_top,
                        x_log,
                        y_top,
                        y_log,
                        scale,
                        beta,
                        alpha,
                        eps,
                        KIND,
                        LOGITS,
                        TAIL if tail else COLS,
                        COLS,
                    )
                    losses += terms
                    if KIND == "cosine":
                        sums, squares = sums + slopes * slopes, squares + q * q
                    elif LOGITS:
                        sums += slopes
                        if KIND == "kl":
                            rounded = (p + 16.0) - 16.0  # to multiples of 2**-19, which add up exactly
                            coarse, fine = coarse + rounded, fine + (p - rounded)
                    elif OUT is not None:
                        if UPSTREAM is not None and EACH:
                            slopes *= load_span(UPSTREAM + row * upstream_stride, start, TAIL if tail else COLS, COLS)
                        out = terms if UPSTREAM is None else slopes * factor
                        store_span(OUT + row * out_stride, start, out, TAIL if tail else COLS, COLS)
            loss, by_slope, by_q = tl.sum(losses, 0), factor * scale, -factor * scale * tl.sum(sums, 0)
            if KIND == "cosine":
                x_square, y_square = tl.maximum(tl.sum(sums, 0), eps * eps), tl.maximum(tl.sum(squares, 0), eps * eps)
                inverse = 1.0 / (tl.sqrt(x_square) * tl.sqrt(y_square))
                cosine = loss * inverse
                loss, by_slope, by_q = (
                    beta * (1.0 - cosine),
                    factor * beta * cosine / x_square,
                    -factor * beta * inverse,
                )
            elif KIND == "kl" and LOGITS:  # q sums to 1 plus the error in x_log, which only this kind's terms feel
                most, rest = tl.sum(coarse, 0), tl.sum(fine, 0)
                loss += (most + rest) * ((most - 1.0) + rest + tl.sum(sums, 0))
            tl.store(TOTALS + row, loss)

            if TWICE and OUT is not None:
                if HARD_STATS is not None:
                    hard, by_hard = HARD_STATS + row * N_STATS, tl.load(UPSTREAM + 1)
                    at_label, top, log_sum = (
                        _expm1(tl.load(hard + AT_LOG_PROB)),
                        tl.load(hard + AT_TOP),
                        tl.load(hard + AT_LOG_SUM),
                    )
                for tail in tl.static_range(PARTS):
                    for start in tl.range(tail * FULL, FULL + tail * TAIL, COLS, num_stages=STAGES):
                        terms, slopes, q, p = _terms(
                            x,
                            y,
                            start,
                            x_top,
                            x_log,
                            y_top,
                            y_log,
                            scale,
                            beta,
                            alpha,
                            eps,
                            KIND,
                            LOGITS,
                            TAIL if tail else COLS,
                            COLS,
                        )
                        out = by_slope * slopes + by_q * q
                        if HARD_STATS is not None:
                            softmax = quick_exp(load_span(x, start, TAIL if tail else COLS, COLS) - top - log_sum)
                            out += by_hard * tl.where(tl.arange(0, COLS) == label - start, at_label, softmax)
                        store_span(OUT + row * out_stride, start, out, TAIL if tail else COLS, COLS)
        elif OUT is not None:
            for tail in tl.static_range(PARTS):
                for start in range(tail * FULL, FULL + tail * TAIL, COLS):
                    store_span(
                        OUT + row * out_stride, start, tl.zeros((COLS,), tl.float32), TAIL if tail else COLS, COLS
                    )
