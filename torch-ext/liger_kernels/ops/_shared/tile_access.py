"""Addressing, loading and storing a tile, inside a kernel."""

from ..._runtime import jit, tl


@jit
def tile_rows(tile, n_rows, ROWS: tl.constexpr):
    """A tile's row numbers, in 64 bits, and which of them exist, both as columns."""
    first = tl.cast(tile, tl.int64) * ROWS
    index = tl.arange(0, ROWS)[:, None]
    if ROWS == 1:
        live = index < 1
    else:
        live = index < tl.minimum(n_rows - first, ROWS).to(tl.int32)
    return first + index, live


@jit
def load(pointers, mask):
    """In fp32, with 0 outside the mask."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@jit
def store(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@jit
def rounded(values, LIKE):
    """fp32 values after a round trip through the dtype that LIKE points to."""
    return values.to(LIKE.dtype.element_ty).to(tl.float32)


@jit
def load_weight(W, offsets, mask, offset):
    """The weight plus `offset`, or 1 where there is no weight."""
    return 1.0 if W is None else load(W + offsets, mask) + offset


@jit
def store_if_given(POINTER, offsets, values, mask):
    if POINTER is not None:
        store(POINTER + offsets, values, mask)


@jit
def load_span(POINTER, start, VALID: tl.constexpr, COLS: tl.constexpr):
    """VALID of COLS elements of one row. A full tile carries no mask, so that an odd width still gets wide loads."""
    span = tl.arange(0, COLS)
    if VALID == COLS:
        values = tl.load(POINTER + start + span)
    else:
        values = tl.load(POINTER + start + span, mask=span < VALID, other=0.0)
    return values.to(tl.float32)


@jit
def store_span(POINTER, start, values, VALID: tl.constexpr, COLS: tl.constexpr):
    span = tl.arange(0, COLS)
    if VALID == COLS:
        tl.store(POINTER + start + span, values.to(POINTER.dtype.element_ty))
    else:
        tl.store(POINTER + start + span, values.to(POINTER.dtype.element_ty), mask=span < VALID)


@jit
def quick_exp(x):
    return tl.exp2(x * 1.4426950408889634)  # tl.exp spends three more instructions on denormal results
