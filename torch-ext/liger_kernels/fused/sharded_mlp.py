"""A function of each token, computed a shard of the tokens at a time, and again in the backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _runtime as rt
from ..ops.glu.passes import backward_in_place
from .gated_mlp import MLP, gated_mlp
from .node import Node
from .projection import Dense, ParameterGrads

#: For a function that calls other ranks, which may have more or fewer tokens, and must make as many calls.
SHARDS_ON_EVERY_RANK = 8


def square_shards(x: Tensor) -> int:
    """The fewest shards of at most as many tokens as x is wide."""
    return max(1, rt.ceil_div(x.shape[-2], x.shape[-1] or 1))


def _split(x: Tensor, shards: int) -> tuple[Tensor, ...]:
    return x.split([(x.shape[-2] + i) // shards for i in range(shards)], -2)


def in_shards(function: Callable[[Tensor], Tensor], x: Tensor, shards: int) -> Tensor:
    """Keeps only x, which is (..., tokens, width). `function` runs `shards` times, however few the tokens."""
    if shards == 1:
        return checkpoint(function, x, use_reentrant=False)
    y = torch.cat([checkpoint(function, part, use_reentrant=False) for part in _split(x, shards)], -2)
    if y.shape[-2] != x.shape[-2]:  # each shard would be scattered by itself, and a rank get others' tokens
        raise ValueError(
            f"a tiled MLP must give a row for each of x's {x.shape[-2]} tokens, not {y.shape[-2]}: "
            "gather and scatter the sequence both inside it, or both around it"
        )
    return y


class _Inputs(NamedTuple):
    x: Tensor
    gate_up: Dense
    down: Dense


class _Grads(NamedTuple):
    x: Tensor | None
    gate_up: ParameterGrads | None
    down: ParameterGrads | None


@dataclass
class ShardedMLP(Node[_Inputs, _Inputs]):
    """The matmuls add each shard to the weights' gradients, where autograd would take three more passes over them."""

    activation: str
    shards: int

    def forward(self, inputs: _Inputs) -> tuple[Tensor, _Inputs]:
        mlp = MLP(inputs.gate_up, inputs.down, self.activation)
        return torch.cat([gated_mlp(part, mlp) for part in _split(inputs.x, self.shards)]), inputs

    def _add_shard(self, saved: _Inputs, totals: _Grads, x: Tensor, dy: Tensor, dx: Tensor) -> _Grads:
        gate, up = saved.gate_up.forward(x)
        of_glu = backward_in_place(gate, up, saved.down.input_grad([dy]), self.activation)
        assert of_glu.up is not None
        halves = [of_glu.gate, of_glu.up]
        if totals.x is not None:
            saved.gate_up.input_grad(halves, out=dx)
        return _Grads(
            x=totals.x,
            gate_up=saved.gate_up.parameter_grads(x, halves, add_to=totals.gate_up),
            down=saved.down.parameter_grads(of_glu.recomputed, [dy], add_to=totals.down),
        )

    def backward(self, saved: _Inputs, output_grads: tuple[Tensor, ...]) -> _Grads:
        x, (dy,) = saved.x, output_grads
        dx = x.new_empty(x.shape if x.requires_grad else (0, 0))
        totals = _Grads(x=dx if x.requires_grad else None, gate_up=None, down=None)
        with torch.autocast(x.device.type, enabled=False):
            for shard in zip(_split(x, self.shards), _split(dy, self.shards), _split(dx, self.shards), strict=True):
                totals = self._add_shard(saved, totals, *shard)
        return totals


def sharded_mlp(x: Tensor, mlp: MLP, shards: int) -> Tensor | None:
    """`in_shards` of `gated_mlp` for (tokens, width), or None for adapters, mixed dtypes or no kernels."""
    if not (isinstance(mlp.gate_up, Dense) and isinstance(mlp.down, Dense)):
        return None
    if rt.route(x, *mlp.gate_up.parameters(), *mlp.down.parameters()) != rt.AUTOGRAD or rt.autocast_dtype(x.device):
        return None
    return ShardedMLP(mlp.activation, shards)(_Inputs(x, mlp.gate_up, mlp.down))
