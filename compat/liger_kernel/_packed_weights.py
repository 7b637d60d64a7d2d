"""`liger_kernel.ops.experimental.mm_int8int2`: ternary weights, several to a byte, in PyTorch's ops.

The rows are cut into `8 // bits` equal parts, and the first part takes a byte's lowest bits. A weight is stored plus 1.
"""

import torch

from liger_kernels._runtime import ceil_div

#: An int8 times a 2-bit weight is at most 256, so fp32 holds a sum of this many exactly.
_EXACT_TERMS = 2**16


def _shifts(bits: int) -> range:
    if bits not in (1, 2, 4, 8):
        raise ValueError(f"bits must be 1, 2, 4 or 8, not {bits}")
    return range(0, 8, bits)


def _check_dtype(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")


def pack_weights(intweights: torch.Tensor, bits: int = 2) -> torch.Tensor:
    """Rows that are missing from the last parts unpack as -1."""
    shifts, largest = _shifts(bits), 2**bits - 2
    weights = intweights.to(torch.int64)
    if ((weights != intweights) | (weights < -1) | (weights > largest)).any():
        raise ValueError(f"intweights must hold whole numbers from -1 to {largest}")
    n_rows = ceil_div(len(weights), len(shifts))
    packed = weights.new_zeros((n_rows, *weights.shape[1:]), dtype=torch.uint8)
    for shift, part in zip(shifts, weights.split(n_rows), strict=False):
        packed[: len(part)] |= (part + 1).to(torch.uint8) << shift
    return packed


def unpack_weights(packed: torch.Tensor, bits: int = 2) -> torch.Tensor:
    """The weights in int32."""
    _check_dtype("packed", packed, torch.uint8)
    codes = torch.cat([(packed >> shift) & (2**bits - 1) for shift in _shifts(bits)])
    return codes.to(torch.int32) - 1


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ unpack_weights(b)`, exactly and in int32. It multiplies in fp32, since GPUs have no matmul of int32."""
    _check_dtype("a", a, torch.int8)
    _check_dtype("b", b, torch.uint8)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != 4 * len(b):
        raise ValueError(f"a and b must be (M, K) and (K / 4, N), not {tuple(a.shape)} and {tuple(b.shape)}")
    product = a.new_zeros((len(a), b.shape[1]), dtype=torch.int32)
    with torch.autocast(a.device.type, enabled=False):
        for columns, rows in zip(a.split(_EXACT_TERMS, dim=1), unpack_weights(b).split(_EXACT_TERMS), strict=True):
            product += (columns.float() @ rows.float()).to(torch.int32)
    return product
