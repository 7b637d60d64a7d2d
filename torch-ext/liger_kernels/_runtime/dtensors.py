"""DTensors whose rows are shared out, as under sequence parallelism. An op on rows runs on each rank's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from .dispatch import why_reference

#: torch's class is slow to import, so it is imported only by who has been given one.
DTensor: TypeAlias = Any
MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


class RowShards(NamedTuple):
    """The way from an op's DTensors to this rank's plain tensors, and back. Neither way has a collective."""

    like: DTensor  #: the op's first input

    def local(self, rows: MaybeTensor) -> MaybeTensor:
        sharded: DTensor = rows
        return rows if rows is None else sharded.to_local()

    def replica(self, parameter: MaybeTensor) -> MaybeTensor:
        """Its gradient is a partial sum over the ranks that have other rows, as DTensor's own ops leave it."""
        from torch.distributed.tensor import Partial

        replicated: DTensor = parameter
        of_grad = [each if each.is_replicate() else Partial() for each in self.like.placements]
        return parameter if parameter is None else replicated.to_local(grad_placements=of_grad)

    def joined(self, result: Tensor) -> Tensor:
        """For a result with a row for each local one. The shards may be uneven, so it has to be told its shape."""
        like = self.like
        shape = like.shape if _cuts_rows(like) else torch.Size((*like.shape[:-1], result.shape[-1]))
        strides = torch.empty(shape, device="meta").stride()
        return type(like).from_local(
            result.contiguous(), like.device_mesh, like.placements, shape=shape, stride=strides
        )


def _cuts_rows(x: DTensor) -> bool:
    return any(not each.is_replicate() and each.dim in (-1, x.dim() - 1) for each in x.placements)


def row_shards(
    rows: Sequence[Tensor | None], parameters: Sequence[Tensor | None] = (), *, elementwise: bool = False
) -> RowShards | None:
    """None unless `rows` are DTensors that are sharded alike, and every rank has all of the `parameters`.

    Only an `elementwise` op takes a sharded last axis. All ranks get the same answer, since it reads no local size.
    """
    x: DTensor = rows[0]
    if not is_dtensor(x) or any(each.is_partial() for each in x.placements) or (_cuts_rows(x) and not elementwise):
        return None
    others: list[DTensor] = [tensor for tensor in rows[1:] if tensor is not None]
    replicas: list[DTensor] = [tensor for tensor in parameters if tensor is not None]
    if not all(is_dtensor(tensor) and tensor.device_mesh == x.device_mesh for tensor in others + replicas):
        return None
    are_alike = all(tensor.shape == x.shape and tensor.placements == x.placements for tensor in others)
    are_whole = all(each.is_replicate() for tensor in replicas for each in tensor.placements)
    return RowShards(x) if are_alike and are_whole else None


def why_reference_on_rows(
    rows: Sequence[Tensor | None], parameters: Sequence[Tensor | None] = (), *, elementwise: bool = False
) -> str | None:
    """`why_reference`, for an op that asks for `row_shards`."""
    tensors: Sequence[Any] = (*rows, *parameters)
    if type(rows[0]) is not Tensor and (shards := row_shards(rows, parameters, elementwise=elementwise)):
        tensors = [shards.local(tensor) for tensor in tensors]
    return why_reference(*tensors)
