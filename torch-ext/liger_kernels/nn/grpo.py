"""GRPO with Liger-Kernel's signatures. `inplace` is a permission that is never used: the logits stay as they are."""

from typing import Any

from torch import Tensor

from ..losses.grpo import Recipe, fused_selective_log_softmax, liger_fused_linear_grpo, logits_loss
from ..ops._tiles import Maybe
from ..ops.linear_objective import MAX_BYTES
from .losses import Configured

__all__ = [
    "GrpoLossFunction", "LigerFusedLinearGRPOFunction", "LigerFusedLinearGRPOLoss", "fused_selective_log_softmax",
    "liger_fused_linear_grpo", "triton_grpo_loss",
]  # fmt: skip


class LigerFusedLinearGRPOLoss(Configured):
    """`liger_fused_linear_grpo` as a module."""

    def __init__(
        self, beta: float = 0.04, compiled: bool = True, use_ref_model: bool = True, chunk_size: int = 1,
        epsilon_low: float = 0.2, epsilon_high: float = 0.2, loss_type: str = "dapo",
        max_completion_length: int | None = None, importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05, temperature: float = 1.0,
        delta: float | None = None, use_bias_correction_kl: bool = False, vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
        *, max_bytes: int = MAX_BYTES,
    ) -> None:  # fmt: skip
        super().__init__(locals())
        Recipe(*(getattr(self, name) for name in Recipe._fields)).check()

    def forward(
        self, _input: Tensor, lin_weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor,
        advantages: Tensor, bias: Maybe = None, ref_per_token_logps: Maybe = None, old_per_token_logps: Maybe = None,
        ref_input: Maybe = None, ref_weight: Maybe = None, ref_bias: Maybe = None, vllm_is_ratio: Maybe = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:  # fmt: skip
        return liger_fused_linear_grpo(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, bias, ref_per_token_logps,
            old_per_token_logps, ref_input, ref_weight, ref_bias, vllm_is_ratio=vllm_is_ratio,
            num_items_in_batch=num_items_in_batch, **self._options(),
        )  # fmt: skip


class LigerFusedLinearGRPOFunction:
    apply = staticmethod(liger_fused_linear_grpo)


class GrpoLossFunction:
    @staticmethod
    def apply(
        logits: Tensor, old_logp: Maybe, ref_logp: Maybe, completion_ids: Tensor, advantages: Tensor,
        completion_mask: Maybe, temperature: float, beta: float, eps_low: float, eps_high: float, inplace: bool,
        loss_type: str = "grpo", max_completion_length: int | None = None, reduce: bool = True,
        importance_sampling_level: str = "token", sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05,
        vllm_is_ratio: Maybe = None, delta: float | None = None, use_bias_correction_kl: bool = False,
        num_items_in_batch: Tensor | int | None = None, phi_seq: Maybe = None,
    ) -> tuple[Any, ...]:  # fmt: skip
        """The loss, the KL or None, and what is clipped. `phi_seq` gives VESPO's weight for each sequence."""
        recipe = Recipe(
            loss_type, importance_sampling_level, beta, eps_low, eps_high, delta, max_completion_length,
            use_bias_correction_kl, sapo_temperature_pos, sapo_temperature_neg,
        )  # fmt: skip
        batch = logits, old_logp, ref_logp, completion_ids, advantages, completion_mask
        return logits_loss(recipe, *batch, temperature, reduce, vllm_is_ratio, num_items_in_batch, phi_seq)


def triton_grpo_loss(
    logits: Tensor, old_logp: Maybe, ref_logp: Maybe, completion_ids: Tensor, advantages: Tensor,
    completion_mask: Maybe = None, temperature: float = 0.9, beta: float = 0.04, eps_low: float = 0.2,
    eps_high: float = 0.4, inplace: bool = True, loss_type: str = "dapo", max_completion_length: int | None = None,
    importance_sampling_level: str = "token", reduce: bool = False, sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05, vllm_is_ratio: Maybe = None, delta: float | None = None,
    use_bias_correction_kl: bool = False, num_items_in_batch: Tensor | int | None = None, vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
) -> tuple[Any, ...]:  # fmt: skip
    """GRPO from (batch, tokens + 1, vocabulary) logits, of which the last position is not used.

    It gives each token's loss, KL (or None) and whether it is clipped; with `reduce`, the loss and a list of metrics.
    """
    recipe = Recipe(
        loss_type, importance_sampling_level, beta, eps_low, eps_high, delta, max_completion_length,
        use_bias_correction_kl, sapo_temperature_pos, sapo_temperature_neg,
        vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg,
    )  # fmt: skip
    batch = logits, old_logp, ref_logp, completion_ids, advantages, completion_mask
    loss, *metrics = logits_loss(recipe, *batch, temperature, reduce, vllm_is_ratio, num_items_in_batch)
    return (loss, [metric for metric in metrics if metric is not None]) if reduce else (loss, *metrics)
