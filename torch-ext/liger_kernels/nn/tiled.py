"""MLPs that take the tokens a shard at a time, and compute each shard again in the backward instead of keeping it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._recognize.linears import fusable_mlp
from .._runtime import check_count, check_floats
from ..fused.sharded_mlp import in_shards, sharded_mlp, square_shards
from .mlps import Config, LigerGEGLUMLP, LigerSwiGLUMLP

__all__ = ["LigerTiledGEGLUMLP", "LigerTiledMLPFunction", "LigerTiledSwiGLUMLP", "apply_tiled_mlp"]

Body = Callable[[Any, Tensor], Tensor]


def _shards(x: Tensor, num_shards: int | None) -> int:
    check_floats(x=x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape (..., tokens, width), not {tuple(x.shape)}")
    return square_shards(x) if num_shards is None else check_count("num_shards", num_shards)


def apply_tiled_mlp(
    fn: Body, mlp_module: nn.Module, x: Tensor, num_shards: int | None = None, compute_params: object = None
) -> Tensor:
    """`fn(mlp_module, x)` in shards of the tokens' axis, by default of at most as many tokens as x is wide.

    `fn` runs exactly `num_shards` times, however few the tokens, so that ranks which gather weights inside it stay in
    step. Autograd finds the parameters by itself, so `compute_params` is not read.
    """
    return in_shards(lambda part: fn(mlp_module, part), x, _shards(x, num_shards))


class LigerTiledMLPFunction:
    @staticmethod
    def apply(fn: Body, mlp_module: nn.Module, x: Tensor, shards: int, compute_params: object = None) -> Tensor:
        return apply_tiled_mlp(fn, mlp_module, x, shards)


def _tiled(body: Body, activation: str, module: "LigerTiledSwiGLUMLP | LigerTiledGEGLUMLP", x: Tensor) -> Tensor:
    shards, rows = _shards(x, module.num_shards), x.flatten(0, -2)  # whole rows, so that no shard needs a copy
    mlp = fusable_mlp(module, activation)
    y = None if isinstance(mlp, str) else sharded_mlp(rows, mlp, shards)
    y = apply_tiled_mlp(body, module, rows, shards) if y is None else y
    return y.view(*x.shape[:-1], y.shape[-1])


class LigerTiledSwiGLUMLP(LigerSwiGLUMLP):
    """`LigerSwiGLUMLP` through `apply_tiled_mlp`."""

    def __init__(self, config: Config, num_shards: int | None = None) -> None:
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return _tiled(LigerSwiGLUMLP.forward, "silu", self, x)


class LigerTiledGEGLUMLP(LigerGEGLUMLP):
    """`LigerGEGLUMLP` through `apply_tiled_mlp`."""

    def __init__(self, config: Config, num_shards: int | None = None) -> None:
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return _tiled(LigerGEGLUMLP.forward, "gelu" if self.approximate == "none" else "gelu_tanh", self, x)
