"""Each token's cross entropy over sharded logits, with Megatron's kinds of label smoothing beside PyTorch's."""

from typing import NamedTuple

from torch import Tensor

from .._runtime import check_choice, check_floats, check_number, wide_sum
from ..ops.token_stats.op import token_stats
from ..ops.token_stats.reference import LOG_PROB, LSE, TOTAL, StatsOptions
from .arguments import renamed
from .labels import checked_labels
from .shards import Shards, local_logits

_NAMES = {"input": "vocab_parallel_logits", "shards": "tp_group"}


class Smoothing(NamedTuple):
    amount: float
    formula: str  #: "pytorch" spreads the amount over all words, and "megatron" over all but the label
    mode: str  #: "global" means the whole vocabulary's words, and "partition" each rank's own, as Megatron has it

    def check(self) -> None:
        check_number("label_smoothing", self.amount)
        if not 0 <= self.amount < 1:
            raise ValueError(f"label_smoothing must be in [0, 1), not {self.amount}")
        check_choice(("pytorch", "megatron"), label_smoothing_formula=self.formula)
        check_choice(("global", "partition"), label_smoothing_mode=self.mode)


def vocab_parallel_losses(
    logits: Tensor, target: Tensor, shards: Shards, ignore_index: int, smoothing: Smoothing
) -> Tensor:
    """In fp32, from (sequence, batch, words) logits, which stay as they are. On a GPU the host never waits."""
    smoothing.check()
    check_floats(vocab_parallel_logits=logits)
    if logits.dim() != 3:
        raise ValueError(f"vocab_parallel_logits must be 3-D, (sequence, batch, words), not {tuple(logits.shape)}")
    own, shard = renamed(_NAMES, local_logits, logits, shards)
    vocabulary, rows = shard.words(own.shape[-1]), own.flatten(0, 1)
    labels, _ = renamed(
        _NAMES, checked_labels, target, own, vocabulary=vocabulary, ignore_index=ignore_index, shard=shard
    )
    stats = token_stats(rows, labels, StatsOptions(total=smoothing.amount > 0), shard=shard)
    losses = -stats[:, LOG_PROB]
    if smoothing.amount:
        words, total = vocabulary, stats[:, TOTAL]
        if smoothing.mode == "partition" and shard.ranks > 1:  # this rank's sum has the gradient of all ranks' sum
            own_total = wide_sum(rows.detach(), 1, total.dtype).where(labels >= 0, 0)
            words, total = rows.shape[1], own_total + (total - total.detach())
        amount = smoothing.amount * (words / max(1, words - 1) if smoothing.formula == "megatron" else 1)
        if words:  # a rank with only padding has none to spread it over
            losses = (1 - amount) * losses + amount * (stats[:, LSE] - total / words)
    return losses.view(target.shape)
