"""Neighbourhood attention as a differentiable function."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import QkvWanted, backward, forward
from .reference import Neighborhood, reference

_MAX_SIZE = 1024  # the kernel takes a head whole


class _State(NamedTuple):
    window: Neighborhood
    wanted: QkvWanted


class _Neighborhood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], q: Tensor, k: Tensor, v: Tensor, window: Neighborhood) -> Tensor:
        attended = forward(q, k, v, window)
        ctx.save_for_backward(q, k, v, attended.weights)
        ctx.state = _State(window, QkvWanted(q.requires_grad, k.requires_grad, v.requires_grad))
        return attended.output

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("neighborhood attention")
        q, k, v, weights = ctx.saved_tensors
        grads = backward(q, k, v, weights, dy, ctx.state.window, ctx.state.wanted)
        return grads.q, grads.k, grads.v, None


def attend(q: Tensor, k: Tensor, v: Tensor, window: Neighborhood) -> Tensor:
    """For (batch, heads, tokens, size) tensors that the caller has checked."""
    if rt.route(q, k, v) == rt.REFERENCE or q.shape[3] > _MAX_SIZE:
        return reference(q, k, v, window)
    return rt.apply(_Neighborhood, q, k, v, window)
