"""The contract between an op and its callers: a forward and a backward pass, whoever computes them.

A pass takes tensors, numbers and records of these. It knows nothing of autograd, and returns new tensors unless an
argument lets it overwrite one.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .custom_op import as_custom_op

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
State = TypeVar("State")
_BACKENDS: dict[Callable[..., object], list[Callable[..., Any]]] = {}


class Context(Protocol[State]):
    """Autograd's `ctx`. Beside the saved tensors, all that the backward needs is one record, its `state`."""

    state: State
    saved_tensors: tuple[Any, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def op_pass(
    name: str, *, outputs: Callable[..., object]
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Marks the Triton form of a pass. `outputs` takes the same arguments, and returns empty results.

    torch.compile sees a custom op of that name. Otherwise it stays a plain call, which is quicker.
    """

    def decorate(on_triton: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        backends: list[Callable[..., Any]] = []

        @functools.wraps(on_triton)
        def on_any_backend(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
            for backend in backends:
                if (result := backend(*arguments, **named)) is not NotImplemented:
                    return result
            return on_triton(*arguments, **named)

        custom_op = as_custom_op(name, on_any_backend, outputs)

        def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
            if is_dynamo_compiling():
                return custom_op(*arguments, **named)
            target: Callable[..., Result] = on_any_backend if backends else on_triton
            return target(*arguments, **named) if named else target(*arguments)  # spares a copy of the empty dict

        _BACKENDS[call] = backends
        return call

    return decorate


def add_backend(op: Callable[Parameters, Result], backend: Callable[Parameters, Result]) -> None:
    """Puts `backend` before the Triton form of a pass. It returns NotImplemented for a call that it does not take.

    Its results have the shapes, dtypes and strides of the pass's `outputs`.
    """
    _BACKENDS[op].insert(0, backend)


def remove_backend(op: Callable[Parameters, Result], backend: Callable[Parameters, Result]) -> None:
    _BACKENDS[op].remove(backend)
