"""A tensor without its data. Checks and plans are functions of layouts, so a call costs them a dictionary lookup."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, get_args, overload

import torch
from torch import Tensor

Parameters = ParamSpec("Parameters")
Plan = TypeVar("Plan")
_clear_caches: list[Callable[[], None]] = []


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @property
    def n_rows(self) -> int:
        """With all axes but the last seen as one."""
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_contiguous(self) -> bool:
        return _even_stride(self) == self.width


TensorLike = Tensor | Layout


@overload
def layout(tensor: Tensor) -> Layout: ...
@overload
def layout(tensor: None) -> None: ...
def layout(tensor: Tensor | None) -> object:
    """An argument for a `planned` function. It is a plain tuple on the way there, which is far quicker to make.

    A contiguous tensor's strides follow from its shape, and cost more to read and to compare than all the rest.
    """
    if tensor is None:
        return None
    return tensor.shape, None if tensor.is_contiguous() else tensor.stride(), tensor.dtype, tensor.device


def _as_record(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device) -> Layout:
    if strides is None:
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return Layout(shape, strides, dtype, device)


def _without_numpy(value: Any) -> Any:
    """An option or a record of them, with Python's numbers for NumPy's, which Triton does not take."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        record: Any = type(value)
        return record(*map(_without_numpy, value))
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def planned(function: Callable[Parameters, Plan]) -> Callable[Parameters, Plan]:
    """Caches a function of layouts, options and the chip, until `forget_plans`. Layouts are passed by position."""
    hints = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    takes_layout = [Layout in (hint, *get_args(hint)) for hint in hints]

    @functools.lru_cache(maxsize=4096)
    def cached(*arguments: Any, **named: Any) -> Plan:
        pairs = zip(map(_without_numpy, arguments), takes_layout, strict=False)
        values: Any = [_as_record(*value) if is_layout and value else value for value, is_layout in pairs]
        return function(*values, **{name: _without_numpy(value) for name, value in named.items()})

    _clear_caches.append(cached.cache_clear)
    return cast(Callable[Parameters, Plan], cached)


def forget_plans() -> None:
    for clear in _clear_caches:
        clear()


def _even_stride(tensor: Layout) -> int | None:
    """The distance between rows, or None if they are not evenly spaced or not contiguous."""
    shape, strides = tensor.shape, tensor.strides
    if shape[-1] > 1 and strides[-1] != 1:
        return None
    axes = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    return next((stride for _, stride in reversed(axes)), tensor.width)


def uneven_rows(*tensors: Layout | None) -> list[int]:
    """For a `Launch`'s `copy`: the positions of the tensors that a kernel cannot read as a matrix."""
    return [i for i, tensor in enumerate(tensors) if tensor is not None and _even_stride(tensor) is None]


def row_stride(tensor: Layout | None) -> int:
    """The distance between rows as a kernel sees them, which is after the copy of `uneven_rows`. 0 for None."""
    if tensor is None:
        return 0
    stride = _even_stride(tensor)
    return tensor.width if stride is None else stride


def widest_itemsize(*tensors: Layout | None) -> int:
    return max(tensor.dtype.itemsize for tensor in tensors if tensor is not None)
