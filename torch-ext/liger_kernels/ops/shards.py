"""A function of each token, computed a shard of the tokens at a time, and again in the backward."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._runtime import ceil_div


def square_shards(x: Tensor) -> int:
    """The fewest shards of at most as many tokens as x is wide."""
    return max(1, ceil_div(x.shape[-2], x.shape[-1] or 1))


def in_shards(function: Callable[[Tensor], Tensor], x: Tensor, shards: int) -> Tensor:
    """Keeps only x, which is (..., tokens, width). `function` runs `shards` times, however few the tokens."""
    if shards == 1:
        return checkpoint(function, x, use_reentrant=False)
    parts = x.split([(x.shape[-2] + i) // shards for i in range(shards)], -2)
    return torch.cat([checkpoint(function, part, use_reentrant=False) for part in parts], -2)
