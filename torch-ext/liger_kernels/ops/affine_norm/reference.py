"""Modulated RMSNorm and DyT in PyTorch. The scale is the first's modulation, and the second's alpha."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._shared.outputs import at_least_fp32
from .._shared.split_rows import Parameters
from ..norm.reference import Rounding, rms_normalized


class AffineOptions(NamedTuple):
    tanh: bool  #: DyT, which has none of the other options
    eps: float = 0.0
    weight_offset: float = 0.0
    rounding: Rounding = "gemma"


def reference(x: Tensor, parameters: Parameters, options: AffineOptions) -> Tensor:
    weight, bias, scale = parameters
    assert scale is not None
    y = x.to(at_least_fp32(x.dtype))
    if options.tanh:
        y = torch.tanh(scale * y)
    else:
        n_samples, width = math.prod(scale.shape[:-1]), x.shape[-1]
        y = rms_normalized(y.reshape(n_samples, math.prod(x.shape[:-1]) // max(n_samples, 1), width), options.eps)
        y = (y.to(x.dtype) if options.rounding == "llama" else y) * (1 + scale.reshape(n_samples, 1, width).to(y.dtype))
        bias = None if bias is None else bias.reshape(n_samples, 1, width)
    if weight is not None:
        y = y * (weight.to(y.dtype) + options.weight_offset)
    return (y if bias is None else y + bias).reshape(x.shape).to(x.dtype)
