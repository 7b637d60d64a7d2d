"""Summing matmuls into a wider dtype, which only some backends do in one call."""

import torch
from torch import Tensor

_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.addmm.overloads() and not torch.version.hip
_SLAB_ELEMENTS = 2**23


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False) -> None:
    """`total += a @ b`, or `total = a @ b`, where total's dtype may differ from that of a and b."""
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype:
        torch.mm(a, b, out=total) if overwrite else total.addmm_(a, b)
    elif (
        _HAS_OUT_DTYPE
        and total.is_cuda
        and total.dtype == torch.float32
        and torch.cuda.get_device_capability(a.device) >= (8, 0)
    ):
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    else:
        rows = max(1, _SLAB_ELEMENTS // max(1, total.shape[1]))
        for slab, part in zip(total.split(rows), a.split(rows), strict=True):
            product = torch.mm(part, b, out=b.new_empty(slab.shape))
            slab.copy_(product) if overwrite else slab.add_(product)
