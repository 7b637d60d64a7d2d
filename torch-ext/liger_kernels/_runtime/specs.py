"""A tensor without its data, and the checks on it.

Checks and plans are functions of specs, so they run once for a layout and cost a dictionary lookup afterwards.
"""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Spec(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def spec(tensor: torch.Tensor | None) -> Any:
    """A `Spec`'s fields as a plain tuple, which is several times quicker to make; None for None."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def row_stride(tensor: Spec) -> int | None:
    """The distance between rows with all leading axes seen as one. None if the tensor must be copied for that."""
    shape, strides = tensor.shape, tensor.strides
    if shape[-1] > 1 and strides[-1] != 1:
        return None
    axes = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    return axes[-1][1] if axes else shape[-1]


def require(**tensors: Any) -> None:
    """For those arguments that `check_floats` would let be None."""
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{name} must be a tensor, not None")


def check_floats(**tensors: Any) -> None:
    """The first is a floating-point tensor with at least one axis; so are the others, on its device, or None."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if tensor is None and name != first:
            continue
        if not isinstance(tensor, (torch.Tensor, Spec)):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
        if len(tensor.shape) == 0:
            raise ValueError(f"{name} must have at least one axis")
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {tensors[first].device}")


def check_shape(shape: Sequence[int], **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_choice(choices: Collection[Any], **options: Any) -> None:
    for name, value in options.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int) or not least <= value < 2**31:
        raise ValueError(f"{name} must be an int of at least {least}, not {value!r}")
    return value


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, closed: bool = True) -> None:
    """A tensor will not do: a number is fixed in a cached plan, where it gets neither updates nor a gradient."""
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (low <= value <= high and -math.inf < value < math.inf) or (value == low and not closed):
        raise ValueError(f"{name} must be finite and in {'[' if closed else '('}{low}, {high}], not {value}")
