"""A loss whose gradients were computed in the forward call. Its backward only multiplies them by the loss's own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import jit, tl
from .tile_access import load, store

_PROGRAMS_A_CORE = 16  # enough to fill the memory's pipeline, and few enough to leave at once for a factor of 1


@jit
def scale_kernel(X, FACTOR, n_elements, COLS: tl.constexpr):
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
def _plan(x: rt.Layout, factor_dtype: torch.dtype) -> rt.Launch:
    chip, size = rt.chip(x.device), x.n_rows * x.width
    tiles = rt.plan_tiles(chip, rt.Pattern.MAP, 2**20, streamed=4 * x.dtype.itemsize, fp32_values=2)
    programs = tiles.grid(min(rt.ceil_div(size, tiles.cols), _PROGRAMS_A_CORE * chip.cores))
    return rt.Launch(scale_kernel, x.device, tiles, programs, n_elements=size, COLS=tiles.cols)


def _scaled_in_place(x: Tensor, factor: Tensor) -> Tensor:
    """`x *= factor` for a contiguous x. A factor of 1 costs no pass over x, and the host never waits to learn it."""
    _plan(rt.layout(x), factor.dtype)(x, factor)
    return x


class _State(NamedTuple):
    is_traced: bool
    #: Not among the saved tensors, where hooks would offload them, or drop them to compute them again.
    grads: Sequence[Tensor | None] | None


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], loss: Tensor, *inputs_then_grads: Tensor | None) -> Tensor:
        grads = inputs_then_grads[len(inputs_then_grads) // 2 :]
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*grads)
            ctx.state = _State(is_traced=True, grads=None)
        else:
            ctx.state = _State(is_traced=False, grads=grads)
        return loss.clone()

    @staticmethod
    def backward(ctx: rt.Context[_State], factor: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("a fused loss")
        if ctx.state.is_traced:
            scaled = [None if grad is None else grad * factor for grad in ctx.saved_tensors]
        else:
            grads = ctx.state.grads
            if grads is None:
                raise RuntimeError("a second backward through a fused loss needs retain_graph=True in the first")
            if rt.private.retains_graph():
                grads = [None if grad is None else grad.clone() for grad in grads]
            else:  # they are scaled where they lie, and given away
                ctx.state = _State(is_traced=False, grads=None)
            scaled = [None if grad is None else _scaled_in_place(grad, factor) for grad in grads]
        return None, *scaled, *[None] * len(scaled)


def with_precomputed_grads(loss: Tensor, inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> Tensor:
    """`loss`, which has no graph, with each of the `grads` for the input in the same place."""
    return rt.apply(_Precomputed, loss, *inputs, *grads)
