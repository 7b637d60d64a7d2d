"""The embedding as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward
from .reference import Table, reference


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[Table], weight: Tensor, indices: Tensor, padding_row: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.state = Table(weight.shape[0], padding_row)
        return reference(weight, indices, padding_idx=None)

    @staticmethod
    def backward(ctx: rt.Context[Table], dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("the embedding")
        (indices,) = ctx.saved_tensors
        return backward(dy.reshape(-1, dy.shape[-1]), indices.flatten(), ctx.state), None, None


def embed(weight: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
    """`F.embedding` of arguments that the caller has checked."""
    if rt.route(weight) != rt.AUTOGRAD or rt.why_unreadable(indices) or not weight.numel() * indices.numel():
        return reference(weight, indices, padding_idx)
    return rt.apply(_Embedding, weight, indices, -1 if padding_idx is None else padding_idx % weight.shape[0])
