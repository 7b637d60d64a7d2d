"""An embedding's gradient without atomics. The tokens are sorted by index, and the first of each index sums them.

A frequent index would keep one program busy for long, so a first launch sums each run of `_RUN` tokens that share one.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import as_matrices, load, store

_RUN = 32


@jit
def _add_tokens(total, DY, ORDER, first, last, stride, inside):
    for at in range(first, last):
        total += load(DY + tl.load(ORDER + at) * stride, inside)
    return total


@jit
def _embedding_kernel(
    DY, ORDER, KEYS, ENDS, RUNS, TABLE, n_items, n_rows, stride, padding,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """KEYS is the sorted indices, and ENDS where each one's tokens end. Without a TABLE, it fills RUNS."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    for item in range(tl.program_id(0), n_items, tl.num_programs(0)):
        start, cols = item // ACROSS * (RUN if TABLE is None else 1), item % ACROSS * COLS + tl.arange(0, COLS)
        row, end = tl.load(KEYS + start), tl.load(ENDS + start)
        inside, total = cols < WIDTH, tl.zeros((COLS,), tl.float32)
        wanted = (row >= 0) & (row < n_rows) & (row != padding)
        if TABLE is None:
            if end >= start + RUN:
                total = _add_tokens(total, DY + cols, ORDER, start, start + RUN, stride, inside)
                store(RUNS + tl.cast(start // RUN, tl.int64) * WIDTH + cols, total, inside)
        elif ((tl.cast(start, tl.int32) == 0) | (tl.load(KEYS + tl.maximum(start - 1, 0)) != row)) & wanted:
            aligned = tl.minimum(tl.cdiv(start, RUN) * RUN, end)
            total = _add_tokens(total, DY + cols, ORDER, start, aligned, stride, inside)
            for run in range(tl.cdiv(aligned, RUN), end // RUN):
                total += load(RUNS + tl.cast(run, tl.int64) * WIDTH + cols, inside)
            total = _add_tokens(total, DY + cols, ORDER, tl.maximum(end // RUN * RUN, aligned), end, stride, inside)
            store(TABLE + row.to(tl.int64) * WIDTH + cols, total, inside)


@rt.planned
def _plan(dy: Any, n_rows: int, padding: int) -> list[rt.Launch]:
    dy = rt.Spec(*dy)
    (n_tokens, width), ((stride,), copy) = dy.shape, as_matrices(dy)
    tiles = rt.plan_tiles(rt.chip(dy.device), rt.Pattern.ROWS, min(width, 4096), 12, 3)
    launch = partial(rt.Launch, n_rows=n_rows, stride=stride, padding=padding, WIDTH=width, RUN=_RUN, COLS=tiles.cols)
    counts = (n * rt.ceil_div(width, tiles.cols) for n in (n_tokens // _RUN, n_tokens))
    return [launch(_embedding_kernel, dy.device, tiles, tiles.grid(n), copy, n_items=n) for n in counts]


def _table(dy: Tensor, indices: Tensor, n_rows: int, padding: int) -> Tensor:
    return dy.new_zeros((n_rows, dy.shape[1]))


@rt.opaque("sum_by_index(Tensor dy, Tensor indices, SymInt n_rows, SymInt padding) -> Tensor", _table)
def sum_by_index(dy: Tensor, indices: Tensor, n_rows: int, padding: int) -> Tensor:
    """The rows of dy summed for each index from 0 to below `n_rows`, and 0 for the index `padding`."""
    sum_runs, sum_rows = _plan(rt.spec(dy), n_rows, padding)
    keys, order = indices.int().contiguous().sort(stable=True)
    ends = torch.searchsorted(keys, keys, right=True, out_int32=True)
    runs = dy.new_empty((len(dy) // _RUN + 1, dy.shape[1]), dtype=torch.float32)
    sum_runs(dy, order, keys, ends, runs, None)
    sum_rows(dy, order, keys, ends, runs, table := _table(dy, indices, n_rows, padding))
    return table


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.options = table.shape[0], padding
        return F.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        rt.first_order_only("the embedding")
        return sum_by_index(dy.reshape(-1, dy.shape[-1]), ctx.saved_tensors[0].flatten(), *ctx.options), None, None


def embed(table: Tensor, indices: Tensor, padding_idx: int | None) -> Tensor:
    """`F.embedding` of arguments that the caller has checked. Its forward, a copy of rows, stays torch's."""
    if rt.route(table) != rt.AUTOGRAD or type(indices) is not Tensor or not table.numel() * indices.numel():
        return F.embedding(indices, table, padding_idx)
    padding = -1 if padding_idx is None else padding_idx % table.shape[0]
    return rt.apply(_Embedding, table, indices, padding)
