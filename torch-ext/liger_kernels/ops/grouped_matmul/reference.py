"""The grouped matmul in PyTorch. It waits for the device, to learn where the groups end."""

import torch
from torch import Tensor

from ... import _runtime as rt


def check(rows: rt.TensorLike, weight: rt.TensorLike, n_groups: int) -> None:
    rt.check_floats(rows=rows, weight=weight)
    rt.check_shape((n_groups, rows.shape[1], weight.shape[-1]), weight=weight)
    if weight.dtype != rows.dtype:
        raise TypeError(f"weight must have the dtype of the rows, {rows.dtype}, not {weight.dtype}")


def reference(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`weight` is (groups, inputs, outputs). Rows after the last group give zeros."""
    *groups, left_over = rows.tensor_split(ends.tolist())
    products = [group @ matrix for group, matrix in zip(groups, weight.unbind(), strict=True)]
    return torch.cat((*products, products[0].new_zeros((len(left_over), weight.shape[2]))))
