"""Matmuls as they differ between devices.

Only some backends sum in place or into a wider dtype without copying whole matrices, and few have a grouped matmul.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .device import KIB, Chip, chip
from .plan import MAX_GPU_GRID, Tiles, ceil_pow2

_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads() and not torch.version.hip
_SLAB_ELEMENTS = 2**23
_NPU_SLAB_ELEMENTS = 2**25  # there every layer's matmuls go by slabs, so these must be large enough to run well


@cache
def _adds_in_place(device: torch.device, dtype: torch.dtype) -> bool:
    """An NPU's `addmm_` would make fp32 copies of a whole 16-bit matrix and of the product."""
    return device.type != "npu" or dtype.itemsize > 2


@cache
def _sums_into_fp32(device: torch.device) -> bool:
    return _HAS_OUT_DTYPE and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _slab_rows(device: torch.device, width: int) -> int:
    """A power of two, which suits any matmul's tiles."""
    elements = _NPU_SLAB_ELEMENTS if device.type == "npu" else _SLAB_ELEMENTS
    return ceil_pow2(elements // max(1, width) // 2 + 1)


def _add_by_slabs(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool, scale: float) -> None:
    """The product is made apart, a few rows at a time. An NPU also copies those rows of an `a` that is transposed."""
    is_copied = total.device.type == "npu" and not a.is_contiguous()
    rows = _slab_rows(total.device, max(b.shape) if is_copied else b.shape[1])
    buffer = b.new_empty(min(rows, len(total)), b.shape[1])
    for slab, part in zip(total.split(rows), a.split(rows), strict=True):
        product = buffer[: len(slab)]
        add_product(product, part, b, overwrite=True, scale=scale)
        slab.copy_(product) if overwrite else slab.add_(product)


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False, scale: float = 1) -> None:
    """`total += scale * a @ b`, or `total = scale * a @ b`, where total's dtype may differ from that of a and b."""
    beta, dtype = 0 if overwrite else 1, total.dtype
    if dtype == a.dtype and (overwrite or _adds_in_place(total.device, dtype)):
        if scale == 1:
            torch.mm(a, b, out=total) if overwrite else total.addmm_(a, b)
        else:
            total.addmm_(a, b, beta=beta, alpha=scale)
    elif dtype == torch.float32 and _sums_into_fp32(total.device):
        torch.addmm(total, a, b, beta=beta, alpha=scale, out_dtype=torch.float32, out=total)
    else:
        _add_by_slabs(total, a, b, overwrite=overwrite, scale=scale)


def has_wide_product(device: torch.device) -> bool:
    """Whether to use `wide_product`. Other accelerators would have to run the matmul itself in fp32."""
    return (device.type == "cpu" or _sums_into_fp32(device)) and chip(device).backend != "npu"


def wide_product(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """`a @ b` of 16-bit matrices into fp32, without rounding it to 16 bits on the way."""
    if _sums_into_fp32(out.device):
        add_product(out, a, b, overwrite=True)
        return
    wide, columns = a.float(), _slab_rows(out.device, len(b))
    for slab, part in zip(out.split(columns, 1), b.split(columns, 1), strict=True):
        torch.mm(wide, part.float(), out=slab)


def wide_sum(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """`x.sum(axis, dtype=dtype)`, for which an NPU would first cast all of x."""
    if x.device.type != "npu" or x.dtype == dtype or not x.numel():
        return x.sum(axis, dtype=dtype)
    slabs = x.split(_slab_rows(x.device, x.numel() // x.shape[axis]), axis)
    return torch.stack([slab.sum(axis, dtype=dtype) for slab in slabs]).sum(0)


def row_alignment(device: torch.device) -> int:
    """In elements, for a matrix that we lay out. An NPU's matmul would copy one whose rows have gaps between them."""
    return 1 if device.type == "npu" else 64


@cache
def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's `grouped_mm` is one kernel here. Elsewhere it waits for the device, and loops over the groups."""
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16:
        return False
    return hasattr(torch.nn.functional, "grouped_mm") and torch.cuda.get_device_capability(device)[0] in (9, 10)


def dot_precision(x: Tensor) -> str:
    """For `tl.dot` of tiles of x: TF32 only where torch's own matmuls are allowed it."""
    if x.dtype != torch.float32 or x.device.type != "cuda" or torch.version.hip:
        return "ieee"
    settings = torch.backends.cuda.matmul
    allowed = settings.fp32_precision == "tf32" if hasattr(settings, "fp32_precision") else settings.allow_tf32
    return "tf32" if allowed else "ieee"


class MatmulTiles(NamedTuple):
    rows: int
    cols: int
    inner: int
    launch: Tiles


def plan_matmul(chip: Chip, dtype: torch.dtype, *, rows: int = 2**31, inner: int = 2**31, cols: int) -> MatmulTiles:
    """Tiles for (rows, inner) @ (inner, cols). A size that is left out is known only to the device."""
    if chip.backend == "npu":  # a tile of the result passes through the Unified Buffer, in fp32
        height = width = depth = 64 if chip.buffer >= 128 * KIB else 32
    elif dtype.itemsize == 2:  # on an H200, 256 columns take a sixth less time than 128
        height, width, depth = 128, 256 if chip.buffer >= 144 * KIB else 128, 64
    else:
        height, width, depth = 64, 64, 32
    sizes = (rows, height), (cols, width), (inner, depth)
    rows, cols, inner = (min(most, max(16, ceil_pow2(n))) for n, most in sizes)
    if chip.backend == "npu":  # it has a cube core for every two vector cores
        return MatmulTiles(rows, cols, inner, Tiles(rows, cols, programs=chip.cores // 2))
    stages = max(1, min(3, chip.buffer // ((rows + cols) * inner * dtype.itemsize)))
    warps = 8 if rows * cols > 128 * 128 else 4
    return MatmulTiles(rows, cols, inner, Tiles(rows, cols, programs=MAX_GPU_GRID, warps=warps, stages=stages))
