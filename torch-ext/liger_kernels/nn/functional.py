"""Liger-Kernel's functions, with its argument names. Each result has its input's dtype.

`in_place` permits overwriting the incoming gradient, which is never needed.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._runtime import check_choice, require
from ..ops.glu.op import geglu, swiglu
from ..ops.norm.op import add_rms_norm, layer_norm, rms_norm
from ..ops.norm.reference import Rounding

__all__ = ["liger_fused_add_rms_norm", "liger_geglu", "liger_layer_norm", "liger_rms_norm", "liger_swiglu"]

#: Liger's casting modes, by name and by number. Its "none" sums the squares in 16 bits; here that sum is always fp32.
ROUNDING: dict[str | int, Rounding] = {
    "llama": "llama",
    "gemma": "gemma",
    "none": "llama",
    0: "llama",
    1: "gemma",
    -1: "llama",
}


def rounding_of(casting_mode: str | int) -> Rounding:
    if casting_mode not in ROUNDING:
        check_choice(("llama", "gemma", "none"), casting_mode=casting_mode)
    return ROUNDING[casting_mode]


def refuse_backends(**choices: object) -> None:
    for name, choice in choices.items():
        if choice is not None:
            raise ValueError(f"{name} must be None, not {choice!r}: there is one implementation for every device")


def also_named(function: Callable[..., Tensor], *, first: str) -> Callable[..., Tensor]:
    """For a Function of Liger's whose `first` argument has another name than in its function. Either name will do."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Tensor:
        if first in named and not arguments:
            arguments = (named.pop(first),)
        return function(*arguments, **named)

    return call


def liger_rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> Tensor:
    """`rms_norm`. Without a weight there is nothing to offset. A DTensor with a plain weight is gathered first."""
    if type(X) is not Tensor and hasattr(X, "full_tensor") and W is not None and not hasattr(W, "full_tensor"):
        X = X.full_tensor()
    return rms_norm(X, W, eps, offset=0.0 if W is None else offset, rounding=rounding_of(casting_mode))


def liger_fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> tuple[Tensor, Tensor]:
    """The norm of `X + R`, and that sum."""
    y, total = add_rms_norm(X, R, W, eps, offset=offset, rounding=rounding_of(casting_mode))
    return (y, total) if total.dtype == X.dtype else (y.to(X.dtype), total.to(X.dtype))


def liger_layer_norm(X: Tensor, W: Tensor | None, B: Tensor | None, eps: float) -> Tensor:
    """`layer_norm`."""
    return layer_norm(X, W, B, eps)


def _gated(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    require(b=b)  # or the op would take `a` for both halves
    y = function(a, b)
    return y if y.dtype == a.dtype else y.to(a.dtype)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    """`silu(a) * b`."""
    return _gated(swiglu, a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    """`gelu(a, approximate="tanh") * b`."""
    return _gated(geglu, a, b)
