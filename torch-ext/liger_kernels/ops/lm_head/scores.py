"""A weighted sum of a few log-probabilities for each token, with its gradients computed in the forward call.

That is a policy gradient's surrogate: the weights may depend on those log-probabilities, and count as constants.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import empty_like
from .._shared.precomputed import with_precomputed_grads
from ..token_stats.passes import backward_in_place, fill_stats
from ..token_stats.reference import LOG_SUM, LSE, TOP, StatsOptions, zero_stats
from .chunks import Chunks, LinearGrads, LinearWanted, Memory, empty_grads, parts, wanted_of, with_own_head
from .details import Request, linear_details
from .op import may_precompute_grads
from .passes import even_length
from .reference import Head, only_kept

#: The weights for the log-probabilities of a slice of the kept tokens.
Weigh = Callable[[Tensor, slice], Tensor]


class Scores(NamedTuple):
    """Of the kept tokens. Only the total has a gradient."""

    total: Tensor
    log_probs: Tensor
    stats: Tensor


def _weighted_sum(log_probs: Tensor, weights: Tensor) -> Tensor:
    return (weights * log_probs.where(weights != 0, 0)).sum()  # keeps 0 * -inf out


def _write_chosen_grads(gradient: Tensor, ids: Tensor, log_probs: Tensor, weights: Tensor, scale: float) -> None:
    """A likely word's weight all but cancels the softmax's share, so the two meet in fp32 and replace what is there."""
    is_label = ids == ids[:, :1]
    of_word = (weights * is_label).sum(1, keepdim=True).where(is_label, weights)
    grads = (of_word - weights.sum(1, keepdim=True) * log_probs.exp()) * scale
    gradient.scatter_(1, ids, grads.to(gradient.dtype))


class _Walked(NamedTuple):
    log_probs: Tensor
    stats: Tensor
    weights: Tensor
    grads: LinearGrads


def _walk(
    head: Head, ids: Tensor, weigh: Weigh, options: StatsOptions, memory: Memory, wanted: LinearWanted
) -> _Walked:
    length, labels = even_length(head, memory.max_bytes), head.labels if head.kept is None else head.labels[head.kept]
    chunks = Chunks(head.linear, length, kept=head.kept, wanted=wanted, accum_dtype=memory.accum_dtype)
    stats, upstream = zero_stats(labels), zero_stats(labels)
    log_probs, weights = stats.new_empty(ids.shape), stats.new_empty(ids.shape)

    def visit(logits: Tensor, part: slice) -> None:
        found = stats[part]
        fill_stats(found, logits, labels[part], None, options)
        chosen = logits.gather(1, ids[part]).float() * options.scale
        log_probs[part] = chosen - found[:, TOP, None] - found[:, LOG_SUM, None]
        weights[part] = weigh(log_probs[part], part)
        if any(wanted):
            upstream[part, LSE] = -weights[part].sum(1)
            of_softmax = StatsOptions(scale=options.scale)
            backward_in_place(logits, labels[part], None, found, upstream[part], of_softmax, find_stats=False)
            _write_chosen_grads(logits, ids[part], log_probs[part], weights[part], options.scale)
            chunks.carry_back(part)

    for part in parts(len(labels), length):
        visit(chunks.logits(part), part)
    return _Walked(log_probs, stats, weights, chunks.grads())


def _empty_results(head: Head, weights: Tensor, wanted: LinearWanted, **_: object) -> _Walked:
    return _Walked(empty_like(weights), zero_stats(weights), empty_like(weights), empty_grads(head.linear, wanted))


@rt.op_pass("linear_scores", outputs=_empty_results)
def _walk_with(
    head: Head, ids: Tensor, weights: Tensor, options: StatsOptions, memory: Memory, wanted: LinearWanted
) -> _Walked:
    return _walk(head, ids, lambda _, part: weights[part], options, memory, wanted)


def _differentiated(head: Head, ids: Tensor, weigh: Weigh, options: StatsOptions, memory: Memory) -> _Walked:
    wanted = wanted_of(head.linear)
    if not torch.compiler.is_dynamo_compiling():
        return _walk(head, ids, weigh, options, memory, wanted)
    # A custom op cannot call `weigh`, so all the logits are computed twice.
    zeros = torch.zeros_like(ids, dtype=torch.float32)
    log_probs = _walk_with(head, ids, zeros, options, memory, LinearWanted()).log_probs
    return _walk_with(head, ids, weigh(log_probs, slice(None)), options, memory, wanted)


def linear_scores(head: Head, ids: Tensor, weigh: Weigh, options: StatsOptions, memory: Memory) -> Scores:
    """`ids` is (kept tokens, k) in int64. A row begins with its token's label, which is the only id that may repeat.

    A token without a label must get weights of 0. The logits are scaled, and never capped.
    """
    head = rt.waited(head)
    linear = head.linear
    if may_precompute_grads(linear, rt.route(*linear)):
        with torch.no_grad():
            log_probs, stats, weights, grads = _differentiated(head, ids, weigh, options, memory)
        return Scores(with_precomputed_grads(_weighted_sum(log_probs, weights), linear, grads), log_probs, stats)
    if torch.is_grad_enabled() and any(wanted_of(linear)):
        head, memory = head._replace(linear=with_own_head(linear)), memory._replace(accum_dtype=linear.weight.dtype)
    of_kept = head if head.kept is None else only_kept(head, head.kept)
    stats, chosen_logits, _ = linear_details(of_kept, ids, Request(options, memory, sum_squares=False))
    log_probs = chosen_logits * options.scale - stats[:, LSE, None]
    total = _weighted_sum(log_probs, weigh(log_probs.detach(), slice(None)))
    return Scores(total, log_probs.detach(), stats.detach())
