"""The kernels between a token's projection and its coefficients. They never touch the streams.

A token has M logits, in groups of N, N and N x N. POST and RES may be None, and their gradients with them. A tile has
ROWS tokens, and pads N to SLOTS. DIVISORS is (2 x ITERATIONS - 1, tokens, N): what each of Sinkhorn's normalisations
has divided by, with which the backward undoes them one by one.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store, store_if_given, tile_rows


@jit
def _sum_of_spans(PARTS, offsets, mask, span_stride, SPANS: tl.constexpr):
    total = load(PARTS + offsets, mask)
    for span in tl.static_range(1, SPANS):
        total += load(PARTS + span * span_stride + offsets, mask)
    return total


@jit
def _logits(projected, BIAS, SCALE, group, places, exists):
    return projected * tl.load(SCALE + group).to(tl.float32) + load(BIAS + places, exists)


@jit
def _square(N: tl.constexpr, SLOTS: tl.constexpr):
    """For a tile of matrices: each element's place in its matrix, and whether it exists."""
    i, j = tl.arange(0, SLOTS)[None, :, None], tl.arange(0, SLOTS)[None, None, :]
    return i * N + j, (i < N) & (j < N)


@jit
def _without_padding(values, AXIS: tl.constexpr, padding, N: tl.constexpr, SLOTS: tl.constexpr):
    """`values` with `padding` beyond N, along one axis of a tile of matrices."""
    if N < SLOTS:
        index = tl.arange(0, SLOTS).to(tl.float32)
        values = tl.where((index[None, :, None] if AXIS == 1 else index[None, None, :]) < N, values, padding)
    return values


@jit
def _softmax(logits, N: tl.constexpr, SLOTS: tl.constexpr):
    logits = _without_padding(logits, 2, float("-inf"), N, SLOTS)
    exps = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return exps / tl.sum(exps, 2, keep_dims=True)


@jit
def _normalize(matrix, AXIS: tl.constexpr, eps, DIVISORS, offsets, mask, N: tl.constexpr, SLOTS: tl.constexpr):
    divisors = tl.sum(matrix, AXIS) + eps
    store_if_given(DIVISORS, offsets, divisors, mask)
    return matrix / _without_padding(tl.expand_dims(divisors, AXIS), 3 - AXIS, 1.0, N, SLOTS)


@jit
def _undo_normalize(matrix, grad, AXIS: tl.constexpr, DIVISORS, offsets, mask):
    """From a normalisation's result and its gradient, to its input and its gradient."""
    divisors = tl.expand_dims(tl.load(DIVISORS + offsets, mask=mask, other=1.0), AXIS)
    return matrix * divisors, (grad - tl.sum(grad * matrix, AXIS, keep_dims=True)) / divisors


@jit
def mhc_coefficients_kernel(
    PRODUCTS,
    SQUARES,
    BIAS,
    SCALE,
    PRE,
    POST,
    RES,
    PROJECTED,
    RSTD,
    DIVISORS,
    n_tokens,
    rms_eps,
    pre_eps,
    post_eps,
    sinkhorn_eps,
    post_mult,
    N: tl.constexpr,
    M: tl.constexpr,
    FEATURES: tl.constexpr,
    SPANS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """PRODUCTS and SQUARES have a part for each span of the features. The last three tensors are for the backward."""
    streams, all_tokens = tl.arange(0, SLOTS)[None, :], n_tokens.to(tl.int64)
    for tile in range(tl.program_id(0), tl.cdiv(n_tokens, ROWS), tl.num_programs(0)):
        tokens, live = tile_rows(tile, n_tokens, ROWS)
        by_stream, mask = tokens * N + streams, live & (streams < N)
        rstd = 1.0 / tl.sqrt(_sum_of_spans(SQUARES, tokens, live, all_tokens, SPANS) / FEATURES + rms_eps)
        store_if_given(RSTD, tokens, rstd, live)

        for group in tl.static_range(1 if POST is None else 2):
            places = group * N + streams
            projected = _sum_of_spans(PRODUCTS, tokens * M + places, mask, all_tokens * M, SPANS) * rstd
            store_if_given(PROJECTED, tokens * M + places, projected, mask)
            gate = tl.sigmoid(_logits(projected, BIAS, SCALE, group, places, streams < N))
            if group == 0:
                store(PRE + by_stream, gate + pre_eps, mask)
            else:
                store(POST + by_stream, gate * post_mult + post_eps, mask)

        if RES is not None:
            cells, exists = _square(N, SLOTS)
            at, in_square = tokens[:, :, None] * M + 2 * N + cells, live[:, :, None] & exists
            square = _sum_of_spans(PRODUCTS, at, in_square, all_tokens * M, SPANS) * rstd[:, :, None]
            store_if_given(PROJECTED, at, square, in_square)
            matrix = _softmax(_logits(square, BIAS, SCALE, 2, 2 * N + cells, exists), N, SLOTS) + sinkhorn_eps
            matrix = _without_padding(_without_padding(matrix, 1, 0.0, N, SLOTS), 2, 0.0, N, SLOTS)
            step = all_tokens * N
            matrix = _normalize(matrix, 1, sinkhorn_eps, DIVISORS, by_stream, mask, N, SLOTS)
            for iteration in range(1, ITERATIONS):
                for_columns = 2 * iteration * step + by_stream
                for_rows = (2 * iteration - 1) * step + by_stream
                matrix = _normalize(matrix, 2, sinkhorn_eps, DIVISORS, for_rows, mask, N, SLOTS)
                matrix = _normalize(matrix, 1, sinkhorn_eps, DIVISORS, for_columns, mask, N, SLOTS)
            store(RES + tokens[:, :, None] * (N * N) + cells, matrix, in_square)


@jit
def mhc_coefficients_backward_kernel(
    DPRE,
    DPOST,
    DRES,
    RES,
    BIAS,
    SCALE,
    PROJECTED,
    RSTD,
    DIVISORS,
    DPRODUCTS,
    DECAY,
    DBIAS,
    DSCALE,
    n_tokens,
    post_mult,
    N: tl.constexpr,
    M: tl.constexpr,
    GROUPS: tl.constexpr,
    FEATURES: tl.constexpr,
    ITERATIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Through the norm, a token's streams get DECAY times themselves. DBIAS and DSCALE have a part for each tile."""
    streams = tl.arange(0, SLOTS)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(n_tokens, ROWS), tl.num_programs(0)):
        tokens, live = tile_rows(tile, n_tokens, ROWS)
        by_stream, mask = tokens * N + streams, live & (streams < N)
        rstd = load(RSTD + tokens, live)
        along_projected = tl.zeros((ROWS, 1), tl.float32)

        for group in tl.static_range(1 if DPOST is None else 2):
            places = group * N + streams
            projected = load(PROJECTED + tokens * M + places, mask)
            logits = _logits(projected, BIAS, SCALE, group, places, streams < N)
            if group == 0:
                dgate = load(DPRE + by_stream, mask)
            else:
                dgate = load(DPOST + by_stream, mask) * post_mult
            dlogits = dgate * tl.sigmoid(logits) * tl.sigmoid(-logits)
            scale, dscale = tl.load(SCALE + group).to(tl.float32), tl.sum(dlogits * projected, 1, keep_dims=True)
            along_projected += scale * dscale
            store(DPRODUCTS + tokens * M + places, dlogits * (scale * rstd), mask)
            store_if_given(DBIAS, tile * M + places, tl.sum(dlogits, 0, keep_dims=True), streams < N)
            store_if_given(DSCALE, tile * GROUPS + group, tl.sum(dscale), None)

        if DRES is not None:
            cells, exists = _square(N, SLOTS)
            at, in_square = tokens[:, :, None] * M + 2 * N + cells, live[:, :, None] & exists
            matrix = load(RES + tokens[:, :, None] * (N * N) + cells, in_square)
            grad = load(DRES + tokens[:, :, None] * (N * N) + cells, in_square)
            step = n_tokens.to(tl.int64) * N
            for undone in range(1, ITERATIONS):
                for_columns = 2 * (ITERATIONS - undone) * step + by_stream
                for_rows = (2 * (ITERATIONS - undone) - 1) * step + by_stream
                matrix, grad = _undo_normalize(matrix, grad, 1, DIVISORS, for_columns, mask)
                matrix, grad = _undo_normalize(matrix, grad, 2, DIVISORS, for_rows, mask)
            matrix, grad = _undo_normalize(matrix, grad, 1, DIVISORS, by_stream, mask)
            square = load(PROJECTED + at, in_square)
            softmax = _softmax(_logits(square, BIAS, SCALE, 2, 2 * N + cells, exists), N, SLOTS)
            dsquare = softmax * (grad - tl.sum(grad * softmax, 2, keep_dims=True))
            scale, dscale = tl.load(SCALE + 2).to(tl.float32), tl.sum(tl.sum(dsquare * square, 2), 1, keep_dims=True)
            along_projected += scale * dscale
            store(DPRODUCTS + at, dsquare * (scale * rstd)[:, :, None], in_square)
            store_if_given(DBIAS, tile * M + 2 * N + cells, tl.sum(dsquare, 0, keep_dims=True), exists)
            store_if_given(DSCALE, tile * GROUPS + 2, tl.sum(dscale), None)

        store(DECAY + tokens, along_projected * rstd * rstd * (-1.0 / FEATURES), live)
