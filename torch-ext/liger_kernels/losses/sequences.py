"""The inputs that the preference losses and GRPO share: batches of sequences, and a reference model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import autocast_dtype, check_floats, is_dtensor, wide_sum
from ..ops._shared.outputs import at_least_fp32
from ..ops.lm_head.chunks import Memory
from ..ops.lm_head.op import linear_stats
from ..ops.lm_head.reference import Head
from ..ops.token_stats.reference import LOG_PROB, StatsOptions
from .arguments import checked_linear, checked_memory, renamed
from .labels import pending_labels
from .shards import Model, Shards, local_model

_OF_REFERENCE = {"input": "ref_input", "weight": "ref_weight", "bias": "ref_bias"}


class Targets(NamedTuple):
    ids: Tensor  #: (batch, tokens)
    ignore_index: int


def policy_model(input: Tensor, weight: Tensor, bias: Tensor | None, shards: Shards) -> Model:
    return renamed({"input": "_input"}, local_model, input, weight, bias, shards)


def reference_model(
    input: Tensor | None, weight: Tensor | None, bias: Tensor | None, shards: Shards, policy: Model
) -> Model:
    if input is None or weight is None:
        check_floats(ref_input=input)
        raise ValueError("ref_weight must be given with ref_input")
    reference = renamed(_OF_REFERENCE, local_model, input, weight, bias, shards)
    ranks = reference.shard.ranks  # a whole head that passed for a shard would count each word once on every rank
    if ranks > 1 and not is_dtensor(weight) and reference.count_words() >= ranks * policy.count_words():
        raise ValueError(f"ref_weight must be sharded as weight is, but has {len(weight)} rows on each of the ranks")
    return reference


@torch.no_grad()
def own_logit_sums(model: Model) -> Tensor:
    """For each sequence, over this rank's words and all positions, also those whose logits are never computed."""
    input, weight, bias, _ = model
    dtype = at_least_fp32(input.dtype)
    sums = (wide_sum(input, 1, dtype) * wide_sum(weight, 0, dtype)).sum(1)
    return sums if bias is None else sums + input.shape[1] * bias.sum(dtype=dtype)


class PendingHead(NamedTuple):
    """What is queued before the wait keeps the device busy after it."""

    of_all_tokens: Head
    wait: Callable[[], Tensor | None]  #: raises for a bad label, and gives the head's `kept`

    def waited(self) -> Head:
        head = self.of_all_tokens
        return Head(head.linear, head.labels, head.shard, self.wait())


def _head(model: Model, targets: Targets, max_bytes: int) -> PendingHead:
    input, weight, bias, shard = model
    if isinstance(input, Tensor) and input.is_floating_point() and getattr(weight, "dtype", None) == torch.float32:
        if input.dtype != torch.float64 and autocast_dtype(input.device) is None:  # a head that is kept in fp32
            input = input.float()
    linear = checked_linear(input, weight, bias, shard)
    checked_memory(linear, max_bytes)
    labels, wait = pending_labels(
        targets.ids,
        input,
        vocabulary=shard.words(weight.shape[0]),
        ignore_index=targets.ignore_index,
        skip_ignored=True,
        shard=shard,
    )
    if input.dim() != 3:
        raise ValueError(f"input must have shape (batch, tokens, width), not {tuple(input.shape)}")
    return PendingHead(Head(linear, labels, shard, None), wait)


def pending_head(model: Model, targets: Targets, max_bytes: int, /, **names: str) -> PendingHead:
    """`names` are the caller's for the arguments of the cross entropy."""
    names = {"input": "_input", **names}
    head, wait = renamed(names, _head, model, targets, max_bytes)
    return PendingHead(head, wait=lambda: renamed(names, wait))


def sequence_head(model: Model, targets: Targets, max_bytes: int, /, **names: str) -> Head:
    """`pending_head`, waited for at once."""
    return pending_head(model, targets, max_bytes, **names).waited()


def reference_log_probs(model: Model, targets: Targets, options: StatsOptions, max_bytes: int) -> Tensor:
    input, ids = model.input, targets.ids
    if isinstance(input, Tensor) and (input.shape[:-1] != ids.shape or input.device != ids.device):
        raise ValueError(f"ref_input must hold {tuple(ids.shape)} tokens on {ids.device}, as _input does")
    with torch.no_grad():
        head = sequence_head(model, targets, max_bytes, **_OF_REFERENCE)
        stats = linear_stats(head, options, Memory(max_bytes))
    return stats.detach()[:, LOG_PROB].reshape(ids.shape)  # a traced graph forgets no_grad


def constant(name: str, value: object, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A tensor of one of these shapes, without a gradient, in the dtype of the log-probabilities that `like` gives."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not any(tuple(value.shape) == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(value.shape)}")
    if value.device != like.device and value.dim():
        raise ValueError(f"{name} is on {value.device}, not on {like.device}")
    return value.detach().to(like.device, at_least_fp32(like.dtype))
