"""Whether a tensor is plain memory, which is all that a kernel can read, and what becomes of one that is not.

| Not plain                                    | As an input            | As a saved tensor or a gradient |
|----------------------------------------------|------------------------|---------------------------------|
| the result of a collective that is under way | waited for             | waited for                      |
| another subclass, or a lazily negated tensor | goes to the reference  | copied                          |
| nested                                       | goes to the reference  |                                 |
| sparse, or zeros that take no memory         |                        | made dense                      |
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .private import async_tensor_type, has_memory, is_batched

Values = TypeVar("Values")
PLAIN_TENSORS = (Tensor, Parameter)


def is_pending(tensor: object) -> bool:
    """Whether it is an `AsyncCollectiveTensor`, as tensor and expert parallelism give them."""
    return type(tensor) is async_tensor_type()


def any_pending(values: Iterable[object]) -> bool:
    kinds: Iterable[object] = map(type, values)
    return async_tensor_type() in kinds


def is_readable(value: object) -> bool:
    """Whether a value of this type is plain memory, at the latest when it has been `waited` for."""
    return type(value) in PLAIN_TENSORS or is_pending(value)


def has_shape(value: object) -> bool:
    """Not a nested tensor or a tracer's proxy, which a module's own code may take all the same."""
    return isinstance(value, Tensor) and not value.is_nested


def why_unreadable(tensor: Tensor) -> str | None:
    """What keeps an input from the kernels. `route` asks the same in line."""
    if not is_readable(tensor):
        return f"a {type(tensor).__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    return "a lazily negated tensor" if not is_dynamo_compiling() and tensor.is_neg() else None


class _Waited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, pending: Any) -> Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return grad


def waited(values: Values) -> Values:
    """A tensor, or tuples and records of anything, with each pending tensor's result in its place. Gradients pass."""
    if is_dynamo_compiling():  # its graphs wait by themselves
        return values
    return _waited(values, results={})


def _waited(value: Any, results: dict[int, Tensor]) -> Any:
    if is_pending(value):
        if id(value) not in results:
            results[id(value)] = _Waited.apply(value)
        return results[id(value)]
    if not isinstance(value, tuple):
        return value
    fields = [_waited(field, results) for field in value]
    if all(new is old for new, old in zip(fields, value, strict=True)):
        return value
    return tuple(fields) if type(value) is tuple else type(value)(*fields)


def plain(tensor: Tensor, *, contiguous: bool = False) -> Tensor:
    """Its values as plain memory, outside autograd: for what a backward is given, and for indices."""
    if is_dynamo_compiling():
        return tensor
    if type(tensor) in PLAIN_TENSORS and has_memory(tensor) and not tensor.is_neg():
        if not contiguous or tensor.is_contiguous():
            return tensor
    return _materialized(tensor, contiguous).requires_grad_(tensor.requires_grad)


def as_saved(tensors: Iterable[Tensor | None], were_contiguous: Iterable[bool]) -> tuple[Tensor | None, ...]:
    """What saved-tensor hooks gave back, as `plain` and contiguous if it was. A parameter has been through no hook."""
    restored = []
    for tensor, was_contiguous in zip(tensors, were_contiguous, strict=True):
        if tensor is not None and type(tensor) is not Parameter:
            if type(tensor) is not Tensor or not tensor.is_contiguous() or tensor.is_neg():
                tensor = plain(tensor, contiguous=was_contiguous)
        restored.append(tensor)
    return tuple(restored)


def _materialized(tensor: Any, contiguous: bool) -> Tensor:
    if is_pending(tensor):
        return plain(tensor.trigger_wait().detach(), contiguous=contiguous)
    if is_batched(tensor):
        raise RuntimeError("no kernel takes the batched gradients of vmap: leave out is_grads_batched or vectorize")
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(values)
    return copy
