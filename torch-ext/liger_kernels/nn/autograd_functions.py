"""Liger-Kernel's autograd Functions, as far as callers use them: `apply`, with its arguments in its order.

The ops bring their own autograd, so these are plain classes. `row_mode`, `BLOCK_SIZE` and `m_tiles_per_cluster` are
hints on tiling, which the planner has no need of.
"""

import torch
from torch import Tensor

from .._runtime import check_number
from ..losses.cross_entropy import liger_cross_entropy, liger_fused_linear_cross_entropy
from ..losses.log_probs import linear_log_probs
from ..ops.glu.op import swiglu
from ..ops.rope.op import liger_llama4_text_rotary_pos_emb, liger_multimodal_rotary_pos_emb
from .causal_lm import Results, unpack_cross_entropy_result
from .functional import (
    liger_fused_add_rms_norm,
    liger_geglu,
    liger_layer_norm,
    liger_rms_norm,
    liger_swiglu,
    refuse_backends,
)
from .rotary import Pair, liger_rotary_pos_emb

__all__ = [
    "LigerCrossEntropyFunction",
    "LigerFusedAddRMSNormFunction",
    "LigerFusedGateUpSiLUMulFunction",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearScaledCrossEntropyFunction",
    "LigerGELUMulFunction",
    "LigerLayerNormFunction",
    "LigerLlama4RopeFunction",
    "LigerQwen2VLMRopeFunction",
    "LigerRMSNormFunction",
    "LigerRopeFunction",
    "LigerSiLUMulFunction",
]


class LigerRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Tensor:
        return liger_rms_norm(X, W, eps, offset, casting_mode)


class LigerFusedAddRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        R: Tensor,
        W: Tensor,
        eps: float,
        offset: float = 0.0,
        casting_mode: str = "llama",
        in_place: bool = False,
    ) -> Pair:
        return liger_fused_add_rms_norm(X, R, W, eps, offset, casting_mode)


class LigerLayerNormFunction:
    apply = staticmethod(liger_layer_norm)


class LigerRopeFunction:
    apply = staticmethod(liger_rotary_pos_emb)


class LigerQwen2VLMRopeFunction:
    apply = staticmethod(liger_multimodal_rotary_pos_emb)


class LigerLlama4RopeFunction:
    @staticmethod
    def apply(q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None) -> Pair:
        return liger_llama4_text_rotary_pos_emb(q, k, freqs_cis)


class LigerGELUMulFunction:
    apply = staticmethod(liger_geglu)


class LigerSiLUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
        check_number("gate_multiplier", gate_multiplier)
        check_number("down_multiplier", down_multiplier)
        y = liger_swiglu(a if gate_multiplier == 1 else a * gate_multiplier, b)
        return y if down_multiplier == 1 else y * down_multiplier


class LigerFusedGateUpSiLUMulFunction:
    @staticmethod
    def apply(y: Tensor, in_place: bool = False) -> Tensor:
        return swiglu(y)


class LigerCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> Results:
        result = liger_cross_entropy(
            _input,
            target,
            weight,
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
            loss_dtype=loss_dtype,
        )
        return unpack_cross_entropy_result(result)


class LigerFusedLinearCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        ce_impl: None = None,
        ce_mode: None = None,
        chunk_mem_const: int | None = None,
    ) -> Results:
        refuse_backends(ce_impl=ce_impl, ce_mode=ce_mode)
        result = liger_fused_linear_cross_entropy(
            _input,
            weight,
            target,
            bias,
            ce_weight=ce_weight,
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
            accum_dtype=accum_dtype,
            use_token_scaling=use_token_scaling,
            chunk_mem_const=chunk_mem_const,
        )
        return unpack_cross_entropy_result(result)


def _selected_logits(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dtype != torch.int64:
        raise TypeError("selected_token_ids must be a tensor of int64")
    if ids.dim() != 1 and ids.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(f"selected_token_ids must be (K,) or (tokens, K), not {tuple(ids.shape)}")
    if ((ids < 0) | (ids >= len(weight))).any():
        raise ValueError(f"selected_token_ids must lie in [0, {len(weight)})")
    return (hidden @ weight[ids].T if ids.dim() == 1 else (weight[ids] @ hidden[..., None])[..., 0]).float()


class LigerFusedLinearScaledCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        temperature: float = 1.0,
        ignore_index: int = -100,
        m_tiles_per_cluster: int = 1,
        return_entropy: bool = False,
        selected_token_ids: Tensor | None = None,
        accum_dtype: torch.dtype | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Each token's loss in fp32; then, if asked for, its entropy and the log-probabilities of the selected ids."""
        found = linear_log_probs(
            _input,
            weight,
            target,
            temperature=temperature,
            ignore_index=ignore_index,
            return_entropy=return_entropy,
            accum_dtype=accum_dtype,
        )
        results = [-found.log_probs] if found.entropy is None else [-found.log_probs, found.entropy]
        if selected_token_ids is not None:
            selected = _selected_logits(_input, weight, selected_token_ids) / temperature - found.logsumexp[..., None]
            results.append(selected.masked_fill((target == ignore_index)[..., None], 0))
        return results[0] if len(results) == 1 else tuple(results)
