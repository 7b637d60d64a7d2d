"""The next-token loss with Liger-Kernel's arguments. The package's top level has it with those of transformers."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..losses import causal_lm
from ..losses.cross_entropy import CrossEntropyOutput, Loss, liger_fused_linear_cross_entropy

__all__ = ["LigerForCausalLMLoss", "fixed_fused_linear_cross_entropy", "unpack_cross_entropy_result"]

#: loss, z_loss, token_accuracy, predicted_tokens
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_OPTIONS = frozenset(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def unpack_cross_entropy_result(result: Loss) -> Results:
    """What any of the cross entropies returned, as four values with None for those not asked for."""
    if not isinstance(result, CrossEntropyOutput):
        result = CrossEntropyOutput(*result) if isinstance(result, tuple) else CrossEntropyOutput(result)
    return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Tensor | None,
    hidden_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Loss:
    """The fused loss of each position's next label, or of its own one in `shift_labels`, over `num_items_in_batch`.

    Of `kwargs`, the options of `liger_fused_linear_cross_entropy` take effect; models pass others, which are not ours.
    """
    if hidden_states.shape[-1] != hidden_size:
        raise ValueError(f"hidden_size is {hidden_size}, but hidden_states is {hidden_states.shape[-1]} wide")
    if shift_labels is None and labels is not None and hidden_states.dim() == 2:  # only the labels have sequences
        if labels.numel() != len(hidden_states):
            raise ValueError(f"labels must hold {len(hidden_states)} tokens, not {labels.numel()}")
        hidden_states = hidden_states.unflatten(0, labels.shape)
    options = {name: value for name, value in kwargs.items() if name in _OPTIONS}
    result = causal_lm.LigerForCausalLMLoss(
        logits=None,
        labels=labels,
        vocab_size=None,
        num_items_in_batch=num_items_in_batch,
        ignore_index=ignore_index,
        shift_labels=shift_labels,
        hidden_states=hidden_states,
        lm_head_weight=lm_head_weight,
        final_logit_softcapping=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **options,
    )
    return result if return_token_accuracy or return_predicted_tokens or isinstance(result, Tensor) else result.loss


def fixed_fused_linear_cross_entropy(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    target: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    final_logit_softcapping: float | None = None,
    accum_dtype: torch.dtype | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Loss:
    """`LigerForCausalLMLoss` for labels that are shifted already."""
    if unknown := sorted(kwargs.keys() - _OPTIONS):
        raise TypeError(f"fixed_fused_linear_cross_entropy() got an unexpected keyword argument {unknown[0]!r}")
    return LigerForCausalLMLoss(
        hidden_states,
        lm_head_weight,
        labels=None,
        hidden_size=hidden_states.shape[-1],
        num_items_in_batch=num_items_in_batch,
        ignore_index=ignore_index,
        shift_labels=target,
        final_logit_softcapping=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        accum_dtype=accum_dtype,
        **kwargs,
    )
