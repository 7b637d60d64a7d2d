"""The convolution as a differentiable function."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import Window, reference


class _State(NamedTuple):
    mirrored: Window
    bias_grad: bool


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        ctx.save_for_backward(weight, x if weight.requires_grad else None)
        height, width = x.shape[2:]
        mirrored = Window(-window.top, -window.left, -window.down, -window.across, out_height=height, out_width=width)
        ctx.state = _State(mirrored, bias_grad=rt.wants_grad(bias))
        return forward(x, weight, bias, window)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("multi-token attention")
        weight, x = ctx.saved_tensors
        grads = backward(dy, weight, x, ctx.state.mirrored)
        return grads.input, grads.weight, dy.tril().sum((0, 2, 3)) if ctx.state.bias_grad else None, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """For tensors of one dtype that the caller has checked. x is not read above its diagonal."""
    if rt.route(x, weight, bias) == rt.REFERENCE:
        return reference(x, weight, bias, window)
    return rt.apply(_Convolution, x, weight, bias, window)
