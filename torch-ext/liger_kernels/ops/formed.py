"""A loss whose gradients were formed in the forward call. The backward only brings their factor."""

from typing import Any

import torch
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import Maybe, load, store

_PROGRAMS_A_CORE = 16  # enough to fill the memory's pipeline, and few enough to leave at once for a factor of 1


@jit
def _scale_kernel(X, FACTOR, n_elements, COLS: tl.constexpr):
    factor = tl.load(FACTOR).to(tl.float32)
    if factor != 1.0:
        span = tl.arange(0, COLS)
        for tile in range(tl.program_id(0), (n_elements // COLS).to(tl.int32), tl.num_programs(0)):
            at = X + tl.cast(tile, tl.int64) * COLS + span
            store(at, load(at, span < COLS) * factor, span < COLS)
        if tl.program_id(0) == 0:
            left = (n_elements % COLS).to(tl.int32)
            last = X + (n_elements - left) + span
            store(last, load(last, span < left) * factor, span < left)


@rt.planned
def _plan(x: Any, factor_dtype: Any) -> rt.Launch:
    x = rt.Spec(*x)
    target, size = rt.chip(x.device), x.shape.numel()
    tiles = rt.plan_tiles(target, rt.Pattern.MAP, 2**20, 4 * x.dtype.itemsize, 2)
    programs = tiles.grid(min(rt.ceil_div(size, tiles.cols), _PROGRAMS_A_CORE * target.cores))
    return rt.Launch(_scale_kernel, x.device, tiles, programs, n_elements=size, COLS=tiles.cols)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """`x *= factor` for a contiguous x. A factor of 1 costs no pass over x, and the host never waits to learn it."""
    _plan(rt.spec(x), factor.dtype)(x, factor)
    return x


class _Formed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Any) -> Tensor:
        ctx.traced = torch.compiler.is_compiling()
        if ctx.traced:
            ctx.save_for_backward(*tensors[3:])
        else:  # out of reach of the hooks that offload what is saved, or drop it to compute it again
            ctx.gradients = tensors[3:]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("a fused loss")
        if ctx.traced:
            return None, *(None if d is None else d * factor for d in ctx.saved_tensors), None, None, None
        gradients = ctx.gradients
        if gradients is None:
            raise RuntimeError("a second backward through a fused loss needs retain_graph=True in the first")
        if rt.retains_graph():
            gradients = [None if d is None else d.clone() for d in gradients]
        else:  # they are scaled where they lie, and given away
            ctx.gradients = None
        return None, *(None if d is None else _scaled(d, factor) for d in gradients), None, None, None


def formed(loss: Tensor, x: Tensor, weight: Maybe, bias: Maybe, *gradients: Maybe) -> Tensor:
    """`loss`, which has no graph, with the three `gradients` for x, the weight and the bias."""
    return rt.apply(_Formed, loss, x, weight, bias, *gradients)
