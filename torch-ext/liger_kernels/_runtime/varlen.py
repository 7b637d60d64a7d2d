"""Attention over sequences that lie one after another, where the device has a kernel for that."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import private
from .device import autocast_dtype


class AttentionOptions(NamedTuple):
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  #: how many tokens one sees, itself included
    causal: bool = True


@cache
def has_varlen_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """torch has it in the FlashAttention that it ships for NVIDIA's GPUs."""
    if device.type != "cuda" or torch.version.hip or dtype not in (torch.bfloat16, torch.float16):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _fits_kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """torch's own check, which also heeds `sdpa_kernel`. It would pad a head to a multiple of 8, and the kernel not."""
    call = torch.backends.cuda.SDPAParams(q, k, v, None, dropout, True, True)
    return q.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, options: AttentionOptions
) -> Tensor | None:
    """From (1, heads, tokens, size) to (1, tokens, heads, size), or None for a call that the kernel does not take."""
    if dtype := autocast_dtype(q.device):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not _fits_kernel(q, k, v, options.dropout):
        return None
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    return private.flash_attention(q, k, v, bounds, longest, **options._asdict()).unsqueeze(0)
