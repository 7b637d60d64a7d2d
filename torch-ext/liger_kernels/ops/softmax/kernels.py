"""A row that fits a tile is read once, and a wider one again for each statistic."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store, tile_rows


@jit
def _place(tile, n_rows, width, above, CAUSAL: tl.constexpr, ROWS: tl.constexpr):
    """A tile's rows in x and in y, which of them exist, where their columns end, and the last that each one sees."""
    if CAUSAL:
        matrix, block = (tile // tl.cdiv(width, ROWS)).to(tl.int64), tile % tl.cdiv(width, ROWS)
        rows, live = tile_rows(block, width, ROWS)
        x_rows, y_rows = matrix * width + rows, matrix * (width + above) + above + rows
        end = tl.minimum(tl.cdiv(block * ROWS + ROWS, 16) * 16, width)  # a multiple of 16 keeps the loads wide
        last = (block * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.float32)
    else:
        x_rows, live = tile_rows(tile, n_rows, ROWS)
        y_rows, end, last = x_rows, width, 0.0
    return x_rows, y_rows, live, end, last


@jit
def _scores(X, cols, live, end, last, CAUSAL: tl.constexpr):
    x = tl.load(X + cols, mask=live & (cols < end), other=float("-inf")).to(tl.float32)
    return tl.where(cols.to(tl.float32) > last, float("-inf"), x) if CAUSAL else x


@jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True)


@jit
def _support(z, count, level):
    """The number and the sum of the values above level / count. With no division, a tie is seen as one."""
    return _total(tl.where(z * count > level, 1.0, 0.0)), _total(tl.where(z * count <= level, 0.0, z))


@jit
def softmax_forward_kernel(
    X,
    Y,
    n_tiles,
    n_rows,
    width,
    above,
    stride,
    SPARSE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    span = tl.arange(0, COLS)[None, :]
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        x_rows, y_rows, live, end, last = _place(tile, n_rows, width, above, CAUSAL, ROWS)
        source = X + x_rows * stride
        x = _scores(source, span, live, end, last, CAUSAL)
        top = tl.maximum(tl.max(x, 1, keep_dims=True), -3.4028234663852886e38)  # finite, so -inf - top is no NaN
        count = _total(tl.exp(x - top))
        if not WHOLE:
            for start in range(COLS, end, COLS):
                part = _scores(source, start + span, live, end, last, CAUSAL)
                raised = tl.maximum(top, tl.max(part, 1, keep_dims=True))
                top, count = raised, count * tl.exp(top - raised) + _total(tl.exp(part - raised))
        seen = count  # 0 only for a row of -inf
        if SPARSE:  # Michelot's iteration: the threshold, level / count, rises from -1 until the support stays
            count, level = tl.full((ROWS, 1), 2.0**32, tl.float32), tl.full((ROWS, 1), -(2.0**32), tl.float32)
            dropped = tl.full((), 1.0, tl.float32)
            for _ in range(40):  # each step quarters count * (sum of y - 1). Ascend's compiler takes no `while`.
                if dropped > 0.0:
                    kept, total = _support(x - top, count, level)
                    if not WHOLE:
                        for start in range(COLS, end, COLS):
                            a, b = _support(_scores(source, start + span, live, end, last, CAUSAL) - top, count, level)
                            kept, total = kept + a, total + b
                    dropped = tl.max(count - kept)
                    level, count = tl.where(kept < count, total - 1.0, level), tl.minimum(kept, count)
        for start in range(0, COLS if WHOLE else width, COLS):
            z = (x if WHOLE else _scores(source, start + span, live, end, last, CAUSAL)) - top
            y = tl.where(z * count <= level, 0.0, z * count - level) if SPARSE else tl.exp(z)
            y *= 1.0 / count
            store(
                Y + y_rows * width + start + span,
                tl.where(seen == 0.0, 0.0, y) if CAUSAL else y,
                live & (start + span < width),
            )


@jit
def _sums(y, dy, SPARSE: tl.constexpr):
    """The weights' sum and dy's under them. Softmax sets dy apart where y is near 1, for there dy - sum cancels."""
    w = tl.where(y > 0.0, 1.0, y) if SPARSE else tl.where(y > 0.75, 0.0, y)
    return _total(w), _total(w * dy), _total(tl.where(y > 0.75, dy, 0.0))


@jit
def softmax_backward_kernel(
    DY,
    Y,
    DX,
    n_tiles,
    n_rows,
    width,
    above,
    stride,
    SPARSE: tl.constexpr,
    CAUSAL: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    span = tl.arange(0, COLS)[None, :]
    for tile in range(tl.program_id(0), n_tiles, tl.num_programs(0)):
        x_rows, y_rows, live, end, _ = _place(tile, n_rows, width, above, CAUSAL, ROWS)
        ys, dys = Y + y_rows * width + span, DY + y_rows * stride + span
        first_y, first_dy = load(ys, live & (span < end)), load(dys, live & (span < end))
        mass, along, pivot = _sums(first_y, first_dy, SPARSE)
        if not WHOLE:
            for start in range(COLS, end, COLS):
                seen = live & (start + span < end)
                a, b, c = _sums(load(ys + start, seen), load(dys + start, seen), SPARSE)
                mass, along, pivot = mass + a, along + b, pivot + c
        for start in range(0, COLS if WHOLE else width, COLS):
            y = first_y if WHOLE else load(ys + start, live & (start + span < end))
            dy = first_dy if WHOLE else load(dys + start, live & (start + span < end))
            dx = tl.where(y > 0.0, dy - along / mass, y) if SPARSE else y * (dy - pivot - (along - pivot * mass))
            store(DX + x_rows * width + start + span, dx, live & (start + span < width))
