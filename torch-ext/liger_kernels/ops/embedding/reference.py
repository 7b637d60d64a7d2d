"""The embedding in PyTorch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Table(NamedTuple):
    n_rows: int
    padding_row: int = -1  #: which gets no gradient; -1 for none


def reference(weight: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
    return F.embedding(indices, weight, padding_idx)
