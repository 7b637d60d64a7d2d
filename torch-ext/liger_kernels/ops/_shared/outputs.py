"""Allocating and shaping the tensors around a kernel."""

import torch
from torch import Tensor


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of x's shape. Each keyword costs the host time, so the common case passes none."""
    if (dtype is None or dtype == x.dtype) and x.is_contiguous():
        return torch.empty_like(x)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def empty_grad(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    return empty_like(tensor) if wanted and tensor is not None else None


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """y with its axes in x's order in memory, as torch's own ops give it. A caller's next `view` may rely on that."""
    if x.is_contiguous():
        return y
    like = torch.empty_like(x, dtype=y.dtype)
    return y if like.stride() == y.stride() else like.copy_(y)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a reference computes in."""
    return torch.promote_types(dtype, torch.float32)


def as_one_element(tensor: Tensor) -> Tensor:
    """A parameter of one element with shape (1,). Anything else is left for the check of the arguments to name."""
    return tensor.reshape(1) if isinstance(tensor, Tensor) and tensor.dim() != 1 and tensor.numel() == 1 else tensor
