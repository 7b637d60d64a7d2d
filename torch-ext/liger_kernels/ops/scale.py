"""Scaling a gradient that was formed in the forward pass, once the backward brings its factor."""

from typing import Any

from torch import Tensor

from .._runtime import Launch, Pattern, Spec, ceil_div, chip, jit, plan_tiles, planned, spec, tl
from ._tiles import load, store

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


@planned
def _plan(x: Any, factor_dtype: Any) -> Launch:
    x = Spec(*x)
    target, size = chip(x.device), x.shape.numel()
    tiles = plan_tiles(target, Pattern.MAP, 2**20, 4 * x.dtype.itemsize, 2)
    programs = tiles.grid(min(ceil_div(size, tiles.cols), _PROGRAMS_A_CORE * target.cores))
    return Launch(_scale_kernel, x.device, tiles, programs, n_elements=size, COLS=tiles.cols)


def scale_in_place(x: Tensor, factor: Tensor) -> Tensor:
    """`x *= factor` for a contiguous x. A factor of 1 costs no pass over x, and the host never waits to learn it."""
    _plan(spec(x), factor.dtype)(x, factor)
    return x
