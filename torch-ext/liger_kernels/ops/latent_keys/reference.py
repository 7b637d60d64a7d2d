"""Latent attention's keys and values in PyTorch."""

import torch
from torch import Tensor

from ... import _runtime as rt
from ..rope.reference import Pair


def check(kv: rt.TensorLike, shared: rt.TensorLike, value_size: int) -> None:
    rt.check_floats(kv=kv, shared=shared)
    if len(kv.shape) != 4:
        raise ValueError(f"kv must be (batch, tokens, heads, size), not {tuple(kv.shape)}")
    if len(shared.shape) != 3 or shared.shape[:2] != kv.shape[:2]:
        raise ValueError(f"shared must be ({kv.shape[0]}, {kv.shape[1]}, size), not {tuple(shared.shape)}")
    if not rt.is_integer(value_size) or not 0 <= value_size <= kv.shape[-1]:
        raise ValueError(f"value_size must be a count of at most kv's {kv.shape[-1]} channels, not {value_size!r}")


def reference(kv: Tensor, shared: Tensor, value_size: int) -> Pair:
    own, values = kv.split([kv.shape[-1] - value_size, value_size], -1)
    for_each_head = shared[:, :, None].expand(-1, -1, kv.shape[2], -1)
    return torch.cat((own, for_each_head.to(kv.dtype)), -1), values.contiguous()
