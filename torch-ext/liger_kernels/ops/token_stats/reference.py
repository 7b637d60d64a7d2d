"""A token's statistics in PyTorch.

With z the scaled and capped logits and p = softmax(z), the columns are the constants below. A token whose label is
negative is not read: its numbers and its gradient are 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._shared.outputs import at_least_fp32

LOG_PROB = 0  # log p of the label
LSE = 1  # log-sum-exp of z
LSE_SQUARED = 2
ENTROPY = 3  # on request
TOTAL = 4  # on request: the sum of z, with class weights if there are any
TOP = 5  # max(z). The kernel alone gives this and the next, and neither has a gradient.
LOG_SUM = 6  # LSE - max(z)
ARGMAX = 7  # on request, without a gradient
COLUMNS = 8


class StatsOptions(NamedTuple):
    scale: float = 1.0  #: applied before the soft cap
    softcap: float = 0.0  #: 0 for none
    entropy: bool = False
    total: bool = False
    argmax: bool = False


def zero_stats(tokens: Tensor) -> Tensor:
    """For each row of `tokens`."""
    return tokens.new_zeros((tokens.shape[0], COLUMNS), dtype=torch.float32)


def scaled_and_capped(logits: Tensor, options: StatsOptions) -> Tensor:
    z = logits * options.scale
    return options.softcap * torch.tanh(z / options.softcap) if options.softcap else z


def reference(logits: Tensor, labels: Tensor, class_weight: Tensor | None, options: StatsOptions) -> Tensor:
    live = labels[:, None] >= 0
    z = scaled_and_capped(logits.to(at_least_fp32(logits.dtype)).where(live, 0), options)
    log_p, lse = z.log_softmax(-1), z.logsumexp(-1)
    columns = [torch.zeros_like(lse)] * COLUMNS
    columns[LOG_PROB] = log_p.gather(1, labels.clamp(min=0).long()[:, None])[:, 0]
    columns[LSE] = lse
    columns[LSE_SQUARED] = lse.clamp(-1e19, 1e19).square()
    if options.entropy:
        columns[ENTROPY] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    if options.total:
        columns[TOTAL] = (z if class_weight is None else z * class_weight).sum(-1)
    if options.argmax:
        columns[ARGMAX] = z.argmax(-1).to(z.dtype)
    return torch.stack(columns, -1).where(live, 0)
