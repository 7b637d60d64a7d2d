"""Total variation from two rows of logits and their `token_stats`. A program takes one pair at a time, tile by tile.

p is the student's softmax and q the teacher's. With s the sign of p - q, the distance is the sum of s (p - q) / 2, and
its gradient for the student's logits is p (s - the mean of s under p) / 2.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load_span, quick_exp, store_span
from ..token_stats.kernels import AT_LOG_SUM, AT_TOP, N_STATS


@jit
def _log_probs(LOGITS, start, top, log_sum, VALID: tl.constexpr, COLS: tl.constexpr):
    log_probs = load_span(LOGITS, start, VALID, COLS) - top - log_sum
    if VALID < COLS:
        log_probs = tl.where(tl.arange(0, COLS).to(tl.float32) < VALID, log_probs, float("-inf"))
    return log_probs


@jit
def _sign(log_p, log_q):
    return tl.where(log_p > log_q, 1.0, tl.where(log_p < log_q, -1.0, 0.0))


@jit
def ce_tvd_forward_kernel(
    X,
    Y,
    LABELS,
    X_STATS,
    Y_STATS,
    DISTANCES,
    MEAN_SIGNS,
    n_rows,
    x_stride,
    y_stride,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    TAIL: tl.constexpr = WIDTH % COLS
    FULL: tl.constexpr = WIDTH - TAIL
    PARTS: tl.constexpr = 2 if TAIL > 0 else 1  # full tiles carry no mask, so the tail is a loop of its own
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        if tl.load(LABELS + row) >= 0:
            x_top, x_log = tl.load(X_STATS + row * N_STATS + AT_TOP), tl.load(X_STATS + row * N_STATS + AT_LOG_SUM)
            y_top, y_log = tl.load(Y_STATS + row * N_STATS + AT_TOP), tl.load(Y_STATS + row * N_STATS + AT_LOG_SUM)
            gaps = tl.zeros((COLS,), tl.float32)
            signs = gaps
            for tail in tl.static_range(PARTS):
                for start in tl.range(tail * FULL, FULL + tail * TAIL, COLS, num_stages=STAGES):
                    log_p = _log_probs(X + row * x_stride, start, x_top, x_log, TAIL if tail else COLS, COLS)
                    log_q = _log_probs(Y + row * y_stride, start, y_top, y_log, TAIL if tail else COLS, COLS)
                    p = quick_exp(log_p)
                    gaps += tl.abs(p - quick_exp(log_q))
                    signs += p * _sign(log_p, log_q)
            tl.store(DISTANCES + row, 0.5 * tl.sum(gaps, 0))
            tl.store(MEAN_SIGNS + row, tl.sum(signs, 0))


@jit
def ce_tvd_backward_kernel(
    X,
    Y,
    LABELS,
    X_STATS,
    Y_STATS,
    MEAN_SIGNS,
    LABEL_SLOPES,
    CE_GRAD,
    TVD_GRAD,
    OUT,
    n_rows,
    x_stride,
    y_stride,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """LABEL_SLOPES is p - 1 at each label, which the difference itself would round away for a likely one."""
    TAIL: tl.constexpr = WIDTH % COLS
    FULL: tl.constexpr = WIDTH - TAIL
    PARTS: tl.constexpr = 2 if TAIL > 0 else 1
    for index in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        label, out = tl.load(LABELS + row), OUT + row * WIDTH
        if label >= 0:
            x_top, x_log = tl.load(X_STATS + row * N_STATS + AT_TOP), tl.load(X_STATS + row * N_STATS + AT_LOG_SUM)
            y_top, y_log = tl.load(Y_STATS + row * N_STATS + AT_TOP), tl.load(Y_STATS + row * N_STATS + AT_LOG_SUM)
            mean_sign, at_label = tl.load(MEAN_SIGNS + row), tl.load(LABEL_SLOPES + row)
            by_ce, by_tvd = tl.load(CE_GRAD + row), 0.5 * tl.load(TVD_GRAD + row)
            for tail in tl.static_range(PARTS):
                for start in tl.range(tail * FULL, FULL + tail * TAIL, COLS, num_stages=STAGES):
                    log_p = _log_probs(X + row * x_stride, start, x_top, x_log, TAIL if tail else COLS, COLS)
                    log_q = _log_probs(Y + row * y_stride, start, y_top, y_log, TAIL if tail else COLS, COLS)
                    p = quick_exp(log_p)
                    of_ce = tl.where(tl.arange(0, COLS) == label - start, at_label, p)
                    grad = by_ce * of_ce + by_tvd * p * (_sign(log_p, log_q) - mean_sign)
                    store_span(out, start, grad, TAIL if tail else COLS, COLS)
        else:
            for tail in tl.static_range(PARTS):
                for start in range(tail * FULL, FULL + tail * TAIL, COLS):
                    store_span(out, start, tl.zeros((COLS,), tl.float32), TAIL if tail else COLS, COLS)
