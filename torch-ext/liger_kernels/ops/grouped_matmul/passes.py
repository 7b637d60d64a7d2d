"""The grouped matmuls: torch's where it has a kernel for them, and ours where it would wait for the device.

A weight is (groups, inputs, outputs), with either of the last two axes innermost. `ends` is where each group's rows
end, in int32. Rows after the last group are neither read nor written, and `all_rows` says that there are none.
"""

import torch.nn.functional as F
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from ..._runtime.matmul import dot_precision, has_grouped_mm, plan_matmul
from .kernels import grouped_gemm_kernel, grouped_gemm_weight_kernel
from .reference import check

_NARROWEST_FOR_TORCH = 64  # its tiles are 128 wide or more, so an adapter would fill little of one


def _suits_torch(rows: Layout, n_groups: int, outputs: int) -> bool:
    sides = rows.width, outputs
    fits = rows.n_rows > 0 and n_groups < 1024 and all(n % 8 == 0 and n >= _NARROWEST_FOR_TORCH for n in sides)
    return fits and has_grouped_mm(rows.device, rows.dtype)


def _aligned(matrix: Tensor) -> Tensor:
    """torch's kernel needs that, and a view into a flat buffer of parameters may start anywhere."""
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


@rt.planned
def _plan_product(rows: Layout, weight: Layout, n_groups: int, add: bool, precision: str) -> rt.Launch | None:
    """None for a product that is torch's."""
    check(rows, weight, n_groups)
    _, inputs, outputs = weight.shape
    if not add and _suits_torch(rows, n_groups, outputs):
        return None
    tiles = plan_matmul(rt.chip(rows.device), rows.dtype, inner=inputs, cols=outputs)
    n_bands = rows.n_rows // tiles.rows + n_groups
    return rt.Launch(
        grouped_gemm_kernel,
        rows.device,
        tiles.launch,
        programs=tiles.launch.grid(n_bands * rt.ceil_div(outputs, tiles.cols)),
        n_bands=n_bands,
        GROUPS=n_groups,
        BISECTIONS=(n_groups - 1).bit_length(),
        INPUTS=inputs,
        OUTPUTS=outputs,
        OUTPUTS_FIRST=weight.strides[2] != 1 and outputs > 1,
        ADD=add,
        PRECISION=precision,
        M=tiles.rows,
        N=tiles.cols,
        K=tiles.inner,
        STAGES=tiles.launch.stages,
    )


def _empty_product(rows: Tensor, weight: Tensor, **_: object) -> Tensor:
    return rows.new_empty((rows.shape[0], weight.shape[2]))


@rt.op_pass("grouped_matmul", outputs=_empty_product)
def product(rows: Tensor, weight: Tensor, ends: Tensor, all_rows: bool, add_to: Tensor | None = None) -> Tensor:
    """Each group's rows times its matrix. `add_to` is contiguous, takes the sum, and is not for compiled code."""
    rows = rows.contiguous()
    if not (weight.is_contiguous() or weight.mT.is_contiguous()):
        weight = weight.contiguous()
    launch = _plan_product(layout(rows), layout(weight), len(ends), add_to is not None, dot_precision(rows))
    if launch is None:
        return F.grouped_mm(_aligned(rows), _aligned(weight), offs=ends)
    output = _empty_product(rows, weight) if add_to is None else add_to
    launch(rows, weight, ends, output)
    return output


@rt.planned
def _plan_weight_grad(rows: Layout, outputs: int, n_groups: int, precision: str) -> rt.Launch | None:
    if _suits_torch(rows, n_groups, outputs):
        return None
    tiles = plan_matmul(rt.chip(rows.device), rows.dtype, rows=rows.width, cols=outputs)
    return rt.Launch(
        grouped_gemm_weight_kernel,
        rows.device,
        tiles.launch,
        programs=tiles.launch.grid(n_groups * rt.ceil_div(rows.width, tiles.rows) * rt.ceil_div(outputs, tiles.cols)),
        GROUPS=n_groups,
        INPUTS=rows.width,
        OUTPUTS=outputs,
        PRECISION=precision,
        M=tiles.rows,
        N=tiles.cols,
        K=tiles.inner,
        STAGES=tiles.launch.stages,
    )


def _empty_weight(rows: Tensor, dy: Tensor, ends: Tensor, **_: object) -> Tensor:
    return rows.new_empty((ends.shape[0], rows.shape[1], dy.shape[1]))


@rt.op_pass("grouped_matmul_weight_grad", outputs=_empty_weight)
def weight_grad(rows: Tensor, dy: Tensor, ends: Tensor, all_rows: bool) -> Tensor:
    """Each group's `rows.T @ dy`, which is zeros for a group without rows."""
    rows, dy = rows.contiguous(), dy.contiguous()
    launch = _plan_weight_grad(layout(rows), dy.shape[1], len(ends), dot_precision(rows))
    if launch is None:
        return F.grouped_mm(_aligned(rows).t(), _aligned(dy), offs=ends)
    grad = _empty_weight(rows, dy, ends)
    launch(rows, dy, ends, grad)
    return grad


def grad_like(weight: Tensor, rows: Tensor, dy: Tensor, ends: Tensor, all_rows: bool) -> Tensor:
    """`weight_grad` with the weight's order in memory, so that autograd need not copy it."""
    if weight.stride(2) == 1:
        return weight_grad(rows, dy, ends, all_rows)
    return weight_grad(dy, rows, ends, all_rows).mT


def sums(rows: Tensor, ends: Tensor, all_rows: bool) -> Tensor:
    """Of each group's rows, as a product with ones. Those are as wide as the narrowest tile of any backend."""
    return weight_grad(rows.new_ones((rows.shape[0], 16)), rows, ends, all_rows)[:, 0].contiguous()
