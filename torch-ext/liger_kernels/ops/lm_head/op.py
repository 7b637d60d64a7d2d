"""`token_stats` of `hidden @ weight.T + bias`, as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.precomputed import with_precomputed_grads
from ..token_stats.reference import LOG_PROB, StatsOptions
from ..token_stats.shards import Shard
from .chunks import Linear, LinearWanted, Memory, wanted_of
from .passes import backward, forward
from .reference import Head, reference


class TotalAndStats(NamedTuple):
    total: Tensor
    stats: Tensor  #: without a gradient


class _State(NamedTuple):
    options: StatsOptions
    memory: Memory
    wanted: LinearWanted
    shard: Shard


class _LinearStats(torch.autograd.Function):
    """For any upstream gradient: the backward computes the logits again, which makes four matmuls in all."""

    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        kept: Tensor | None,
        class_weight: Tensor | None,
        state: _State,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels, kept, class_weight)
        ctx.state = state
        head = Head(Linear(hidden, weight, bias), labels, state.shard, kept, class_weight)
        return forward(head, state.options, state.memory)

    @staticmethod
    def backward(ctx: rt.Context[_State], upstream: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("the fused linear loss")
        hidden, weight, bias, labels, kept, class_weight = ctx.saved_tensors
        head = Head(Linear(hidden, weight, bias), labels, ctx.state.shard, kept, class_weight)
        grads = backward(head, upstream, ctx.state.options, ctx.state.memory, ctx.state.wanted).grads
        return grads.hidden, grads.weight, grads.bias, None, None, None, None


def may_precompute_grads(linear: Linear, route: rt.Route) -> bool:
    """In fp16 the gradients would underflow before a loss scale reached them, so they wait for the backward."""
    return route == rt.AUTOGRAD and linear.hidden.dtype != torch.float16


def linear_stats(head: Head, options: StatsOptions, memory: Memory) -> Tensor:
    """(tokens, COLUMNS), differentiable for any upstream gradient."""
    route = rt.route(*head.linear, head.class_weight)
    if route == rt.REFERENCE:
        return reference(head, options, memory)
    if route == rt.AUTOGRAD:
        state = _State(options, memory, wanted_of(head.linear), head.shard)
        return rt.apply(_LinearStats, *head.linear, head.labels, head.kept, head.class_weight, state)
    return forward(head, options, memory)


def weighted(stats: Tensor, coefficients: Tensor, *, by_prob: bool) -> Tensor:
    """Each token's statistics times its coefficients; with `by_prob`, also its label's probability, held fixed."""
    terms = stats * coefficients
    return terms * stats[:, LOG_PROB, None].detach().exp() if by_prob else terms


def linear_total(
    head: Head, coefficients: Tensor, options: StatsOptions, memory: Memory, *, by_prob: bool
) -> TotalAndStats:
    """The sum of the `weighted` statistics. The coefficients are their gradient, so this takes only three matmuls."""
    head = rt.waited(head)
    if not may_precompute_grads(head.linear, rt.route(*head.linear, head.class_weight)):
        stats = linear_stats(head, options, memory)
        return TotalAndStats(weighted(stats, coefficients, by_prob=by_prob).sum(), stats.detach())
    wanted = wanted_of(head.linear)
    with torch.no_grad():
        stats, grads = backward(head, coefficients, options, memory, wanted, by_prob=by_prob)
        total = weighted(stats, coefficients, by_prob=by_prob).sum()
    return TotalAndStats(with_precomputed_grads(total, head.linear, grads), stats)
