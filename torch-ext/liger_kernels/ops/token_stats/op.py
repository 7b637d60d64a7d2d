"""A token's statistics as a differentiable function."""

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import backward, forward
from .reference import StatsOptions, reference
from .shards import WHOLE, Shard


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[tuple[StatsOptions, Shard]],
        logits: Tensor,
        labels: Tensor,
        class_weight: Tensor | None,
        options: StatsOptions,
        shard: Shard,
    ) -> Tensor:
        stats = forward(logits, labels, class_weight, options, shard)
        ctx.save_for_backward(logits, labels, class_weight, stats)
        ctx.state = options, shard
        return stats

    @staticmethod
    def backward(ctx: rt.Context[tuple[StatsOptions, Shard]], upstream: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("cross entropy")
        logits, labels, class_weight, stats = ctx.saved_tensors
        return backward(logits, labels, class_weight, stats, upstream, *ctx.state), None, None, None, None


def token_stats(
    logits: Tensor, labels: Tensor, options: StatsOptions, class_weight: Tensor | None = None, shard: Shard = WHOLE
) -> Tensor:
    """(tokens, COLUMNS) from (tokens, vocabulary) logits and int32 labels that are below the vocabulary's size.

    With a `shard`, the logits and the class weights are those of its words.
    """
    route = rt.route(logits, class_weight)
    if route == rt.REFERENCE:
        return reference(logits, labels, class_weight, options, shard)
    if route == rt.AUTOGRAD:
        return rt.apply(_TokenStats, logits, labels, class_weight, options, shard)
    return forward(logits, labels, class_weight, options, shard)
