"""The causal convolution in PyTorch, and the checks of its arguments."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime as rt
from .._shared.activations import ACTIVATIONS
from .._shared.outputs import at_least_fp32

IDENTITY = "identity"


class ConvOptions(NamedTuple):
    activation: str  #: one of ACTIVATIONS, or IDENTITY
    dilation: int = 1
    channels_last: bool = False  #: how the result and x's gradient lie in memory. Their shape is always x's.


def check(x: rt.TensorLike, weight: rt.TensorLike, bias: rt.TensorLike | None) -> None:
    rt.require(weight=weight)
    rt.check_floats(x=x, weight=weight, bias=bias)
    if len(x.shape) != 3:
        raise ValueError(f"x must have shape (batch, channels, tokens), not {tuple(x.shape)}")
    channels = x.shape[1]
    if len(weight.shape) != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(f"weight must have shape ({channels}, width) with a width of 1 or more: {tuple(weight.shape)}")
    rt.check_shape((channels,), bias=bias)


def check_seq_idx(x: Tensor, seq_idx: Tensor) -> None:
    if not isinstance(seq_idx, Tensor) or seq_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"seq_idx must be a tensor of int32 or int64, not {getattr(seq_idx, 'dtype', type(seq_idx))}")
    if seq_idx.device != x.device:
        raise ValueError(f"seq_idx is on {seq_idx.device}, but x is on {x.device}")
    rt.check_shape((x.shape[0], x.shape[2]), seq_idx=seq_idx)


def check_state(x: rt.TensorLike, conv_state: rt.TensorLike, weight: rt.TensorLike) -> None:
    """For an x and a weight that have passed `check`."""
    rt.require(conv_state=conv_state)
    rt.check_floats(x=x, conv_state=conv_state)
    shape, least = tuple(conv_state.shape), weight.shape[1] - 1
    if len(shape) != 3 or shape[:2] != tuple(x.shape[:2]) or shape[2] < least:
        raise ValueError(f"conv_state must have shape ({x.shape[0]}, {x.shape[1]}, {least} or more), not {shape}")


def _delayed(values: Tensor, lag: int) -> Tensor:
    return F.pad(values, (lag, 0))[..., : values.shape[-1]]


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, options: ConvOptions) -> Tensor:
    wide, width = x.to(at_least_fp32(torch.promote_types(x.dtype, weight.dtype))), weight.shape[1]
    y = wide * weight[:, -1:]
    for tap in range(width - 1):
        lag = (width - 1 - tap) * options.dilation
        earlier = _delayed(wide, lag)
        if seq_idx is not None:
            earlier = torch.where((_delayed(seq_idx, lag) == seq_idx)[:, None], earlier, 0.0)
        y = y + earlier * weight[:, tap : tap + 1]
    if bias is not None:
        y = y + bias[:, None]
    return (y if options.activation == IDENTITY else ACTIVATIONS[options.activation](y)).to(x.dtype)
