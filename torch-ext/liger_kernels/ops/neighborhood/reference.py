"""Neighbourhood attention in PyTorch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._shared.outputs import at_least_fp32


class Neighborhood(NamedTuple):
    taps: int  #: an odd number of tokens, with the query's own in the middle
    step: int  #: the distance between them
    scale: float


def reference(q: Tensor, k: Tensor, v: Tensor, window: Neighborhood) -> Tensor:
    n_tokens, reach = q.shape[2], window.taps // 2 * window.step

    def at_each_tap(x: Tensor, outside: float = 0.0) -> list[Tensor]:
        x = F.pad(x.to(at_least_fp32(q.dtype)), (0, 0, reach, reach), value=outside)
        return [x.narrow(-2, tap * window.step, n_tokens) for tap in range(window.taps)]

    scores = torch.stack([(q * near).sum(-1, keepdim=True) for near in at_each_tap(k)]) * window.scale
    weights = (scores + torch.stack(at_each_tap(q.new_zeros(1, 1, n_tokens, 1), -math.inf))).softmax(0)
    return sum((w * near for w, near in zip(weights, at_each_tap(v), strict=True)), torch.zeros_like(q)).to(q.dtype)
