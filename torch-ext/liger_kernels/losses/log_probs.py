"""Per-token log-probabilities from hidden states, as reinforcement learning needs them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import check_number
from ..ops._chunks import MAX_BYTES
from ..ops.linear_stats import linear_stats
from ..ops.token_stats import ARGMAX, ENTROPY, LOG_PROB, LSE
from ._inputs import checked_head


class LogProbs(NamedTuple):
    """Each has the target's shape, and all but `argmax` are fp32 and differentiable."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_argmax: bool = False,
    accum_dtype: torch.dtype | None = None,
    max_bytes: int = MAX_BYTES,
    skip_ignored: bool = True,
) -> LogProbs:
    """`log_softmax(F.linear(input, weight, bias) / temperature)` at `target`, without ever holding all the logits.

    `input` is (..., width) and `target` is (...). `softcap` applies `softcap * tanh(logits / softcap)` first, as the
    model would, and the temperature divides the result. An ignored token gets zeros, and -1 as its argmax.
    The last three arguments are those of `liger_fused_linear_cross_entropy`.
    """
    check_number("temperature", temperature, 0, closed=False)
    if softcap is not None:
        check_number("softcap", softcap, 0, closed=False)
    head = checked_head(input, weight, target, bias, None, ignore_index, skip_ignored, accum_dtype, max_bytes)
    options = (1 / temperature, (softcap or 0.0) / temperature, return_entropy, False, return_argmax)
    stats = linear_stats(head, accum_dtype, max_bytes, options)

    def column(index: int) -> Tensor:
        return stats[:, index].clone().view(target.shape)

    argmax = column(ARGMAX).long().where(head.labels.view(target.shape) >= 0, -1) if return_argmax else None
    return LogProbs(column(LOG_PROB), column(LSE), column(ENTROPY) if return_entropy else None, argmax)
