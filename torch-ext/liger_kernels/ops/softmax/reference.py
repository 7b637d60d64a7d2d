"""Softmax and sparsemax in PyTorch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._shared.outputs import at_least_fp32


class SoftmaxOptions(NamedTuple):
    sparse: bool = False
    #: Row i of each square matrix sees the columns up to i. One that sees only -inf, as padding does, gives zeros.
    causal: bool = False
    rows_above: int = 0  #: of zeros on top of each causal result, as a convolution over the queries wants them


def _sparsemax(z: Tensor) -> Tensor:
    z = z - z.detach().amax(-1, keepdim=True)
    ordered, ranks = z.detach().clamp(min=-2).sort(descending=True).values, z.new_ones(z.shape[-1]).cumsum(0)
    dropped = z < ordered.masked_fill(ordered * ranks <= ordered.cumsum(-1) - 1, 0).amin(-1, keepdim=True)
    threshold = (z.masked_fill(dropped, 0).sum(-1, keepdim=True) - 1) / (~dropped).sum(-1, keepdim=True)
    return (z - threshold).masked_fill(dropped, 0).clamp(min=0)


def reference(x: Tensor, options: SoftmaxOptions) -> Tensor:
    z = x.to(at_least_fp32(x.dtype))
    if options.causal:
        z = z.masked_fill(x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        sees_nothing = (z == -math.inf).all(-1, keepdim=True)
        z = z.masked_fill(sees_nothing, 0)
    y = (_sparsemax(z) if options.sparse and x.numel() else z.softmax(-1)).to(x.dtype)
    return F.pad(y.masked_fill(sees_nothing, 0), (0, 0, options.rows_above, 0)) if options.causal else y
