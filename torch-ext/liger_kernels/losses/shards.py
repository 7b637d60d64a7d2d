"""From a head or logits that are sharded by vocabulary, as a DTensor or by hand, to one rank's plain tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist
from torch import Tensor

from .._runtime import ceil_div, check_count, check_floats, check_shape, is_dtensor
from ..ops.token_stats.shards import WHOLE, Shard, shared
from .arguments import refuse_sharded


class VocabShards(NamedTuple):
    """How the words are dealt out to a group's ranks: a run of them for each, in the order of the ranks.

    A DTensor knows its `group` and `sizes`, and takes only `vocab_size`.
    """

    group: "dist.ProcessGroup | None" = None
    sizes: Sequence[int] | None = None  #: the rows of each rank, with padding. By default all have as many.
    vocab_size: int | None = None  #: if the rows from this one on are padding, which is left out of the softmax


#: A bare group stands for `VocabShards(group)`.
Shards: TypeAlias = "VocabShards | dist.ProcessGroup | None"


class Model(NamedTuple):
    """A model's hidden states and its head, or this rank's words of it."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    shard: Shard = WHOLE

    def count_words(self) -> int:
        """Of all ranks. torch 2.7 could not compile a property."""
        return self.shard.words(self.weight.shape[0])


class Logits(NamedTuple):
    values: Tensor
    shard: Shard


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def is_sharded_along(tensor: Any, axis: int) -> bool:
    """Whether it is a DTensor on a mesh of one dimension, cut along that axis as `torch.chunk` cuts."""
    if not is_dtensor(tensor) or tensor.device_mesh.ndim != 1:
        return False
    (placement,) = tensor.placements
    return type(placement).__name__ == "Shard" and placement.dim % tensor.dim() == axis % tensor.dim()


def _as_record(shards: Shards) -> VocabShards:
    if shards is None or isinstance(shards, VocabShards):
        return shards or VocabShards()
    return VocabShards(shards)


def _of_dtensor(name: str, tensor: Any, axis: int, given: VocabShards) -> VocabShards:
    if not is_sharded_along(tensor, axis):
        raise ValueError(
            f"{name} is a DTensor with the placements {tensor.placements}, but a loss takes only one that is sharded "
            f"by vocabulary on a mesh of one dimension: redistribute it, or pass {name}.full_tensor()"
        )
    if given.group is not None or given.sizes is not None:
        raise ValueError(f"shards may give only vocab_size, since {name} is a DTensor and knows the rest")
    rows, ranks = tensor.shape[axis], tensor.device_mesh.size()
    most = ceil_div(rows, ranks)
    sizes = [max(0, min(most, rows - rank * most)) for rank in range(ranks)]
    return VocabShards(tensor.device_mesh.get_group(), sizes, given.vocab_size)


def _own_shard(name: str, rows: int, shards: VocabShards) -> tuple[Shard, int]:
    """And how many of this rank's `rows` are words. No rank is asked: the check of the labels compares their views."""
    group = shards.group
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"shards must be a process group of this rank, or a VocabShards with one, not {group!r}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    sizes = [rows] * ranks if shards.sizes is None else [check_count("shards.sizes", n, least=0) for n in shards.sizes]
    if len(sizes) != ranks or sizes[rank] != rows:
        raise ValueError(f"shards.sizes is {sizes}, but {name} has {rows} words on rank {rank} of {ranks}")
    vocabulary = sum(sizes) if shards.vocab_size is None else check_count("shards.vocab_size", shards.vocab_size)
    if vocabulary > sum(sizes):
        raise ValueError(f"shards.vocab_size is {vocabulary}, but {name} has only {sum(sizes)} words on all ranks")
    first, words = 0, []
    for size in sizes:
        words.append(max(0, min(size, vocabulary - first)))
        first += size
    shard = Shard(group.group_name, rank, ranks, first=sum(words[:rank]), widest=max(words), vocabulary=vocabulary)
    return shard, words[rank]


def _whole_hidden(input: Any, weight: Any) -> Tensor:
    """Hidden states that are sharded by sequence are gathered, and their gradient is summed and scattered at once."""
    from torch.distributed.tensor import Partial  # it is slow to import, and whoever has a DTensor has done so

    if not is_dtensor(weight) or input.device_mesh != weight.device_mesh:
        raise ValueError("input is a DTensor, so weight must be one on the same mesh: or pass input.full_tensor()")
    return input.full_tensor(grad_placements=[Partial()])


def local_model(input: Any, weight: Any, bias: Any, shards: Shards) -> Model:
    """The gradients find their way back: the whole one to `input` on every rank, and each rank's own to its shard."""
    if shards is None and not is_dtensor(weight):
        return Model(input, weight, bias, WHOLE)
    check_floats(weight=weight, bias=bias)
    check_floats(input=input)
    check_shape(weight.shape[:1], bias=bias)
    layout, hidden = _as_record(shards), _whole_hidden(input, weight) if is_dtensor(input) else None
    if is_dtensor(weight):
        layout = _of_dtensor("weight", weight, 0, layout)
        if bias is not None and not (is_sharded_along(bias, 0) and bias.device_mesh == weight.device_mesh):
            raise ValueError("bias must be a DTensor that is sharded as weight is")
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    refuse_sharded(bias=bias)
    shard, words = _own_shard("weight", weight.shape[0], layout)
    if words < weight.shape[0]:
        weight, bias = weight[:words], None if bias is None else bias[:words]
    return Model(shared(input, shard) if hidden is None else hidden, weight, bias, shard)


def local_logits(logits: Any, shards: Shards) -> Logits:
    if shards is None and not is_dtensor(logits):
        return Logits(logits, WHOLE)
    check_floats(input=logits)
    layout = _as_record(shards)
    if is_dtensor(logits):
        layout, logits = _of_dtensor("input", logits, -1, layout), logits.to_local()
    shard, words = _own_shard("input", logits.shape[-1], layout)
    return Logits(logits[..., :words] if words < logits.shape[-1] else logits, shard)
