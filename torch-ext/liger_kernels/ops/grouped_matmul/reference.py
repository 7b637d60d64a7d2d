"""The grouped matmul in PyTorch. Unless it is traced, it waits for the device, to learn where the groups end."""

import torch
from torch import Tensor

from ... import _runtime as rt


def check(rows: rt.TensorLike, weight: rt.TensorLike, n_groups: int) -> None:
    rt.check_floats(rows=rows, weight=weight)
    rt.check_shape((n_groups, rows.shape[1], weight.shape[-1]), weight=weight)
    if weight.dtype != rows.dtype:
        raise TypeError(f"weight must have the dtype of the rows, {rows.dtype}, not {weight.dtype}")


def _every_row_by_every_matrix(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """No shape depends on a value here, so a tracer's graph holds for other groups."""
    numbers = torch.arange(rows.shape[0], device=rows.device)[:, None]
    products = rows.new_zeros((rows.shape[0], weight.shape[2]))
    for matrix, end in zip(weight.unbind()[::-1], ends.unbind()[::-1], strict=True):
        products = torch.where(numbers < end, rows @ matrix, products)
    return products


def reference(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`weight` is (groups, inputs, outputs). Rows after the last group give zeros."""
    if rt.is_traced():
        return _every_row_by_every_matrix(rows, weight, ends)
    *groups, left_over = rows.tensor_split(ends.tolist())
    products = [group @ matrix for group, matrix in zip(groups, weight.unbind(), strict=True)]
    return torch.cat((*products, products[0].new_zeros((len(left_over), weight.shape[2]))))
