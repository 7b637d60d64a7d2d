"""GroupNorm in PyTorch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._shared.outputs import at_least_fp32
from .._shared.split_rows import Parameters


class GroupOptions(NamedTuple):
    groups: int
    eps: float


def reference(x: Tensor, parameters: Parameters, options: GroupOptions) -> Tensor:
    channels = x.shape[1]
    grouped = x.to(at_least_fp32(x.dtype)).unflatten(1, (options.groups, channels // options.groups)).flatten(2)
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=options.eps).reshape(x.shape)
    per_channel = (channels, *[1] * (x.dim() - 2))
    if parameters.weight is not None:
        y = y * parameters.weight.reshape(per_channel).to(y.dtype)
    return (y if parameters.bias is None else y + parameters.bias.reshape(per_channel)).to(x.dtype)
