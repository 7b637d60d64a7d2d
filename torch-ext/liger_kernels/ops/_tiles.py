"""What the kernels share: addressing a tile, and the activations."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from .._runtime import Spec, jit, row_stride, tl

Maybe = torch.Tensor | None
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: F.relu(x).square(),
}


def as_matrices(*tensors: Spec | None) -> tuple[list[int], list[int]]:
    """Each tensor's row stride, and the positions of those that have it only after a copy."""
    strides = [0 if tensor is None else row_stride(tensor) for tensor in tensors]
    copy = [i for i, stride in enumerate(strides) if stride is None]
    return [
        t.shape[-1] if t and stride is None else stride or 0 for t, stride in zip(tensors, strides, strict=True)
    ], copy


def empty_like(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous tensor of x's shape. Each keyword costs the host time, so the common case passes none."""
    if (dtype is None or dtype == x.dtype) and x.is_contiguous():
        return torch.empty_like(x)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def laid_out_like(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """y with its axes in x's order in memory, as torch's own ops give it. A caller's next `view` may rely on that."""
    if x.is_contiguous():
        return y
    like = torch.empty_like(x, dtype=y.dtype)
    return y if like.stride() == y.stride() else like.copy_(y)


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
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@jit
def store(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@jit
def rounded(values, LIKE):
    """fp32 values after a round trip through the dtype that LIKE points to."""
    return values.to(LIKE.dtype.element_ty).to(tl.float32)


@jit
def activate(x, KIND: tl.constexpr):
    """An activation and its derivative. The compiler drops the one that is not used."""
    if KIND == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        y, slope = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "relu2":
        kept = tl.where(x < 0.0, 0.0, x)  # unlike a maximum, this passes NaN on
        y, slope = kept * kept, 2.0 * kept
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
        slope = y * (1.0 - y)
    else:  # x * sigmoid(u). Triton has no tanh on every backend, and 1 + tanh(v) = 2 * sigmoid(2 * v).
        if KIND == "gelu_tanh":
            u = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            du = 1.5957691216057308 + 0.21406444881780073 * x * x
        elif KIND == "quick_gelu":
            u, du = 1.702 * x, 1.702
        else:
            u, du = x, 1.0
        s = tl.sigmoid(u)
        y = x * s
        slope = s + y * (1.0 - s) * du
    return y, slope
