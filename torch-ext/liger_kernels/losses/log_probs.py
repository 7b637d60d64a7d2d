"""Per-token log-probabilities from hidden states, as reinforcement learning needs them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_number, sort_ids
from ..ops.lm_head.chunks import MAX_BYTES
from ..ops.lm_head.details import Request, linear_details
from ..ops.lm_head.op import linear_stats
from ..ops.lm_head.reference import Head
from ..ops.token_stats.reference import ARGMAX, ENTROPY, LOG_PROB, LSE, TOTAL, StatsOptions, scaled_and_capped
from .arguments import checked_linear, checked_memory
from .labels import checked_ids, checked_labels
from .shards import Shards, local_model


class LogProbs(NamedTuple):
    """Each has the target's shape, and all but `argmax` are fp32 and differentiable."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class DetailedLogProbs(NamedTuple):
    """`LogProbs` and three more, for a call that asks for one of these. `log_sum_sq_probs` has no gradient."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None
    mean_logits: Tensor | None
    log_sum_sq_probs: Tensor | None
    score_log_probs: Tensor | None


def _label_then_rivals(support: Tensor, labels: Tensor, vocabulary: int) -> Tensor:
    """Each token's label, then the rest of its support. A repeat becomes -1, like the padding."""
    ids = sort_ids(support, vocabulary).ids
    repeated = ids == F.pad(ids, (1, 0), value=-1)[:, :-1]
    return torch.cat((labels[:, None].long(), ids.masked_fill(repeated | (ids == labels[:, None]), -1)), 1)


def _log_prob_of_first(logits: Tensor, is_member: Tensor) -> Tensor:
    """From the others' odds, which keep their precision when the first is all but certain."""
    log_odds = (logits[:, 1:] - logits[:, :1]).masked_fill(~is_member[:, 1:], -1e30).logsumexp(-1)
    return F.logsigmoid(-log_odds)


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_argmax: bool = False,
    return_mean_logits: bool = False,
    return_log_sum_sq_probs: bool = False,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    accum_dtype: torch.dtype | None = None,
    max_bytes: int = MAX_BYTES,
    skip_ignored: bool = True,
    shards: Shards = None,
) -> LogProbs | DetailedLogProbs:
    """`log_softmax(F.linear(input, weight, bias) / temperature)` at `target`, without ever holding all the logits.

    `input` is (..., width) and `target` is (...). As in a model, the logits are first multiplied by `logit_scale`
    and then become `softcap * tanh(logits / softcap)`; the temperature divides the result. An ignored token gets
    zeros, and -1 as its argmax.

    `support_ids` and `score_ids` are (..., k), padded with -1. With the first, a log-probability is normalised over
    those tokens and the target, as after top-k or top-p sampling; the other statistics stay the whole vocabulary's.
    The second asks for those tokens' log-probabilities too, under the same normalisation and 0 at the padding.

    The last four arguments are those of `liger_fused_linear_cross_entropy`.
    """
    check_number("temperature", temperature, 0, closed=False)
    check_number("logit_scale", logit_scale)
    if softcap is not None:
        check_number("softcap", softcap, 0, closed=False)
    input, weight, bias, shard = local_model(input, weight, bias, shards)
    linear = checked_linear(input, weight, bias, shard)
    memory, vocabulary = checked_memory(linear, max_bytes, accum_dtype), shard.words(weight.shape[0])
    labels, kept = checked_labels(
        target, input, vocabulary=vocabulary, ignore_index=ignore_index, skip_ignored=skip_ignored, shard=shard
    )
    head = Head(linear, labels, shard, kept)
    options = StatsOptions(
        scale=logit_scale / temperature,
        softcap=(softcap or 0.0) / temperature,
        entropy=return_entropy,
        total=return_mean_logits,
        argmax=return_argmax,
    )
    log_sum_sq_probs = score_log_probs = None

    if support_ids is None and score_ids is None and not return_log_sum_sq_probs:
        stats = linear_stats(head, options, memory)
        log_probs = stats[:, LOG_PROB]
    else:
        scored = checked_ids("score_ids", score_ids, target, vocabulary, wait=skip_ignored, shard=shard)
        support = checked_ids("support_ids", support_ids, target, vocabulary, wait=skip_ignored, shard=shard)
        if support_ids is not None:
            support = _label_then_rivals(support, labels, vocabulary)
        ids, widths = torch.cat((support, scored), 1), [support.shape[1], scored.shape[1]]
        request = Request(options, memory, sum_squares=return_log_sum_sq_probs)
        details = linear_details(head, ids.clamp(min=0), request)
        is_read = (ids >= 0) & (labels >= 0)[:, None]
        chosen = scaled_and_capped(details.chosen_logits.where(is_read, 0), options)
        support_logits, scored_logits = chosen.split(widths, 1)
        in_support, is_scored = is_read.split(widths, 1)

        stats = details.stats
        if support_ids is None:
            log_probs = stats[:, LOG_PROB]
            scores = scored_logits - stats[:, LSE, None]
        else:
            log_probs = _log_prob_of_first(support_logits, in_support)
            scores = scored_logits - support_logits[:, :1] + log_probs[:, None]
        if score_ids is not None:
            score_log_probs = scores.where(is_scored, 0).view(score_ids.shape)
        if return_log_sum_sq_probs:
            log_sum_sq_probs = details.log_sum_squares.detach().view(target.shape)

    def per_token(column: Tensor) -> Tensor:
        return column.clone().view(target.shape)

    usual = LogProbs(
        log_probs=per_token(log_probs),
        logsumexp=per_token(stats[:, LSE]),
        entropy=per_token(stats[:, ENTROPY]) if return_entropy else None,
        argmax=stats[:, ARGMAX].long().where(labels >= 0, -1).view(target.shape) if return_argmax else None,
    )
    if not (return_mean_logits or return_log_sum_sq_probs or score_ids is not None):
        return usual
    mean_logits = (stats[:, TOTAL] / vocabulary).view(target.shape) if return_mean_logits else None
    return DetailedLogProbs(*usual, mean_logits, log_sum_sq_probs, score_log_probs)
