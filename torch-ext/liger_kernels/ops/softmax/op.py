"""Softmax and sparsemax as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import SoftmaxOptions, reference


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[SoftmaxOptions], x: Tensor, options: SoftmaxOptions) -> Tensor:
        y = forward(x, options)
        ctx.save_for_backward(y)
        ctx.state = options
        return y

    @staticmethod
    def backward(ctx: rt.Context[SoftmaxOptions], dy: Tensor) -> tuple[Tensor, None]:
        rt.first_order_only("softmax")
        (y,) = ctx.saved_tensors
        return backward(y, dy, ctx.state), None


def probabilities(x: Tensor, options: SoftmaxOptions) -> Tensor:
    """Over the last axis of an x that the caller has checked."""
    route = rt.route(x)
    if route == rt.REFERENCE:
        return reference(x, options)
    if route == rt.AUTOGRAD:
        return rt.apply(_Softmax, x, options)
    return forward(x, options)
