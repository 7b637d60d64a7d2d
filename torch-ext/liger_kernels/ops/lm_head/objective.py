"""A loss that is a PyTorch formula over each token's log-probability, with its gradients computed in the forward call.

ZeRO-3 gathers the head for that call alone. While a chunk's logits are still there, the formula is differentiated and
they become their gradient. That needs every token that the formula couples with these, so chunks hold whole groups.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from .._shared.precomputed import with_precomputed_grads
from ..token_stats.reference import COLUMNS, LOG_PROB, StatsOptions
from .chunks import LinearGrads, Memory, bytes_a_token, chunk_length, wanted_of, with_own_head
from .op import linear_stats, may_precompute_grads
from .passes import StatsAndGrads, Visit, backward, backward_from_stats, even_length
from .reference import Head, n_kept

MAX_BYTES = 2**30 + 2**24  # holds a pair of 2048-token sequences at Llama 3's sizes

LossAndMetrics = tuple[Tensor, tuple[Tensor, ...]]
#: From (tokens,) log-probabilities, of which the ignored ones are 0.
Objective = Callable[[Tensor], LossAndMetrics]


class Groups(NamedTuple):
    """A shape of the tokens in which the loss is a sum of one term for each group, such as a pair of sequences."""

    members: int
    n_groups: int
    length: int


class Schedule(NamedTuple):
    kept: Tensor | None  #: the tokens to compute, with each group's side by side
    visits: list[Visit]


def _visits(group_ends: list[int], most: int) -> list[Visit]:
    """Chunks of whole groups and at most `most` tokens. Of a longer group, all but the last are computed twice."""
    visits: list[Visit] = []
    start = 0
    for end, next_end in pairwise([*group_ends, group_ends[-1] + most + 1]):
        if end > start and next_end - start > most:
            last = max(start, end - most)
            bounds = [*range(start, last, chunk_length(last - start, 1, most)), last]
            early = [slice(first, stop) for first, stop in pairwise(bounds)]
            visits += [Visit(part, finds_stats=True, differentiates=False) for part in early]
            visits.append(Visit(slice(last, end), finds_stats=True, differentiates=True))
            visits += [Visit(part, finds_stats=False, differentiates=True) for part in early]
            start = end
    return visits


def schedule(head: Head, groups: Groups | None, max_bytes: int) -> Schedule:
    labels, kept = head.labels, head.kept
    n_tokens, length = n_kept(labels, kept), even_length(head, max_bytes)
    if groups is None or n_tokens <= length:
        return Schedule(kept, _visits([*range(length, n_tokens, length), n_tokens], length))
    by_group = torch.arange(len(labels), device=labels.device).view(groups).transpose(0, 1).flatten()
    if kept is None:
        ends = list(range(0, n_tokens + 1, n_tokens // groups.n_groups))
        kept = by_group if min(groups.members, groups.n_groups) > 1 else None
    else:
        ends = (labels >= 0).view(groups).sum((0, 2)).cumsum(0).tolist()
        kept = by_group[labels[by_group] >= 0]
    token_bytes = bytes_a_token(head.linear.hidden, head.columns, gathered=kept is not None)
    return Schedule(kept, _visits(ends, max(1, max_bytes // token_bytes)))


def _slopes(objective: Objective, log_probs: Tensor) -> Tensor:
    """The loss's gradient for each log-probability."""
    if is_dynamo_compiling():
        slopes, _ = torch.func.grad(objective, has_aux=True)(log_probs)
        return slopes
    # These hooks keep the small graph from the caller's, which may recompute or offload all that is saved.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        log_probs = log_probs.clone().requires_grad_()
        loss, _ = objective(log_probs)
        (slopes,) = torch.autograd.grad(loss, log_probs)
    return slopes


def _as_upstream(slopes: Tensor) -> Tensor:
    return F.pad(slopes[:, None], (LOG_PROB, COLUMNS - LOG_PROB - 1))


def _differentiated(
    head: Head, objective: Objective, groups: Groups | None, options: StatsOptions, memory: Memory
) -> StatsAndGrads:
    wanted = wanted_of(head.linear)
    if is_dynamo_compiling():  # a custom op cannot call the formula, so all the logits are computed twice
        log_probs = linear_stats(head, options, memory)[:, LOG_PROB]
        return backward(head, _as_upstream(_slopes(objective, log_probs)), options, memory, wanted)
    if not (wanted.weight or wanted.bias):  # nothing is summed over tokens, so each one's slope can come last
        ones = _as_upstream(torch.ones_like(head.labels, dtype=torch.float32))
        stats, grads = backward(head, ones, options, memory, wanted)
        assert grads.hidden is not None
        d_hidden = grads.hidden.mul_(_slopes(objective, stats[:, LOG_PROB])[:, None])
        return StatsAndGrads(stats, LinearGrads(d_hidden, weight=None, bias=None))
    kept, visits = schedule(head, groups, memory.max_bytes)

    def upstream_from(stats: Tensor) -> Tensor:
        """Tokens yet to come count as 0, which spoils only their own groups' slopes."""
        if kept is None:
            return _as_upstream(_slopes(objective, stats[:, LOG_PROB]))
        log_probs = stats.new_zeros(len(head.labels)).index_copy_(0, kept, stats[:, LOG_PROB])
        return _as_upstream(_slopes(objective, log_probs)[kept])

    return backward_from_stats(head._replace(kept=kept), upstream_from, visits, options, memory, wanted)


def linear_objective(
    head: Head, objective: Objective, groups: Groups | None, options: StatsOptions, max_bytes: int
) -> LossAndMetrics:
    """`objective` of the labels' log-probabilities. Only the loss has a gradient, which no longer needs the head.

    Without `groups`, the loss is a sum of one term for each token.
    """
    head = rt.waited(head)
    linear = head.linear
    if may_precompute_grads(linear, rt.route(*linear)):
        with torch.no_grad():
            stats, grads = _differentiated(head, objective, groups, options, Memory(max_bytes))
        loss, metrics = objective(stats[:, LOG_PROB])
        return with_precomputed_grads(loss, linear, grads), metrics
    if torch.is_grad_enabled() and any(wanted_of(linear)):
        head = Head(with_own_head(linear), head.labels, head.shard, head.kept)
    stats = linear_stats(head, options, Memory(max_bytes, accum_dtype=linear.weight.dtype))
    loss, metrics = objective(stats[:, LOG_PROB])
    return loss, tuple(metric.detach() for metric in metrics)
