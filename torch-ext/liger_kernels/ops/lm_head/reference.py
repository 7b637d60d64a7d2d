"""A head's statistics in PyTorch, with a checkpoint around each chunk of tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._runtime.private import in_transform
from .._shared.outputs import at_least_fp32
from ..token_stats import reference as token_stats
from ..token_stats.reference import StatsOptions
from ..token_stats.shards import Shard
from .chunks import Linear, Memory, chunk_length

Result = TypeVar("Result")


class Head(NamedTuple):
    """A head, its input and its labels."""

    linear: Linear
    labels: Tensor  #: in int32, with -1 for a token that is ignored
    shard: Shard  #: which words the weight, the bias and the class weights have
    kept: Tensor | None = None  #: the positions of the tokens that are worth computing, or None for all
    class_weight: Tensor | None = None

    @property
    def columns(self) -> int:
        """The logits of a token for which a chunk is sized."""
        return self.shard.widest or len(self.linear.weight)


def n_kept(labels: Tensor, kept: Tensor | None) -> int:
    return len(labels if kept is None else kept)


def only_kept(head: Head, kept: Tensor) -> Head:
    hidden, weight, bias = head.linear
    return Head(Linear(hidden[kept], weight, bias), head.labels[kept], head.shard, class_weight=head.class_weight)


def among_all_tokens(rows: Tensor, kept: Tensor, n_tokens: int) -> Tensor:
    """The kept tokens' rows, with zeros for the others."""
    return rows.new_zeros((n_tokens, *rows.shape[1:])).index_copy(0, kept, rows)


def logits_function(weight: Tensor, bias: Tensor | None, accum_dtype: torch.dtype | None) -> Callable[[Tensor], Tensor]:
    """The head for one chunk after another. Autograd sums their gradients in the dtypes that it is widened to here."""
    weight = weight.to(torch.promote_types(weight.dtype, accum_dtype or weight.dtype))
    bias = None if bias is None else bias.to(at_least_fp32(bias.dtype))
    return lambda hidden: F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))


def for_each_chunk(
    function: Callable[..., Result], per_token: Sequence[Tensor], *, token_bytes: int, max_bytes: int
) -> list[Result]:
    length = chunk_length(len(per_token[0]), token_bytes, max_bytes)
    chunks = zip(*[tensor.split(length) for tensor in per_token], strict=True)
    if in_transform():  # torch.func refuses checkpoints
        return [function(*chunk) for chunk in chunks]
    return [checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]


def stats_bytes(head: Head) -> int:
    """For a token: PyTorch holds about eight fp32 copies of its logits."""
    return 8 * 4 * head.columns


def reference(head: Head, options: StatsOptions, memory: Memory) -> Tensor:
    if head.kept is not None:
        return among_all_tokens(reference(only_kept(head, head.kept), options, memory), head.kept, len(head.labels))
    linear = head.linear
    logits_of = logits_function(linear.weight, linear.bias, memory.accum_dtype)

    def chunk(hidden: Tensor, labels: Tensor) -> Tensor:
        return token_stats.reference(logits_of(hidden), labels, head.class_weight, options, head.shard)

    per_token = linear.hidden, head.labels
    return torch.cat(for_each_chunk(chunk, per_token, token_bytes=stats_bytes(head), max_bytes=memory.max_bytes))
