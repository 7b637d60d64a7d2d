"""Summing matmuls in place, also into a wider dtype, which only some backends do in one call."""

from functools import cache

import torch
from torch import Tensor

from .plan import ceil_pow2

_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads() and not torch.version.hip
_SLAB_ELEMENTS = 2**25


@cache
def _adds_in_place(device: torch.device, dtype: torch.dtype) -> bool:
    """An NPU's `addmm_` would make fp32 copies of a whole 16-bit matrix and of the product."""
    return device.type != "npu" or dtype.itemsize > 2


@cache
def _sums_into_fp32(device: torch.device) -> bool:
    return _HAS_OUT_DTYPE and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _add_by_slabs(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool, scale: float) -> None:
    """The product is made apart, for a few rows at a time: a power of two, which suits any matmul's tiles."""
    rows = ceil_pow2(_SLAB_ELEMENTS // max(1, total.shape[1]) // 2 + 1)
    for slab, part in zip(total.split(rows), a.split(rows), strict=True):
        product = b.new_empty(slab.shape)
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
