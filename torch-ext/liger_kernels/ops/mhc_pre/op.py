"""The streams' weighted sum as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import check, reference


class _Pre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[bool], x: Tensor, h_pre: Tensor) -> Tensor:
        ctx.save_for_backward(x, h_pre)
        ctx.state = x.requires_grad
        return forward(x, h_pre)

    @staticmethod
    def backward(ctx: rt.Context[bool], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("mhc_pre")
        x, h_pre = ctx.saved_tensors
        grads = backward(x, h_pre, dy, x_grad=ctx.state)
        return grads.x, grads.h_pre


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    """`(h_pre[..., None] * x).sum(-2)`, in the dtype of `x`, which has shape (..., streams, width)."""
    route = rt.route(x, h_pre)
    if route == rt.REFERENCE or h_pre is None:
        check(x, h_pre)
        return reference(x, h_pre)
    return rt.apply(_Pre, x, h_pre) if route == rt.AUTOGRAD else forward(x, h_pre)
