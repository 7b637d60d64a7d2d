"""The routing in PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32

#: The kernels count in fp32, since Ascend's vector unit is slow with integers.
MOST_ROWS = 2**24 - 2


class Placement(NamedTuple):
    """Where the choices lie among the rows. Those of one expert keep their order.

    A choice that is none of the experts, such as another rank's, has no row: its place is the number of rows. As many
    rows are left over after the last expert's. Nothing may be read from those, since nothing need be written there.
    """

    places: Tensor  #: (tokens, choices), in int64
    ends: Tensor  #: where each expert's rows end, in int32


def check(choices: rt.TensorLike) -> None:
    n_rows = choices.shape[0] * choices.shape[1]
    if n_rows > MOST_ROWS:
        raise ValueError(f"the tokens may have at most {MOST_ROWS} choices of experts in all, not {n_rows}")


def sort(choices: Tensor, n_experts: int) -> Placement:
    ids = choices.flatten().long()
    is_expert = (ids >= 0) & (ids < n_experts)
    sorted_ids, order = rt.sort_ids(ids.where(is_expert, n_experts), n_experts)
    numbers = torch.arange(max(len(ids), n_experts), device=ids.device)
    places = torch.empty_like(order).scatter_(0, order, numbers[: len(ids)]).where(is_expert, len(ids))
    return Placement(places.view(choices.shape), rt.ends_of(numbers[:n_experts], sorted_ids, n_experts))


def spread(x: Tensor, places: Tensor) -> Tensor:
    wide = x.to(at_least_fp32(x.dtype))  # for the sum in its backward
    rows = wide.new_zeros((places.numel() + 1, x.shape[1]))
    return rows.index_put((places,), wide[:, None].expand(-1, places.shape[1], -1))[:-1].to(x.dtype)


def combine(rows: Tensor, places: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, 1))[places].sum(1)
