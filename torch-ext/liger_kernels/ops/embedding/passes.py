"""The embedding's backward on the kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .kernels import embedding_kernel
from .reference import Table

_RUN = 32  # tokens


class _Plan(NamedTuple):
    sum_runs: rt.Launch
    sum_rows: rt.Launch


@rt.planned
def _plan(dy: Layout, table: Table) -> _Plan:
    tiles = rt.plan_tiles(rt.chip(dy.device), rt.Pattern.ROWS, min(dy.width, 4096), streamed=12, fp32_values=3)

    def launch_over(count: int) -> rt.Launch:
        n_items = count * rt.ceil_div(dy.width, tiles.cols)
        return rt.Launch(
            embedding_kernel,
            dy.device,
            tiles,
            programs=tiles.grid(n_items),
            copy=rt.uneven_rows(dy),
            n_items=n_items,
            n_rows=table.n_rows,
            stride=rt.row_stride(dy),
            padding=table.padding_row,
            WIDTH=dy.width,
            RUN=_RUN,
            COLS=tiles.cols,
        )

    return _Plan(sum_runs=launch_over(dy.n_rows // _RUN), sum_rows=launch_over(dy.n_rows))


def _zero_table(dy: Tensor, indices: Tensor, table: Table) -> Tensor:
    return dy.new_zeros((table.n_rows, dy.shape[1]))


@rt.op_pass("embedding_backward", outputs=_zero_table)
def backward(dy: Tensor, indices: Tensor, table: Table) -> Tensor:
    """The rows of dy, summed for each index. An index outside the table is left out."""
    plan = _plan(layout(dy), table)
    keys, order = rt.sort_ids(indices.int().contiguous(), table.n_rows)
    ends = rt.ends_of(keys, keys, table.n_rows)
    runs = dy.new_empty((len(dy) // _RUN + 1, dy.shape[1]), dtype=torch.float32)
    plan.sum_runs(dy, order, keys, ends, runs, None)
    sums = _zero_table(dy, indices, table)
    plan.sum_rows(dy, order, keys, ends, runs, sums)
    return sums
