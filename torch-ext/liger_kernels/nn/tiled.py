"""MLPs that take the tokens a shard at a time, and compute each shard again in the backward instead of keeping it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._recognize.hooks import may_call_other_ranks
from .._recognize.linears import fusable_mlp
from .._runtime import check_count, check_floats
from ..fused.gated_mlp import MLP, gated_mlp, on_rank
from ..fused.sharded_mlp import SHARDS_ON_EVERY_RANK, in_shards, sharded_mlp, square_shards
from .mlps import Config, LigerGEGLUMLP, LigerSwiGLUMLP

__all__ = ["LigerTiledGEGLUMLP", "LigerTiledMLPFunction", "LigerTiledSwiGLUMLP", "apply_tiled_mlp"]

Body = Callable[[Any, Tensor], Tensor]


def _shards(x: Tensor, num_shards: int | None, called: Iterable[nn.Module]) -> int:
    check_floats(x=x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape (..., tokens, width), not {tuple(x.shape)}")
    if num_shards is not None:
        return check_count("num_shards", num_shards)
    return SHARDS_ON_EVERY_RANK if may_call_other_ranks(called) else square_shards(x)


def apply_tiled_mlp(
    fn: Body, mlp_module: nn.Module, x: Tensor, num_shards: int | None = None, compute_params: object = None
) -> Tensor:
    """`fn(mlp_module, x)` in shards of the tokens' axis, by default of at most as many tokens as x is wide.

    `fn` runs exactly `num_shards` times, however few the tokens, so that ranks which gather weights inside it stay in
    step. For the same reason the default is 8 if there are several ranks, and `mlp_module` or a part of it has a hook
    or a sharder's wrapper. Autograd finds the parameters by itself, so `compute_params` is not read.
    """
    called = [mlp_module] if isinstance(mlp_module, nn.Module) else []
    return in_shards(lambda part: fn(mlp_module, part), x, _shards(x, num_shards, called))


class LigerTiledMLPFunction:
    @staticmethod
    def apply(fn: Body, mlp_module: nn.Module, x: Tensor, shards: int, compute_params: object = None) -> Tensor:
        return apply_tiled_mlp(fn, mlp_module, x, shards)


def _in_rows(function: Callable[[Tensor], Tensor], x: Tensor, mlp: MLP | str, shards: int) -> Tensor:
    """By the node for `mlp`, or else by `function`."""
    rows = x.flatten(0, -2)  # whole rows, so that no shard needs a copy
    y = None if isinstance(mlp, str) else sharded_mlp(rows, mlp, shards)
    y = in_shards(function, rows, shards) if y is None else y
    return y.view(*x.shape[:-1], y.shape[-1])


def _tiled(body: Body, activation: str, module: "LigerTiledSwiGLUMLP | LigerTiledGEGLUMLP", x: Tensor) -> Tensor:
    shards, mlp = _shards(x, module.num_shards, module.children()), fusable_mlp(module, activation)
    if may_call_other_ranks(module.children()):  # a plan of tensor parallelism counts on x's axes
        return apply_tiled_mlp(body, module, x, shards)
    if not isinstance(mlp, str) and (own := on_rank(x, mlp)):
        local_shards = _shards(own.x, module.num_shards, ())
        return own.shards.joined(_in_rows(partial(gated_mlp, mlp=own.mlp), own.x, own.mlp, local_shards))
    return _in_rows(partial(body, module), x, mlp, shards)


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
