"""The convolution in PyTorch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    top: int  #: where the first tap lies, from its output
    left: int
    down: int  #: the distance between taps
    across: int
    out_height: int
    out_width: int


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    _, channels, height, width = x.shape
    tall, wide = weight.shape[2:]
    below = window.out_height + window.top + window.down * (tall - 1) - height
    right = window.out_width + window.left + window.across * (wide - 1) - width
    padded = F.pad(x.tril(), (-window.left, right, -window.top, below))
    return F.conv2d(padded, weight, bias, dilation=(window.down, window.across), groups=channels).tril()
