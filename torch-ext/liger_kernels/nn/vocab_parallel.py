"""Liger-Kernel's losses for a vocabulary that is sharded evenly over `tp_group`. Targets are ids in the whole one."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._runtime import check_choice
from ..losses.arguments import renamed
from ..losses.log_probs import linear_log_probs
from ..losses.megatron import Smoothing, vocab_parallel_losses
from ..losses.shards import Shards

__all__ = [
    "LigerFusedLinearScaledCrossEntropyTPFunction",
    "LigerVocabParallelCEFunction",
    "LigerVocabParallelCrossEntropy",
    "liger_fused_linear_scaled_cross_entropy_tp",
]


class LigerVocabParallelCEFunction:
    @staticmethod
    def apply(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        tp_group: Shards,
        ignore_index: int,
        label_smoothing: float,
        label_smoothing_formula: str,
        label_smoothing_mode: str,
    ) -> Tensor:
        smoothing = Smoothing(label_smoothing, label_smoothing_formula, label_smoothing_mode)
        return vocab_parallel_losses(vocab_parallel_logits, target, tp_group, ignore_index, smoothing)


class LigerVocabParallelCrossEntropy(nn.Module):
    """Each token's loss in fp32, from (sequence, batch, words) logits. Without a `tp_group` they are whole.

    The formula "megatron" spreads the smoothing over all words but the label. The mode "partition" spreads it over each
    rank's own words, as Megatron does, so that the ranks' losses differ.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "none",
        label_smoothing_formula: str = "pytorch",
        label_smoothing_mode: str = "global",
    ) -> None:
        super().__init__()
        check_choice(("none",), reduction=reduction)
        self.ignore_index, self.label_smoothing, self.reduction = ignore_index, label_smoothing, reduction
        self.label_smoothing_formula, self.label_smoothing_mode = label_smoothing_formula, label_smoothing_mode
        self._smoothing().check()

    def _smoothing(self) -> Smoothing:
        return Smoothing(self.label_smoothing, self.label_smoothing_formula, self.label_smoothing_mode)

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: Shards = None) -> Tensor:
        return vocab_parallel_losses(vocab_parallel_logits, target, tp_group, self.ignore_index, self._smoothing())

    def extra_repr(self) -> str:
        names = "ignore_index", "label_smoothing", "reduction", "label_smoothing_formula", "label_smoothing_mode"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class LigerFusedLinearScaledCrossEntropyTPFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        tp_group: Shards,
        temperature: float = 1.0,
        ignore_index: int = -100,
        tiles_per_reduce: int = 1,
        return_entropy: bool = False,
        accum_dtype: torch.dtype | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Each token's loss in fp32, and its entropy if asked for. Here no `tp_group` means all the ranks.

        `tiles_per_reduce` is a hint on tiling, which a chunk's one collective call has no need of.
        """
        check_choice((1, 2, 4), tiles_per_reduce=tiles_per_reduce)
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("a loss over tp_group needs torch.distributed to be initialized")
        found = renamed(
            {"shards": "tp_group"},
            linear_log_probs,
            _input,
            weight,
            target,
            temperature=temperature,
            ignore_index=ignore_index,
            return_entropy=return_entropy,
            accum_dtype=accum_dtype,
            shards=dist.group.WORLD if tp_group is None else tp_group,
        )
        return -found.log_probs if found.entropy is None else (-found.log_probs, found.entropy)


def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    tp_group: Shards,
    temperature: float = 1.0,
    ignore_index: int = -100,
    tiles_per_reduce: int = 1,
    return_entropy: bool = False,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`LigerFusedLinearScaledCrossEntropyTPFunction` as a function."""
    return LigerFusedLinearScaledCrossEntropyTPFunction.apply(
        input, weight, target, tp_group, temperature, ignore_index, tiles_per_reduce, return_entropy, accum_dtype
    )
