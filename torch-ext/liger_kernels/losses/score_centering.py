"""REINFORCE with score centring, for completions from a sampler q that differs from the policy p.

Under q the score, the gradient of log p, has a mean other than 0, which is subtracted. The sampler reports only its top
k words, so the rest of q is taken to be p times the ratio of the two tails' masses.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_choice, check_count, check_number, require, sort_ids
from ..ops.lm_head.chunks import Memory, bytes_a_token
from ..ops.lm_head.objective import MAX_BYTES
from ..ops.lm_head.reference import Head
from ..ops.lm_head.scores import linear_scores
from ..ops.token_stats.reference import ENTROPY, StatsOptions
from ..ops.token_stats.shards import WHOLE
from .arguments import renamed
from .grpo import MASKED, checked_completions, count_over_ranks
from .labels import PendingIds, pending_ids
from .sequences import Model, Targets, constant, pending_head

DUAL_CLIP = 3.0  # PPO's bound on the ratio where the advantage is negative
_MAX_LOG_RATIO = 20.0


class ISCorrection(NamedTuple):
    """An importance weight for the ratio p / q: the ratio itself from `low` to `high`, and else as `outside` says."""

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"  #: for a weight of 0, or "clamp" for the nearest bound
    #: With "ppo" the band is [0, high] for an advantage of 0 or more, and [low, 3] for a negative one.
    sign: str = "both"

    def check(self) -> "ISCorrection":
        check_number("low", self.low, 0)
        if self.high != math.inf:
            check_number("high", self.high, self.low, closed=self.low > 0)
        check_choice(("clamp", "drop"), outside=self.outside)
        check_choice(("both", "ppo"), sign=self.sign)
        return self


class CenteringOptions(NamedTuple):
    score_center: bool
    correction: ISCorrection | None
    temperature: float
    eps: float
    chunk_size: int | None

    def check(self) -> None:
        if self.correction is not None and not isinstance(self.correction, ISCorrection):
            raise TypeError(f"correction must be an ISCorrection or None, not {self.correction!r}")
        if self.correction is not None:
            self.correction.check()
        check_number("temperature", self.temperature, 0, closed=False)
        check_number("eps", self.eps, 0, closed=False)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)


class Sampler(NamedTuple):
    """What is known of the sampled tokens, as the caller gave it. Only `ids` is checked, with `MASKED` in it."""

    ids: Tensor
    advantages: Tensor
    log_probs: Tensor
    top_ids: Tensor
    top_log_probs: Tensor


class Terms(NamedTuple):
    """The loss, then a number for each token that was computed, with no gradient and 0 for a masked one."""

    loss: Tensor
    each_loss: Tensor
    entropy: Tensor
    head_kl: Tensor
    is_dropped: Tensor


class _Samples(NamedTuple):
    """A row for each token that is computed. The first three are columns."""

    is_live: Tensor
    advantage: Tensor
    log_q: Tensor  #: of the sampled word
    top_log_q: Tensor
    is_top: Tensor  #: False for the top words' padding


class _Weights(NamedTuple):
    """What multiplies log p in a token's centred score."""

    sampled: Tensor
    top: Tensor  #: beyond what `everywhere` gives them
    everywhere: Tensor  #: times p. That term is the entropy, with no gradient.


def _weighted_mass(log_p: Tensor, log_q: Tensor, advantage: Tensor, correction: ISCorrection | None) -> Tensor:
    """q times the importance weight of p / q."""
    if correction is None:
        return log_q.exp()
    low, high, gap = math.log(correction.low) if correction.low else -math.inf, math.log(correction.high), log_p - log_q
    is_below, is_above = gap < low, gap > high
    is_outside = is_below | is_above
    if correction.sign == "ppo":
        is_outside = is_above.where(advantage >= 0, is_below | (gap > math.log(DUAL_CLIP)))
    if correction.outside == "drop":
        return log_p.exp().masked_fill(is_outside, 0)
    nearest = (log_q + low).where(is_below, (log_q + high).where(is_above, log_p))
    return nearest.where(is_outside, log_p).exp()


def _tails(top_log_p: Tensor, samples: _Samples, eps: float) -> tuple[Tensor, Tensor]:
    """The sampler's mass beyond its top words, and that over the policy's."""
    q_tail, p_tail = (1 - (top.exp() * samples.is_top).sum(1, keepdim=True) for top in (samples.top_log_q, top_log_p))
    return q_tail, q_tail.clamp(min=0) / p_tail.clamp(min=eps)


def _weights(log_p: Tensor, samples: _Samples, options: CenteringOptions) -> _Weights:
    """`log_p` is the sampled word's, then the top words'."""
    advantage, correction, top_log_p = samples.advantage, options.correction, log_p[:, 1:]
    log_ratio, zero = (log_p[:, :1] - samples.log_q).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), torch.zeros_like(advantage)
    sampled = _weighted_mass(log_ratio, zero, advantage, correction)
    if not options.score_center:
        return _Weights(sampled, top=torch.zeros_like(top_log_p), everywhere=zero)
    _, tail_ratio = _tails(top_log_p, samples, options.eps)
    of_tail = _weighted_mass(zero, tail_ratio.log(), advantage, correction)
    top = of_tail * top_log_p.exp() - _weighted_mass(top_log_p, samples.top_log_q, advantage, correction)
    return _Weights(sampled, top.where(samples.is_top, 0), everywhere=-of_tail)


def _head_kl(top_log_p: Tensor, samples: _Samples, eps: float) -> Tensor:
    """KL(q, p) with the words beyond the top ones taken as one."""
    q_tail, tail_ratio = _tails(top_log_p, samples, eps)
    q = samples.top_log_q.exp() * samples.is_top
    of_top = (q * (samples.top_log_q - top_log_p)).where(q != 0, 0)
    return of_top.sum(1, keepdim=True) + q_tail * tail_ratio.clamp(min=1e-9).log()


def _gathered(parameter: Any) -> Any:
    """A head that FSDP2 has sharded. Each rank has other tokens, so the gradient is the mean of the ranks'."""
    if not hasattr(parameter, "full_tensor"):
        return parameter
    from torch.distributed.tensor import Partial

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)


def _top_words(ids: Tensor, sampled: Tensor, vocabulary: int) -> PendingIds:
    """(tokens, k), with -1 for padding and for a masked token's, whatever stands there."""
    require(sampler_topk_ids=ids)
    if isinstance(ids, Tensor) and ids.shape[:-1] == sampled.shape and ids.device == sampled.device:
        ids = ids.masked_fill((sampled == MASKED)[..., None], -1) if ids.dtype.is_signed else ids
    names = {"target": "selected_token_ids"}
    return renamed(names, pending_ids, "sampler_topk_ids", ids, sampled, vocabulary, wait=True)


def _memory(head: Head, chunk_size: int | None, max_bytes: int) -> Memory:
    if chunk_size is None:
        return Memory(max_bytes)
    token_bytes = bytes_a_token(head.linear.hidden, len(head.linear.weight), gathered=head.kept is not None)
    return Memory(min(max_bytes, chunk_size * token_bytes))


def _checked_samples(head: Head, sampler: Sampler, top_ids: Tensor, *, like: Tensor) -> tuple[Tensor, _Samples]:
    """For each token: the sampled word and the top words, of which padding repeats the first; and the rest."""
    batch, length = sampler.ids.shape
    advantages = constant("advantages", sampler.advantages, like, (batch,), (batch, 1), (batch, length))
    advantages = (advantages[:, None] if advantages.dim() == 1 else advantages).expand(batch, length)
    log_q = constant("sampler_token_logps", sampler.log_probs, like, (batch, length))
    top_log_q = constant("sampler_topk_logps", sampler.top_log_probs, like, (batch, length, top_ids.shape[1]))
    labels = head.labels.long()[:, None]
    live, (top_ids, places) = labels >= 0, sort_ids(top_ids, len(head.linear.weight))
    is_top = live & (top_ids != F.pad(top_ids, (1, 0), value=-1)[:, :-1])
    samples = _Samples(
        is_live=live,
        advantage=advantages.reshape(-1, 1),
        log_q=log_q.reshape(-1, 1),
        top_log_q=top_log_q.flatten(0, 1).gather(1, places).where(is_top, 0),
        is_top=is_top,
    )
    return torch.cat((labels, top_ids.where(is_top, labels)), 1).clamp(min=0), samples


def _of_kept_tokens(model: Model, sampler: Sampler, max_bytes: int) -> tuple[Head, Tensor, _Samples]:
    """The host waits for the device only when it has queued all that comes before the first matmul."""
    targets = Targets(sampler.ids, ignore_index=MASKED)
    pending = pending_head(model, targets, max_bytes, target="selected_token_ids", ignore_index="masked")
    top = _top_words(sampler.top_ids, sampler.ids, len(model.weight))
    ids, samples = _checked_samples(pending.of_all_tokens, sampler, top.ids, like=model.input)
    head = pending.waited()
    top.wait()
    if head.kept is None:
        return head, ids, samples
    return head, ids[head.kept], _Samples(*[column[head.kept] for column in samples])


def centered_terms(
    model: Model, sampler: Sampler, options: CenteringOptions, divisor: Tensor | float, max_bytes: int
) -> Terms:
    """The loss is the sum of the tokens' over `divisor`."""
    head, ids, samples = _of_kept_tokens(model, sampler, max_bytes)
    live = samples.is_live

    def coefficients(log_p: Tensor, part: slice) -> Tensor:
        of_part = _Samples(*[column[part] for column in samples])
        weights = _weights(log_p, of_part, options)
        return (torch.cat((weights.sampled, weights.top), 1) * (of_part.advantage / -divisor)).where(of_part.is_live, 0)

    scaled = StatsOptions(scale=1 / options.temperature, entropy=True)
    total, log_p, stats = linear_scores(head, ids, coefficients, scaled, _memory(head, options.chunk_size, max_bytes))
    weights, entropy = _weights(log_p, samples, options), stats[:, ENTROPY, None]
    of_words = torch.cat((weights.sampled, weights.top), 1)
    score = (of_words * log_p.where(of_words != 0, 0)).sum(1, keepdim=True) - weights.everywhere * entropy
    columns = -samples.advantage * score, entropy, _head_kl(log_p[:, 1:], samples, options.eps), weights.sampled == 0
    each_loss, entropy, head_kl, is_dropped = (column.to(score.dtype).where(live, 0)[:, 0] for column in columns)
    loss = each_loss.sum() / divisor + (total - total.detach())  # the entropy's term has a value and no gradient
    return Terms(loss, each_loss, entropy, head_kl, is_dropped)


def fused_linear_score_centering(
    _input: Tensor,
    weight: Tensor,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    sampler_token_logps: Tensor,
    sampler_topk_ids: Tensor,
    sampler_topk_logps: Tensor,
    bias: Tensor | None = None,
    score_center: bool = True,
    correction: ISCorrection | None = None,
    temperature: float = 1.0,
    eps: float = 1e-6,
    num_items_in_batch: Tensor | int | None = None,
    chunk_size: int | None = None,
    *,
    max_bytes: int = MAX_BYTES,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss from (batch, tokens, width) hidden states, and the means `entropy`, `kl_head` and `frac_masked`.

    `advantages` has one number for each sequence or for each token. The sampler's top words and their log-probabilities
    are (batch, tokens, k); an id of -1 is padding, and a repeated id counts once. `eps` is the least mass that the
    policy's tail is taken to have. `num_items_in_batch` counts the tokens of all ranks. A chunk holds the logits of at
    most `chunk_size` tokens, in at most `max_bytes`.
    """
    options = CenteringOptions(score_center, correction, temperature, eps, chunk_size)
    options.check()
    names = {"like": "_input", "ids": "selected_token_ids", "mask": "attention_mask"}
    sampled, mask = renamed(names, checked_completions, _input, selected_token_ids, attention_mask, spare_positions=0)
    count, ranks = count_over_ranks((mask != 0).to(mask.dtype), num_items_in_batch)
    sampler = Sampler(sampled, advantages, sampler_token_logps, sampler_topk_ids, sampler_topk_logps)
    model, divisor = Model(_input, _gathered(weight), _gathered(bias), WHOLE), count.clamp(min=1).reshape(()) / ranks
    terms = centered_terms(model, sampler, options, divisor, max_bytes)
    metrics = {"entropy": terms.entropy, "kl_head": terms.head_kl, "frac_masked": terms.is_dropped}
    n_live = (mask != 0).sum().clamp(min=1)
    return terms.loss, {name: values.sum() / n_live for name, values in metrics.items()}
