"""Attention residuals as a differentiable function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import check, reference


class _AttnRes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[None], V: Tensor, w_query: Tensor, w_norm: Tensor, eps: float) -> Tensor:
        result = forward(V, w_query, w_norm, eps)
        ctx.save_for_backward(V, w_query, w_norm, result.shares, result.rstd)
        return result.output

    @staticmethod
    def backward(ctx: rt.Context[None], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("attn_res")
        V, w_query, w_norm, shares, rstd = ctx.saved_tensors
        grads = backward(V, w_query, w_norm, dy, shares, rstd)
        return grads.V, grads.w_query, grads.w_norm, None


def stacked(V: Tensor | Sequence[Tensor]) -> Tensor:
    if not isinstance(V, Sequence):
        return V
    if not V or not all(isinstance(block, Tensor) and block.shape == V[0].shape for block in V):
        raise ValueError("V must be a tensor, or a list of one or more tensors of one shape")
    return torch.stack(list(V))


def liger_attn_res(V: Tensor | Sequence[Tensor], w_query: Tensor, w_norm: Tensor, eps: float = 1e-6) -> Tensor:
    """The blocks' sum, weighted by a softmax over them of `w_query @ (w_norm * rms_norm(block))`.

    `V` has shape (blocks, ..., width), or is a list of the blocks. The result has its dtype.
    """
    V = stacked(V)
    route = rt.route(V, w_query, w_norm)
    if route == rt.REFERENCE or V.numel() == 0:
        check(V, w_query, w_norm, eps)
        return reference(V, w_query, w_norm, eps).output
    if route == rt.AUTOGRAD:
        return rt.apply(_AttnRes, V, w_query, w_norm, eps)
    return forward(V, w_query, w_norm, eps).output
