"""Next-token cross entropy with the arguments of transformers' `loss_function`."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_shape
from ..ops._shared.outputs import at_least_fp32
from . import wrapped
from .arguments import renamed
from .cross_entropy import CrossEntropyOptions, FusedOptions, Loss, Targets, head_loss, logits_loss
from .labels import check_integers
from .shards import local_logits, local_model

#: The keyword by which a patched model gives the count of labels that it has checked on the host.
N_LIVE = "_liger_n_live"


def _check_labels(name: str, labels: Tensor, tokens: Sequence[int], *, is_shifted_here: bool) -> None:
    """Either may come flattened, or with more axes of size 1. transformers takes any shape, even a transposed one."""
    check_integers(name, labels)
    if labels.shape == tokens:
        return
    given, wanted = ([size for size in shape if size != 1] for shape in (labels.shape, tokens))
    fits = math.prod(given) == math.prod(wanted) and (given == wanted or min(len(given), len(wanted)) <= 1)
    if not fits or (is_shifted_here and labels.shape[-1:] in ((), (1,))):  # a column would be shifted away
        check_shape(tokens, **{name: labels})


def LigerForCausalLMLoss(
    logits: Tensor | None,
    labels: Tensor | None,
    vocab_size: int | None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    hidden_states: Tensor | None = None,
    lm_head_weight: Tensor | None = None,
    lm_head_bias: Tensor | None = None,
    **kwargs: Any,
) -> Loss:
    """The loss from `hidden_states` and the head's parameters if they are given, and else from `logits`.

    Each position predicts the next label, or its own one in `shift_labels`. The sum is divided by
    `num_items_in_batch`, by default the number of labels. Of `kwargs`, `final_logit_softcapping`, `logit_scale` and
    the options of `liger_fused_linear_cross_entropy` take effect; transformers passes others, which are not for us.
    """
    source = logits if hidden_states is None else hidden_states
    if source is None or (hidden_states is None) != (lm_head_weight is None):
        raise ValueError("hidden_states and lm_head_weight must be given together, or else logits")
    if isinstance(ignore_index, Tensor) and not ignore_index.is_floating_point():
        ignore_index = int(ignore_index)
    names = {"target": "labels" if shift_labels is None else "shift_labels"}
    if lm_head_weight is None:
        source, shard = local_logits(source, kwargs.get("shards"))
    else:
        bias = kwargs.get("bias") if lm_head_bias is None else lm_head_bias
        source, lm_head_weight, bias, shard = local_model(source, lm_head_weight, bias, kwargs.get("shards"))
    if shift_labels is None:
        if labels is None:
            raise TypeError("labels must be a tensor of integers, unless shift_labels is given")
        _check_labels("labels", labels, source.shape[:-1], is_shifted_here=True)
        shift_labels = F.pad(labels.long(), (0, 1), value=ignore_index)[..., 1:]
    else:
        _check_labels("shift_labels", shift_labels, source.shape[:-1], is_shifted_here=False)
    classes = shard.words(source.shape[-1] if lm_head_weight is None else lm_head_weight.shape[0])
    if vocab_size is not None and vocab_size != classes:
        raise ValueError(f"vocab_size is {vocab_size}, but there are {classes} logits for each token")
    flat, target = source.flatten(0, -2), shift_labels.flatten().to(source.device)

    given: dict[str, Any] = {"ignore_index": ignore_index, "softcap": kwargs.get("final_logit_softcapping")}
    given.update({name: kwargs[name] for name in CrossEntropyOptions._fields if kwargs.get(name) is not None})
    if num_items_in_batch is not None and given.setdefault("reduction", "sum") != "sum":
        raise ValueError(f"reduction must be 'sum' with num_items_in_batch, not {given['reduction']!r}")
    if isinstance(num_items_in_batch, Tensor):
        if num_items_in_batch.numel() != 1:
            raise ValueError(f"num_items_in_batch must be one number, not shape {tuple(num_items_in_batch.shape)}")
        num_items_in_batch = num_items_in_batch.to(source.device).reshape(())
    options = CrossEntropyOptions(**given)
    targets = Targets(
        target, class_weight=kwargs.get("ce_weight"), divisor=num_items_in_batch, n_live=kwargs.get(N_LIVE)
    )

    if lm_head_weight is None:
        return renamed(names, logits_loss, flat, targets, options, at_least_fp32(flat.dtype), shard)
    fused = FusedOptions(**{name: kwargs[name] for name in FusedOptions._fields if name in kwargs})
    if not wrapped.is_wrapped():
        return renamed(names, head_loss, flat, lm_head_weight, bias, targets, options, fused, shard)
    if shard.group:
        raise ValueError("a wrapper around liger_fused_linear_cross_entropy cannot take effect with a sharded head")
    return renamed(names, wrapped.head_loss, flat, lm_head_weight, bias, targets, options, fused)
