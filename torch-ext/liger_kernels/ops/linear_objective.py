"""A loss that is a PyTorch formula over each token's log-probability, with its gradients formed in the forward call.

ZeRO-3 gathers the head for that call alone. While a chunk's logits are still there, the formula is differentiated and
they become their gradient. That needs every token that the formula couples with these, so chunks hold whole groups.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime import AUTOGRAD, route
from ._chunks import bytes_a_token, chunk_length, wanted_of, with_own_head
from ._tiles import Maybe
from .formed import formed
from .linear_stats import Head, Step, linear_stats, run, sweep
from .token_stats import COLUMNS, LOG_PROB, Options

MAX_BYTES = 2**30 + 2**24  # holds a pair of 2048-token sequences at Llama 3's sizes

#: The loss and its metrics from (tokens,) log-probabilities, of which the ignored ones are 0.
Objective = Callable[[Tensor], tuple[Tensor, tuple[Tensor, ...]]]
#: The tokens as (members, groups, length). The loss is a sum of one term for each group; with None, for each token.
Groups = tuple[int, int, int] | None


def _steps(ends: list[int], most: int) -> list[Step]:
    """Chunks of whole groups, which stop at `ends`. Of a longer group, all but the last chunk are computed twice."""
    steps: list[Step] = []
    start = 0
    for end, following in pairwise([*ends, ends[-1] + most + 1]):
        if end > start and following - start > most:
            last = max(start, end - most)
            early = list(pairwise([*range(start, last, chunk_length(last - start, 1, most)), last]))
            steps += [(*part, True, False) for part in early]
            steps += [(last, end, True, True), *((*part, False, True) for part in early)]
            start = end
    return steps


def _schedule(head: Head, groups: Groups, max_bytes: int) -> tuple[Maybe, list[Step]]:
    """The tokens to compute, with each group's side by side, and their chunks."""
    hidden, weight, _, labels, kept, _ = head
    n_tokens = len(labels if kept is None else kept)
    length = chunk_length(n_tokens, bytes_a_token(hidden, len(weight), kept is not None), max_bytes)
    if groups is None or n_tokens <= length:
        return kept, _steps([*range(length, n_tokens, length), n_tokens], length)
    order = torch.arange(len(labels), device=labels.device).view(groups).transpose(0, 1).flatten()
    if kept is None:
        ends, kept = list(range(0, n_tokens + 1, n_tokens // groups[1])), order if min(groups[:2]) > 1 else None
    else:
        ends, kept = (labels >= 0).view(groups).sum((0, 2)).cumsum(0).tolist(), order[labels[order] >= 0]
    return kept, _steps(ends, max(1, max_bytes // bytes_a_token(hidden, len(weight), kept is not None)))


def _slopes(objective: Objective, log_probs: Tensor) -> Tensor:
    if is_compiling():
        return torch.func.grad(objective, has_aux=True)(log_probs)[0]
    # These hooks keep the small graph from the caller's, which may recompute or offload all that is saved.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        log_probs = log_probs.clone().requires_grad_()
        return torch.autograd.grad(objective(log_probs)[0], log_probs)[0]


def _upstream(slopes: Tensor) -> Tensor:
    return F.pad(slopes[:, None], (LOG_PROB, COLUMNS - LOG_PROB - 1))


def _differentiated(head: Head, objective: Objective, groups: Groups, max_bytes: int, options: Options) -> Any:
    """The statistics, and the objective's gradients for hidden, weight and bias."""
    wanted = wanted_of(head.hidden, head.weight, head.bias)
    rest: Any = wanted, False, None, max_bytes, *options
    if is_compiling():  # a custom op cannot call the formula, so all the logits are computed twice
        log_probs = linear_stats(head, None, max_bytes, options)[:, LOG_PROB]
        return run(*head, _upstream(_slopes(objective, log_probs)), *rest)
    if not any(wanted[1:]):  # nothing is summed over tokens, so each one's slope can come last
        stats, d_hidden, *_ = sweep(*head, _upstream(torch.ones_like(head.labels, dtype=torch.float32)), *rest)
        return stats, d_hidden.mul_(_slopes(objective, stats[:, LOG_PROB])[:, None]), None, None
    kept, steps = _schedule(head, groups, max_bytes)

    def steer(stats: Tensor) -> Tensor:  # tokens yet to come count as 0, which spoils only their own groups' slopes
        if kept is None:
            return _upstream(_slopes(objective, stats[:, LOG_PROB]))
        log_probs = stats.new_zeros(len(head.labels)).index_copy_(0, kept, stats[:, LOG_PROB])
        return _upstream(_slopes(objective, log_probs)[kept])

    return sweep(*head._replace(kept=kept), None, *rest, steps=steps, steer=steer)


def linear_objective(
    head: Head, objective: Objective, groups: Groups, max_bytes: int, options: Options
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`objective` of the labels' log-probabilities. Only the loss has a gradient, which no longer needs the head."""
    hidden, weight, bias, labels, kept, _ = head
    if route(hidden, weight, bias) != AUTOGRAD or hidden.dtype == torch.float16:
        # fp16 gradients would underflow before a loss scale reached them, so they wait, with a copy of the head.
        if torch.is_grad_enabled() and any(wanted_of(hidden, weight, bias)):
            hidden, weight, bias = with_own_head(hidden, weight, bias)
        stats = linear_stats(Head(hidden, weight, bias, labels, kept, None), head.weight.dtype, max_bytes, options)
        loss, metrics = objective(stats[:, LOG_PROB])
        return loss, tuple(metric.detach() for metric in metrics)
    with torch.no_grad():
        stats, *gradients = _differentiated(head, objective, groups, max_bytes, options)
    loss, metrics = objective(stats[:, LOG_PROB])
    return formed(loss, hidden, weight, bias, *gradients), metrics
