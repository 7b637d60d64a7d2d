"""The next-token loss with Liger-Kernel's arguments. The package's top level has it with those of transformers."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_shape
from ..losses.cross_entropy import CrossEntropyOutput, liger_fused_linear_cross_entropy

__all__ = ["LigerForCausalLMLoss", "unpack_cross_entropy_result"]

#: loss, z_loss, token_accuracy, predicted_tokens
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_OPTIONS = frozenset(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def unpack_cross_entropy_result(result: Any) -> Results:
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
) -> Any:
    """The fused loss of each position's next label, or of its own one in `shift_labels`, over `num_items_in_batch`.

    Of `kwargs`, the options of `liger_fused_linear_cross_entropy` take effect; models pass others, which are not ours.
    """
    if hidden_states.shape[-1] != hidden_size:
        raise ValueError(f"hidden_size is {hidden_size}, but hidden_states is {hidden_states.shape[-1]} wide")
    if shift_labels is None:
        if labels is None:
            raise ValueError("labels or shift_labels must be given")
        if hidden_states.dim() > 2:
            check_shape(hidden_states.shape[:-1], labels=labels)
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    result = liger_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size),
        lm_head_weight,
        shift_labels.flatten().to(hidden_states.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        softcap=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **{name: value for name, value in kwargs.items() if name in _OPTIONS},
    )
    loss, z_loss, accuracy, predicted = unpack_cross_entropy_result(result)
    if num_items_in_batch is not None:
        count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        loss, z_loss = loss / count, None if z_loss is None else z_loss / count
    if return_token_accuracy or return_predicted_tokens:
        return CrossEntropyOutput(loss, z_loss, accuracy, predicted)
    return loss
