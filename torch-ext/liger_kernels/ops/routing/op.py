"""The routing as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from . import passes, reference
from .reference import Placement


class _State(NamedTuple):
    to_rows: bool
    all_placed: bool


class _Move(torch.autograd.Function):
    """Tokens to their rows, or back. The gradient goes the other way."""

    @staticmethod
    def forward(ctx: rt.Context[_State], x: Tensor, places: Tensor, state: _State) -> Tensor:
        ctx.save_for_backward(places)
        ctx.state = state
        return (passes.spread if state.to_rows else passes.combine)(x, places, state.all_placed)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("the experts' routing")
        (places,), state = ctx.saved_tensors, ctx.state
        return (passes.combine if state.to_rows else passes.spread)(dy, places, state.all_placed), None, None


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
    return rt.apply(_Move, x, places, _State(to_rows=True, all_placed=all_placed))


def combine(rows: Tensor, places: Tensor, *, all_placed: bool) -> Tensor:
    """The sum of each token's rows."""
    if rt.route(rows) == rt.REFERENCE:
        return reference.combine(rows, places)
    return rt.apply(_Move, rows, places, _State(to_rows=False, all_placed=all_placed))
