"""A parameter's gradient, which each program leaves a part of. Atomics would give other bits on every run."""

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import jit, tl
from .tile_access import load, store, tile_rows


@jit
def _sum_rows(PARTS, OUT, n_parts, cols, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, cols.shape[1]), tl.float32)
    for tile in range(tl.cdiv(n_parts, ROWS)):
        rows, live = tile_rows(tile, n_parts, ROWS)
        total += load(PARTS + rows * WIDTH + cols, live & (cols < WIDTH))
    store(OUT + cols, tl.sum(total, 0, keep_dims=True), cols < WIDTH)


@jit
def sum_parts_kernel(PARTS, DW, DB, n_parts, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Adds the programs' shares in a fixed order, so that every run gives the same bits."""
    for start in range(tl.program_id(0) * COLS, WIDTH, tl.num_programs(0) * COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        if DW is not None:
            _sum_rows(PARTS, DW, n_parts, cols, WIDTH, ROWS)
        if DB is not None:
            _sum_rows(PARTS + (0 if DW is None else n_parts.to(tl.int64) * WIDTH), DB, n_parts, cols, WIDTH, ROWS)


def plan_sum_of_parts(device: torch.device, *, n_parts: int, width: int) -> rt.Launch:
    """A launch on (parts, first sum, second sum). The parts are `n_parts` rows for each sum that is not None."""
    tiles = rt.plan_tiles(rt.chip(device), rt.Pattern.COLUMNS, width, streamed=4, fp32_values=2)
    programs = tiles.grid(rt.ceil_div(width, tiles.cols))
    return rt.Launch(
        sum_parts_kernel, device, tiles, programs, n_parts=n_parts, WIDTH=width, ROWS=tiles.rows, COLS=tiles.cols
    )


class PartialSum:
    """The plan for one parameter's gradient. A gradient that is None stays None."""

    def __init__(self, parameter: rt.Layout | None, n_parts: int) -> None:
        self.n_parts, self.launch = n_parts, None
        # A parameter of several rows is left to torch.sum, or the batch's size would be compiled into a kernel.
        if parameter is not None and parameter.n_rows == 1:
            self.launch = plan_sum_of_parts(parameter.device, n_parts=n_parts, width=parameter.width)

    def parts_for(self, grad: Tensor | None) -> Tensor | None:
        """Where the kernel writes. A single part is the gradient itself."""
        if grad is None or self.n_parts == 1:
            return grad
        return grad.new_empty((self.n_parts, *grad.shape), dtype=torch.float32)

    def add_up(self, parts: Tensor | None, grad: Tensor | None) -> None:
        if parts is None or grad is None or parts is grad:
            return
        if self.launch is None:
            grad.copy_(parts.sum(0))
        else:
            self.launch(parts, grad, None)
