"""The divergences as differentiable functions."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.precomputed import with_precomputed_grads
from .passes import backward, forward
from .reference import DivergenceOptions, reference


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[DivergenceOptions],
        x: Tensor,
        y: Tensor,
        labels: Tensor,
        options: DivergenceOptions,
        each_term: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, y, labels)
        ctx.state = options
        return forward(x, y, labels, options, each_term=each_term)

    @staticmethod
    def backward(ctx: rt.Context[DivergenceOptions], upstream: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("a divergence")
        x, y, labels = ctx.saved_tensors
        return backward(x, y, labels, upstream, ctx.state).x_grad, None, None, None, None


def route_with_fixed_teacher(teacher: Tensor, *others: Tensor | None) -> rt.Route:
    """The kernel gives the teacher no gradient."""
    route = rt.route(teacher, *others)
    return rt.REFERENCE if route == rt.AUTOGRAD and teacher.requires_grad else route


def divergence_terms(x: Tensor, y: Tensor, labels: Tensor, options: DivergenceOptions) -> Tensor:
    route = route_with_fixed_teacher(y, x)
    if route == rt.REFERENCE:
        return reference(x, y, labels, options)
    if route == rt.AUTOGRAD:
        return rt.apply(_Divergence, x, y, labels, options, True)
    return forward(x, y, labels, options, each_term=True)


def divergence_sum(x: Tensor, y: Tensor, labels: Tensor, factor: Tensor, options: DivergenceOptions) -> Tensor:
    """The terms' sum times `factor`, which has shape (1,)."""
    x, y = rt.waited((x, y))
    route = route_with_fixed_teacher(y, x)
    if route == rt.REFERENCE:
        total = reference(x, y, labels, options).sum()
    elif route == rt.DIRECT:
        total = forward(x, y, labels, options, each_term=False)
    elif x.dtype == torch.float16:  # its gradient would underflow before a loss scale reached it, so that waits
        total = rt.apply(_Divergence, x, y, labels, options, False)
    else:
        with torch.no_grad():
            total, x_grad = backward(x, y, labels, factor, options)
        return with_precomputed_grads((total * factor).sum(), inputs=[x], grads=[x_grad])
    return (total * factor).sum()
