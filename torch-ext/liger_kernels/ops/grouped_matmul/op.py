"""The grouped matmul as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import grad_like, product
from .reference import reference


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[bool], rows: Tensor, weight: Tensor, ends: Tensor, all_rows: bool) -> Tensor:
        ctx.save_for_backward(rows, weight, ends)
        ctx.state = all_rows
        return product(rows, weight, ends, all_rows)

    @staticmethod
    def backward(ctx: rt.Context[bool], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("the experts' grouped matmul")
        (rows, weight, ends), all_rows = ctx.saved_tensors, ctx.state
        rows_grad = product(dy, weight.mT, ends, all_rows) if rows.requires_grad else None
        weight_grad = grad_like(weight, rows, dy, ends, all_rows) if weight.requires_grad else None
        return rows_grad, weight_grad, None, None


def grouped_matmul(rows: Tensor, weight: Tensor, ends: Tensor, *, all_rows: bool) -> Tensor:
    """Each group's rows times its matrix of a (groups, inputs, outputs) weight, which has their dtype."""
    if rt.route(rows, weight) == rt.REFERENCE:
        return reference(rows, weight, ends)
    return rt.apply(_GroupedMatmul, rows, weight, ends, all_rows)
