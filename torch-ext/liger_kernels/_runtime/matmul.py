"""Summing matmuls in place, also into a wider dtype, which only some backends do in one call."""

from functools import cache

import torch
from torch import Tensor

_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads() and not torch.version.hip
_SLAB_ELEMENTS = 2**23


@cache
def _sums_into_fp32(device: torch.device) -> bool:
    return _HAS_OUT_DTYPE and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False, scale: float = 1) -> None:
    """`total += scale * a @ b`, or `total = scale * a @ b`, where total's dtype may differ from that of a and b."""
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype and scale == 1:
        torch.mm(a, b, out=total) if overwrite else total.addmm_(a, b)
    elif total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta, alpha=scale)
    elif total.dtype == torch.float32 and _sums_into_fp32(total.device):
        torch.addmm(total, a, b, beta=beta, alpha=scale, out_dtype=torch.float32, out=total)
    else:
        rows = max(1, _SLAB_ELEMENTS // max(1, total.shape[1]))
        for slab, part in zip(total.split(rows), a.split(rows), strict=True):
            product = b.new_empty(slab.shape)
            add_product(product, part, b, overwrite=True, scale=scale)
            slab.copy_(product) if overwrite else slab.add_(product)
