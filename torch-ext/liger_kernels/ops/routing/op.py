"""The routing as differentiable functions."""

import torch
from torch import Tensor

from ... import _runtime as rt
from . import passes, reference
from .reference import Placement


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[bool], x: Tensor, places: Tensor, all_placed: bool) -> Tensor:
        ctx.save_for_backward(places)
        ctx.state = all_placed
        return passes.spread(x, places, all_placed)

    @staticmethod
    def backward(ctx: rt.Context[bool], dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("the experts' routing")
        (places,) = ctx.saved_tensors
        return passes.combine(dy, places, ctx.state), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[bool], rows: Tensor, places: Tensor, all_placed: bool) -> Tensor:
        ctx.save_for_backward(places)
        ctx.state = all_placed
        return passes.combine(rows, places, all_placed)

    @staticmethod
    def backward(ctx: rt.Context[bool], dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("the experts' routing")
        (places,) = ctx.saved_tensors
        return passes.spread(dy, places, ctx.state), None, None


def sort(choices: Tensor, n_experts: int, *, like: Tensor) -> Placement:
    """It takes the route of the tokens that it is `like`. Neither route waits for the device."""
    if rt.route(like) == rt.REFERENCE or n_experts > passes.MOST_EXPERTS:
        return reference.sort(choices, n_experts)
    return passes.sort(rt.plain(choices if choices.dtype == torch.int32 else choices.long()), n_experts)


def by_row(values: Tensor, places: Tensor) -> Tensor:
    """A number for each choice, in the order of the rows. One more, the last, takes those that have no row."""
    return values.new_zeros(places.numel() + 1).scatter_(0, places.flatten(), values.flatten())


def spread(x: Tensor, places: Tensor, *, all_placed: bool) -> Tensor:
    """Each token, in each of its places."""
    if rt.route(x) == rt.REFERENCE:
        return reference.spread(x, places)
    return rt.apply(_Spread, x, places, all_placed)


def combine(rows: Tensor, places: Tensor, *, all_placed: bool) -> Tensor:
    """The sum of each token's rows."""
    if rt.route(rows) == rt.REFERENCE:
        return reference.combine(rows, places)
    return rt.apply(_Combine, rows, places, all_placed)
