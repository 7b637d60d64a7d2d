"""Checks of arguments. Each error names the argument, which is why they are passed by keyword."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

import torch

from .layout import Layout, TensorLike

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def not_a_tensor(name: str, value: object) -> TypeError:
    if isinstance(value, torch.fx.Proxy):
        return TypeError(f"{name} is a Proxy of torch.fx.symbolic_trace, and has no shape to check: use make_fx")
    return TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def is_integer(value: object) -> TypeGuard[int]:
    """NumPy's count too, and a size as a tracer gives it."""
    return isinstance(value, (int, torch.SymInt, Integral)) or (
        isinstance(value, torch.Tensor) and torch.jit.is_tracing()
    )


def require(**tensors: object) -> None:
    """For those arguments that `check_floats` would let be None."""
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{name} must be a tensor, not None")


def check_floats(**tensors: object) -> None:
    """The first is a floating-point tensor with at least one axis; so are the others, on its device, or None."""
    first, device = next(iter(tensors)), None
    for name, tensor in tensors.items():
        if tensor is None and name != first:
            continue
        if not isinstance(tensor, (torch.Tensor, Layout)):
            raise not_a_tensor(name, tensor)
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
        if isinstance(tensor, torch.Tensor) and tensor.is_nested and tensor.layout == torch.strided:
            raise TypeError(f"{name} is a nested tensor without a shape: give it layout=torch.jagged")
        if len(tensor.shape) == 0:
            raise ValueError(f"{name} must have at least one axis")
        if name == first:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {device}")


def check_shape(shape: Sequence[int], **tensors: TensorLike | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_choice(choices: Collection[object], **options: object) -> None:
    for name, value in options.items():
        if value not in choices:
            listed = "one of " * (len(choices) > 1) + ", ".join(map(repr, choices))
            raise ValueError(f"{name} must be {listed}, not {value!r}")


def check_count(name: str, value: object, *, least: int = 1) -> int:
    if not is_integer(value) or not least <= value < 2**31:
        raise ValueError(f"{name} must be an int of at least {least}, not {value!r}")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, closed: bool = True) -> None:
    """A tensor will not do: a number is fixed in a cached plan, where it gets neither updates nor a gradient."""
    is_number = isinstance(value, (int, float, Real))
    if not is_number:
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (low <= value <= high and -math.inf < value < math.inf) or (value == low and not closed):
        opening, closing = "[" if closed and low > -math.inf else "(", "]" if high < math.inf else ")"
        raise ValueError(f"{name} must be finite and in {opening}{low}, {high}{closing}, not {value}")
