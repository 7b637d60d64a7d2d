"""The streams' mixing as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import check, reference


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[None], x: Tensor, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(None if mixing is None else x, f_out, h_post, mixing)
        return forward(x, f_out, h_post, mixing, dtype)

    @staticmethod
    def backward(ctx: rt.Context[None], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("mhc_post_res")
        x, f_out, h_post, mixing = ctx.saved_tensors
        grads = backward(x, f_out, h_post, mixing, dy)
        return dy if mixing is None else grads.x, grads.f_out, grads.h_post, grads.mixing, None


def mix_streams(x: Tensor, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`mixing.mT @ x + h_post[..., None] * f_out[..., None, :]`, or without `mixing` x itself plus that product."""
    route = rt.route(x, f_out, h_post, mixing)
    if route == rt.REFERENCE:
        check(x, f_out, h_post, mixing)
        return reference(x, f_out, h_post, mixing, dtype)
    if route == rt.AUTOGRAD:
        return rt.apply(_Post, x, f_out, h_post, mixing, dtype)
    return forward(x, f_out, h_post, mixing, dtype)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    """`h_res @ x + h_post[..., None] * f_out[..., None, :]`, in the dtype of `x`, which is (..., streams, width)."""
    rt.require(h_res=h_res)
    check(x, f_out, h_post, h_res)
    return mix_streams(x, f_out, h_post, h_res.mT.contiguous(), x.dtype)
