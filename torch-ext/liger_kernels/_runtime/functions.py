"""Applying an autograd Function, so that its forward and its backward see only plain memory."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .memory import any_pending, as_saved, plain, waited
from .private import active_tracer, apply_directly, to_be_saved


def apply(function: type[torch.autograd.Function], *arguments: object) -> Any:
    """`function.apply`. torch.compile refuses a tensor that is passed twice, so there a repeat becomes a view."""
    if not is_dynamo_compiling():
        return apply_directly(_guarded(function), waited(arguments) if any_pending(arguments) else arguments)
    distinct: list[object] = []
    for value in arguments:
        for earlier in distinct:
            if isinstance(value, Tensor) and isinstance(earlier, Tensor) and value is earlier:
                value = value.view_as(value)
        distinct.append(value)
    return function.apply(*distinct)


class _BackwardContext:
    """Autograd's `ctx`, with plain memory for saved tensors whatever hooks did to them."""

    __slots__ = ("ctx",)

    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return as_saved(self.ctx.saved_tensors, self.ctx.were_contiguous)

    @property
    def state(self) -> object:
        return self.ctx.state

    @state.setter
    def state(self, value: object) -> None:
        self.ctx.state = value


@functools.cache
def _guarded(function: Any) -> type[torch.autograd.Function]:
    """A subclass of the same name. A compiled graph needs none, since torch's dispatcher stands before its passes."""
    own_forward, own_backward = function.forward, function.backward

    def forward(ctx: Any, *arguments: object) -> object:
        outputs = own_forward(ctx, *arguments)
        ctx.were_contiguous = [tensor is None or tensor.is_contiguous() for tensor in to_be_saved(ctx)]
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> object:
        if tracer := active_tracer():
            raise RuntimeError(f"{tracer} cannot see a backward whose forward ran on kernels: run both under it")
        return own_backward(_BackwardContext(ctx), *[None if grad is None else plain(grad) for grad in grads])

    return type(function.__name__, (function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def first_order_only(name: str) -> None:
    """For a backward: under create_graph=True its result would pass for a constant, and give a wrong derivative."""
    if not is_dynamo_compiling() and torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative: create_graph=True is not supported")
