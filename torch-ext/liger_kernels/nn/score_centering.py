"""Score centring under Liger-Kernel's names. `fused_linear_score_centering` describes the arguments."""

import functools
from typing import Any

from torch import Tensor

from ..losses.score_centering import CenteringOptions, ISCorrection, fused_linear_score_centering
from ..ops.lm_head.objective import MAX_BYTES
from .losses import Configured

__all__ = [
    "ISCorrection",
    "LigerFusedLinearScoreCenteringFunction",
    "LigerFusedLinearScoreCenteringLoss",
    "fused_linear_score_centering",
    "liger_fused_linear_score_centering",
]

liger_fused_linear_score_centering = fused_linear_score_centering


class LigerFusedLinearScoreCenteringLoss(Configured):
    def __init__(
        self,
        score_center: bool = True,
        correction: ISCorrection | None = None,
        temperature: float = 1.0,
        eps: float = 1e-6,
        chunk_size: int | None = None,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        super().__init__(locals())
        CenteringOptions(score_center, correction, temperature, eps, chunk_size).check()

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return fused_linear_score_centering(
            _input,
            lin_weight,
            selected_token_ids,
            attention_mask,
            advantages,
            sampler_token_logps,
            sampler_topk_ids,
            sampler_topk_logps,
            bias,
            num_items_in_batch=num_items_in_batch,
            **self._options(),
        )


class LigerFusedLinearScoreCenteringFunction:
    @staticmethod
    @functools.wraps(fused_linear_score_centering, assigned=())  # for its signature
    def apply(*arguments: Any, **named: Any) -> tuple[Tensor, ...]:
        """The loss, then `entropy`, `kl_head` and `frac_masked`."""
        loss, metrics = fused_linear_score_centering(*arguments, **named)
        return loss, *metrics.values()
