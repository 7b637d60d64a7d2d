"""A function of each token, computed a shard of the tokens at a time, and again in the backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _runtime as rt
from . import glu
from ._tiles import Maybe
from .sublayers import Linears, gated_mlp


def square_shards(x: Tensor) -> int:
    """The fewest shards of at most as many tokens as x is wide."""
    return max(1, rt.ceil_div(x.shape[-2], x.shape[-1] or 1))


def _split(x: Tensor, shards: int) -> tuple[Tensor, ...]:
    return x.split([(x.shape[-2] + i) // shards for i in range(shards)], -2)


def in_shards(function: Callable[[Tensor], Tensor], x: Tensor, shards: int) -> Tensor:
    """Keeps only x, which is (..., tokens, width). `function` runs `shards` times, however few the tokens."""
    if shards == 1:
        return checkpoint(function, x, use_reentrant=False)
    return torch.cat([checkpoint(function, part, use_reentrant=False) for part in _split(x, shards)], -2)


class _ShardedMLP(torch.autograd.Function):
    """The matmuls add each shard to the weights' gradients, where autograd would take three more passes over them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, shards: int, *linears: Any) -> Tensor:
        ctx.save_for_backward(x, *linears)
        ctx.options = activation, shards
        return torch.cat([gated_mlp(part, linears, activation) for part in _split(x, shards)])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("a tiled MLP")
        (x, *linears), (activation, shards), wanted = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        sums: list[Any] = [torch.zeros_like(t) if w else None for t, w in zip(linears, wanted[3:], strict=True)]
        dx = x.new_empty(x.shape if wanted[0] else (0, 0))

        def shard(x: Tensor, dy: Tensor, dx: Tensor) -> None:
            gate, up = F.linear(x, *linears[:2]), F.linear(x, *linears[2:4])
            d_gate, d_up, product = glu.backward_in_place(gate, up, torch.mm(dy, linears[4]), activation)
            for i, gradient, source in ((0, d_gate, x), (2, d_up, x), (4, dy, product)):
                if sums[i] is not None:
                    sums[i].addmm_(gradient.T, source)
                if sums[i + 1] is not None:
                    sums[i + 1] += gradient.sum(0)
            if wanted[0]:
                torch.mm(d_gate, linears[0], out=dx).addmm_(d_up, linears[2])

        with torch.autocast(x.device.type, enabled=False):
            for parts in zip(_split(x, shards), _split(dy, shards), _split(dx, shards), strict=True):
                shard(*parts)
        return dx if wanted[0] else None, None, None, *sums


def sharded_mlp(x: Tensor, linears: Linears, activation: str, shards: int) -> Maybe:
    """`in_shards` of `gated_mlp` for (tokens, width), or None where the kernels or a single dtype will not do."""
    if rt.route(x, *linears) != rt.AUTOGRAD or rt.autocast_dtype(x.device):
        return None
    return rt.apply(_ShardedMLP, x, activation, shards, *linears)
