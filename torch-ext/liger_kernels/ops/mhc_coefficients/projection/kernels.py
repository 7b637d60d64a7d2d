"""The projection's kernels. X is (tokens, FEATURES), W makes M logits of these, and all tensors are contiguous."""

from ...._runtime import jit, tl
from ..._shared.tile_access import load, store, tile_rows


@jit
def _weight_offsets(features, logits, FEATURES: tl.constexpr, M: tl.constexpr, FEATURES_FIRST: tl.constexpr):
    return features * M + logits if FEATURES_FIRST else logits * FEATURES + features


@jit
def mhc_project_kernel(
    X,
    W,
    PRODUCTS,
    SQUARES,
    n_tokens,
    FEATURES: tl.constexpr,
    M: tl.constexpr,
    FEATURES_FIRST: tl.constexpr,
    SPAN: tl.constexpr,
    LOGITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """For each span of a token's features: the sum of their squares, and if W is given their products with it."""
    SPANS: tl.constexpr = (FEATURES + SPAN - 1) // SPAN
    logits = tl.arange(0, LOGITS)[None, :]
    for item in range(tl.program_id(0), tl.cdiv(n_tokens, ROWS) * SPANS, tl.num_programs(0)):
        tokens, live = tile_rows(item // SPANS, n_tokens, ROWS)
        span = item % SPANS
        squares, products = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, LOGITS), tl.float32)
        for start in tl.range(0, SPAN, COLS, num_stages=STAGES):
            features = span * SPAN + start + tl.arange(0, COLS)
            x = tl.load(
                X + tokens * FEATURES + features[None, :], mask=live & (features[None, :] < FEATURES), other=0.0
            )
            squares += x.to(tl.float32) * x.to(tl.float32)
            if W is not None:
                offsets = _weight_offsets(features[:, None], logits, FEATURES, M, FEATURES_FIRST)
                weight = tl.load(W + offsets, mask=(features[:, None] < FEATURES) & (logits < M), other=0.0)
                if W.dtype.element_ty == X.dtype.element_ty:
                    products = tl.dot(x, weight, products)
                else:  # as the sum of two 16-bit numbers
                    high = weight.to(tl.float32).to(x.dtype)
                    low = (weight.to(tl.float32) - high.to(tl.float32)).to(x.dtype)
                    products = tl.dot(x, low, tl.dot(x, high, products))
        parts = span * n_tokens.to(tl.int64) + tokens
        store(SQUARES + parts, tl.sum(squares, 1, keep_dims=True), live)
        if W is not None:
            store(PRODUCTS + parts * M + logits, products, live & (logits < M))


@jit
def mhc_project_backward_kernel(
    X,
    W,
    DPRODUCTS,
    DECAY,
    PRE,
    DINPUT,
    DRESIDUAL,
    DX,
    DW,
    n_tokens,
    n_shares,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    M: tl.constexpr,
    FEATURES_FIRST: tl.constexpr,
    LOGITS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The streams' whole gradient: through the norm, and through each of these that is not None.

    - W and DPRODUCTS, the projection. DW gets the weight's gradient from each share of the tokens.
    - PRE and DINPUT, the layer's input.
    - DRESIDUAL, the streams' mixing. It may be DX.
    """
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    FEATURES: tl.constexpr = N * WIDTH
    logits, streams = tl.arange(0, LOGITS), tl.arange(0, SLOTS)[None, :]
    for item in range(tl.program_id(0), N * ACROSS * n_shares, tl.num_programs(0)):
        stream, share = item % N, item // (N * ACROSS)
        span = item // N % ACROSS * COLS + tl.arange(0, COLS)
        cols, features = span[None, :], stream * WIDTH + span
        if W is not None:
            offsets = _weight_offsets(features[None, :], logits[:, None], FEATURES, M, FEATURES_FIRST)
            weight = load(W + offsets, (logits[:, None] < M) & (cols < WIDTH)).to(X.dtype.element_ty)
            dweight = tl.zeros((COLS, LOGITS), tl.float32)
        for tile in tl.range(share, tl.cdiv(n_tokens, ROWS), n_shares, num_stages=STAGES):
            tokens, live = tile_rows(tile, n_tokens, ROWS)
            at, mask = tokens * FEATURES + features[None, :], live & (cols < WIDTH)
            x = tl.load(X + at, mask=mask, other=0.0)
            dx = load(DECAY + tokens, live) * x.to(tl.float32)
            if DRESIDUAL is not None:
                dx += load(DRESIDUAL + at, mask)
            if DINPUT is not None:
                pre = load(PRE + tokens * N + streams, live & (streams < N))
                pre = tl.sum(tl.where(streams == stream, pre, 0.0), 1, keep_dims=True)
                dx += pre * load(DINPUT + tokens * WIDTH + cols, mask)
            if W is not None:
                in_row = live & (logits[None, :] < M)
                dproducts = tl.load(DPRODUCTS + tokens * M + logits[None, :], mask=in_row, other=0.0)
                dx += tl.dot(dproducts, weight)
                if DW is not None:
                    dweight = tl.dot(tl.trans(x), dproducts, dweight)
            store(DX + at, dx, mask)
        if DW is not None:
            places = _weight_offsets(features[:, None], logits[None, :], FEATURES, M, FEATURES_FIRST)
            part = tl.cast(share, tl.int64) * (M * FEATURES)
            store(DW + part + places, dweight, (span[:, None] < WIDTH) & (logits[None, :] < M))
