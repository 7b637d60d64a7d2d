"""The inputs that the preference losses and GRPO share: batches of sequences, and a reference model."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import autocast_dtype
from ..ops._tiles import Maybe
from ..ops.linear_stats import Head, linear_stats
from ..ops.token_stats import LOG_PROB, Options
from ._inputs import checked_head, renamed

#: A model's hidden states, and its head's weight and bias.
Model = tuple[Any, Any, Maybe]


def sequence_head(model: Model, target: Tensor, ignore_index: int, max_bytes: int, /, **names: str) -> Head:
    names, (input, weight, bias) = {"input": "_input", **names}, model
    if isinstance(input, Tensor) and input.is_floating_point() and getattr(weight, "dtype", None) == torch.float32:
        if input.dtype != torch.float64 and autocast_dtype(input.device) is None:  # a head that is kept in fp32
            input = input.float()
    head = renamed(names, checked_head, input, weight, target, bias, None, ignore_index, True, None, max_bytes)
    if input.dim() != 3:
        raise ValueError(f"{names['input']} must have shape (batch, tokens, width), not {tuple(input.shape)}")
    return head


def reference_log_probs(model: Model, target: Tensor, ignore_index: int, max_bytes: int, options: Options) -> Tensor:
    input = model[0]
    if isinstance(input, Tensor) and (input.shape[:-1] != target.shape or input.device != target.device):
        raise ValueError(f"ref_input must hold {tuple(target.shape)} tokens on {target.device}, as _input does")
    with torch.no_grad():
        head = sequence_head(
            model, target, ignore_index, max_bytes, input="ref_input", weight="ref_weight", bias="ref_bias"
        )
        return linear_stats(head, None, max_bytes, options)[:, LOG_PROB].reshape(target.shape)


def constant(name: str, value: Any, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A tensor of one of these shapes, without a gradient, in the dtype of the log-probabilities that `like` gives."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not any(tuple(value.shape) == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(value.shape)}")
    if value.device != like.device and value.dim():
        raise ValueError(f"{name} is on {value.device}, not on {like.device}")
    return value.detach().to(like.device, torch.promote_types(like.dtype, torch.float32))
