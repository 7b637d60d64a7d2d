"""A token's statistics as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import StatsOptions, reference


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[StatsOptions],
        logits: Tensor,
        labels: Tensor,
        class_weight: Tensor | None,
        options: StatsOptions,
    ) -> Tensor:
        stats = forward(logits, labels, class_weight, options)
        ctx.save_for_backward(logits, labels, class_weight, stats)
        ctx.state = options
        return stats

    @staticmethod
    def backward(ctx: rt.Context[StatsOptions], upstream: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("cross entropy")
        logits, labels, class_weight, stats = ctx.saved_tensors
        return backward(logits, labels, class_weight, stats, upstream, ctx.state), None, None, None


def token_stats(logits: Tensor, labels: Tensor, options: StatsOptions, class_weight: Tensor | None = None) -> Tensor:
    """(tokens, COLUMNS) from (tokens, vocabulary) logits and int32 labels that are below the vocabulary's size."""
    route = rt.route(logits, class_weight)
    if route == rt.REFERENCE:
        return reference(logits, labels, class_weight, options)
    if route == rt.AUTOGRAD:
        return rt.apply(_TokenStats, logits, labels, class_weight, options)
    return forward(logits, labels, class_weight, options)
