"""Cross entropy and total variation as one differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from ..token_stats.reference import LOG_PROB
from .passes import Comparison, backward, forward
from .reference import reference


def losses_of(found: Comparison) -> tuple[Tensor, Tensor]:
    return -found.student_stats[:, LOG_PROB], found.distances.clone()


class _CeTvd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[None], student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        found = forward(student, teacher, labels)
        ctx.save_for_backward(student, teacher, labels, *found)
        return losses_of(found)

    @staticmethod
    def backward(ctx: rt.Context[None], ce_grad: Tensor, tvd_grad: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("cross entropy with total variation")
        student, teacher, labels, *found = ctx.saved_tensors
        return backward(student, teacher, labels, Comparison(*found), ce_grad, tvd_grad), None, None


def ce_tvd(student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From (tokens, vocabulary) logits and int32 labels below the vocabulary's size. The teacher is a constant."""
    teacher = teacher.detach()
    route = rt.route(student, teacher)
    if route == rt.REFERENCE:
        return reference(student, teacher, labels)
    if route == rt.AUTOGRAD:
        return rt.apply(_CeTvd, student, teacher, labels)
    return losses_of(forward(student, teacher, labels))
