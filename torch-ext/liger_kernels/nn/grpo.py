"""GRPO with Liger-Kernel's signatures. `inplace` is a permission that is never used: the logits stay as they are."""

from torch import Tensor

from ..losses.grpo import GrpoOptions, Rollout, fused_selective_log_softmax, liger_fused_linear_grpo, loss_from_logits
from ..losses.shards import Shards
from ..ops.lm_head.objective import MAX_BYTES, LossAndMetrics
from .losses import Configured

__all__ = [
    "GrpoLossFunction",
    "LigerFusedLinearGRPOFunction",
    "LigerFusedLinearGRPOLoss",
    "fused_selective_log_softmax",
    "liger_fused_linear_grpo",
    "triton_grpo_loss",
]


class LigerFusedLinearGRPOLoss(Configured):
    """`liger_fused_linear_grpo` as a module."""

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())
        GrpoOptions(**{name: getattr(self, name) for name in GrpoOptions._fields}).check()

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> LossAndMetrics:
        return liger_fused_linear_grpo(
            _input,
            lin_weight,
            selected_token_ids,
            attention_mask,
            advantages,
            bias,
            ref_per_token_logps,
            old_per_token_logps,
            ref_input,
            ref_weight,
            ref_bias,
            vllm_is_ratio=vllm_is_ratio,
            num_items_in_batch=num_items_in_batch,
            **self._options(),
        )


class LigerFusedLinearGRPOFunction:
    apply = staticmethod(liger_fused_linear_grpo)


class GrpoLossFunction:
    @staticmethod
    def apply(
        logits: Tensor,
        old_logp: Tensor | None,
        ref_logp: Tensor | None,
        completion_ids: Tensor,
        advantages: Tensor,
        completion_mask: Tensor | None,
        temperature: float,
        beta: float,
        eps_low: float,
        eps_high: float,
        inplace: bool,
        loss_type: str = "grpo",
        max_completion_length: int | None = None,
        reduce: bool = True,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        vllm_is_ratio: Tensor | None = None,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        phi_seq: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        """The loss, the KL or None, and what is clipped. `phi_seq` gives VESPO's weight for each sequence."""
        options = GrpoOptions(
            loss_type=loss_type,
            importance_sampling_level=importance_sampling_level,
            beta=beta,
            epsilon_low=eps_low,
            epsilon_high=eps_high,
            delta=delta,
            max_completion_length=max_completion_length,
            use_bias_correction_kl=use_bias_correction_kl,
            sapo_temperature_pos=sapo_temperature_pos,
            sapo_temperature_neg=sapo_temperature_neg,
        )
        rollout = Rollout(
            ids=completion_ids,
            mask=completion_mask,
            advantages=advantages,
            old_log_probs=old_logp,
            ref_log_probs=ref_logp,
            vllm_is_ratio=vllm_is_ratio,
            phi_seq=phi_seq,
        )
        return tuple(
            loss_from_logits(
                logits, rollout, options, temperature=temperature, reduce=reduce, num_items_in_batch=num_items_in_batch
            )
        )


def triton_grpo_loss(
    logits: Tensor,
    old_logp: Tensor | None,
    ref_logp: Tensor | None,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
    inplace: bool = True,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    reduce: bool = False,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    num_items_in_batch: Tensor | int | None = None,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> tuple[Tensor | None, ...] | tuple[Tensor, list[Tensor]]:
    """GRPO from (batch, tokens + 1, vocabulary) logits, of which the last position is not used.

    It gives each token's loss, KL (or None) and whether it is clipped; with `reduce`, the loss and a list of metrics.
    """
    options = GrpoOptions(
        loss_type=loss_type,
        importance_sampling_level=importance_sampling_level,
        beta=beta,
        epsilon_low=eps_low,
        epsilon_high=eps_high,
        delta=delta,
        max_completion_length=max_completion_length,
        use_bias_correction_kl=use_bias_correction_kl,
        sapo_temperature_pos=sapo_temperature_pos,
        sapo_temperature_neg=sapo_temperature_neg,
        vespo_k_pos=vespo_k_pos,
        vespo_lambda_pos=vespo_lambda_pos,
        vespo_k_neg=vespo_k_neg,
        vespo_lambda_neg=vespo_lambda_neg,
    )
    rollout = Rollout(
        ids=completion_ids,
        mask=completion_mask,
        advantages=advantages,
        old_log_probs=old_logp,
        ref_log_probs=ref_logp,
        vllm_is_ratio=vllm_is_ratio,
    )
    loss, kl, clipped = loss_from_logits(
        logits, rollout, options, temperature=temperature, reduce=reduce, num_items_in_batch=num_items_in_batch
    )
    if not reduce:
        return loss, kl, clipped
    return loss, [clipped] if kl is None else [kl, clipped]
