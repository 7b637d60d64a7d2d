"""Sorting and counting ids. An NPU would leave integers to its slow AI CPU, so there they travel as fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

_MOST_IDS = 2**20  # beyond it, a histogram's fp32 arithmetic might miss an id's bin
_MOST_COUNTED = 2**24


class SortedIds(NamedTuple):
    ids: Tensor  #: those outside the range may have become -1 and `n_ids`
    places: Tensor  #: where each was. Equal ones keep their order.


def _travel_as_floats(ids: Tensor, n_ids: int) -> bool:
    return ids.device.type == "npu" and n_ids <= _MOST_IDS and 0 < ids.shape[-1] <= _MOST_COUNTED


def sort_ids(ids: Tensor, n_ids: int) -> SortedIds:
    """Along the last axis, for ids of which only those in [0, n_ids) have to be told apart."""
    if not _travel_as_floats(ids, n_ids):
        return SortedIds(*ids.sort(stable=True))
    floats, places = ids.float().clamp(-1, n_ids).sort(stable=True)
    return SortedIds(floats.to(ids.dtype), places)


def ends_of(wanted: Tensor, sorted_ids: Tensor, n_ids: int) -> Tensor:
    """In int32: where each of the wanted ids ends in a row of `sort_ids`. They are from that row, or in the range."""
    if not _travel_as_floats(sorted_ids, n_ids):
        return torch.searchsorted(sorted_ids, wanted, right=True, out_int32=True)
    counts = torch.histc(sorted_ids.float(), bins=n_ids + 2, min=-1.5, max=n_ids + 0.5)
    return counts.cumsum(0).int().index_select(0, wanted + 1)


def positions(flags: Tensor, count: int) -> Tensor:
    """Where the `count` true ones of a row of flags are. `nonzero` would wait for the device to count them again."""
    if flags.device.type == "npu":
        return flags.logical_not().float().sort(stable=True).indices[:count]
    return (torch.nonzero_static(flags, size=count) if flags.device.type == "cuda" else flags.nonzero())[:, 0]
