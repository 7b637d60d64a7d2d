"""A token's statistics in PyTorch.

With z the scaled and capped logits and p = softmax(z), the columns are the constants below. A token whose label is
negative is not read: its numbers and its gradient are 0.

Where the vocabulary is sharded, each rank finds a token's *partials* over its own words. `combined` makes the
statistics from those of all ranks, for the kernel too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._shared.outputs import at_least_fp32
from .shards import WHOLE, Shard, gathered

LOG_PROB = 0  # log p of the label
LSE = 1  # log-sum-exp of z
LSE_SQUARED = 2
ENTROPY = 3  # on request
TOTAL = 4  # on request: the sum of z, with class weights if there are any
TOP = 5  # max(z). The kernel alone gives this and the next, and neither has a gradient.
LOG_SUM = 6  # LSE - max(z)
ARGMAX = 7  # on request, without a gradient
COLUMNS = 8

# The partials have TOTAL, TOP and ARGMAX of the rank's own words, and these, with e = exp(z - TOP):
TARGET = 0  # z of the label, or 0 if another rank has it
REST = 1  # the sum of e, without the label
MOMENT = 3  # for the entropy: the sum of e * (z - TOP), without the label
LEAST = torch.finfo(torch.float32).min  # TOP of a rank without words. It is finite, so that -inf - TOP is not NaN.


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


def combined(partials: Tensor, options: StatsOptions) -> Tensor:
    """(tokens, COLUMNS) from (ranks, tokens, COLUMNS). Every rank gets the same bits, and zeros give zeros."""
    tops, rests = partials[..., TOP], partials[..., REST]
    top = tops.amax(0)
    shifts, gap = tops - top, partials[..., TARGET].sum(0) - top
    shrinks = shifts.exp()
    rest = (shrinks * rests).sum(0)
    log_sum = (gap.expm1() + rest).log1p()  # a label that is all but certain has no gap, so the rest keeps its digits
    lse = top + log_sum
    columns = [torch.zeros_like(lse)] * COLUMNS
    columns[LOG_PROB], columns[LSE], columns[LSE_SQUARED] = gap - log_sum, lse, lse.clamp(-1e19, 1e19).square()
    columns[TOP], columns[LOG_SUM] = top, log_sum
    if options.entropy:  # the floors keep 0 * -inf out
        moment = (shrinks * (partials[..., MOMENT] + rests * shifts.clamp(min=-1e4))).sum(0)
        columns[ENTROPY] = log_sum - (moment + gap.exp() * gap.clamp(min=-1e4)) * (-log_sum).exp()
    if options.total:
        columns[TOTAL] = partials[..., TOTAL].sum(0)
    if options.argmax:
        columns[ARGMAX] = partials[..., ARGMAX].masked_fill(shifts < 0, torch.inf).amin(0)
    return torch.stack(columns, -1)


def _partials(z: Tensor, labels: Tensor, class_weight: Tensor | None, options: StatsOptions, first: int) -> Tensor:
    is_label = torch.arange(first, first + z.shape[1], device=z.device) == labels[:, None]
    top, best = F.pad(z.detach(), (0, 1), value=LEAST).max(-1)
    below = z - top[:, None]
    e = below.exp().masked_fill(is_label, 0)
    columns = [torch.zeros_like(top)] * COLUMNS
    columns[TARGET], columns[REST] = z.where(is_label, 0).sum(-1), e.sum(-1)
    columns[TOP], columns[ARGMAX] = top, (first + best).to(z.dtype)
    if options.entropy:
        columns[MOMENT] = (e * below.clamp(min=-1e4)).sum(-1)
    if options.total:
        columns[TOTAL] = (z if class_weight is None else z * class_weight).sum(-1)
    return torch.stack(columns, -1)


def reference(
    logits: Tensor, labels: Tensor, class_weight: Tensor | None, options: StatsOptions, shard: Shard = WHOLE
) -> Tensor:
    live = labels[:, None] >= 0
    z = scaled_and_capped(logits.to(at_least_fp32(logits.dtype)).where(live, 0), options)
    if shard.group:
        partials = _partials(z, labels, class_weight, options, shard.first).where(live, 0)
        return combined(gathered(partials, shard), options)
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
