"""The routing on the kernels. `spread` and `combine` are each other's backward.

`all_placed` says that every choice has a row, which is what another backend may need.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .kernels import count_choices_kernel, move_tokens_kernel, place_choices_kernel
from .reference import Placement, check

#: For `sort`, which compares each choice with each expert. On Ascend a tile must hold that for eight choices.
MOST_EXPERTS = 512
_MOST_COMPARED = 64  # choices, each with every other


class _SortPlan(NamedTuple):
    count_choices: rt.Launch
    place_choices: rt.Launch
    counts_shape: tuple[int, int]


@rt.planned
def _plan_sort(choices: Layout, n_experts: int) -> _SortPlan:
    check(choices)
    chip, n_choices, cols = rt.chip(choices.device), choices.n_rows * choices.width, max(16, rt.ceil_pow2(n_experts))
    tiles = rt.plan_tiles(chip, rt.Pattern.SUMS, 128, streamed=4, fp32_values=6)
    block = max(1, min(_MOST_COMPARED, tiles.rows * tiles.cols // max(cols, _MOST_COMPARED)))
    n_each = max(1, rt.ceil_div(n_choices, block * tiles.programs)) * block
    programs = max(1, rt.ceil_div(n_choices, n_each))
    sizes = {"n_choices": n_choices, "n_each": n_each, "BLOCK": block, "COLS": cols}
    return _SortPlan(
        count_choices=rt.Launch(count_choices_kernel, choices.device, tiles, programs, copy=(), **sizes),
        place_choices=rt.Launch(
            place_choices_kernel, choices.device, tiles, programs, copy=(), EXPERTS=n_experts, **sizes
        ),
        counts_shape=(programs, cols),
    )


def _empty_placement(choices: Tensor, n_experts: int) -> Placement:
    return Placement(
        choices.new_empty(choices.shape, dtype=torch.int64), choices.new_empty(n_experts, dtype=torch.int32)
    )


@rt.op_pass("routing_sort", outputs=_empty_placement)
def sort(choices: Tensor, n_experts: int) -> Placement:
    """For (tokens, choices) in int32 or int64."""
    choices = choices.contiguous()
    plan, placement = _plan_sort(layout(choices), n_experts), _empty_placement(choices, n_experts)
    equal, lower = (choices.new_empty(plan.counts_shape, dtype=torch.float32) for _ in range(2))
    plan.count_choices(choices, equal, lower)
    plan.place_choices(choices, equal, lower, placement.places, placement.ends)
    return placement


@rt.planned
def _plan_move(tokens: Layout, n_choices: int, combine: bool) -> rt.Launch:
    chip, streamed = rt.chip(tokens.device), 2 * tokens.dtype.itemsize
    tiles = rt.plan_tiles(chip, rt.Pattern.MAP, tokens.width, streamed=streamed, fp32_values=3)
    cols = min(tiles.rows * tiles.cols, max(tiles.cols, rt.ceil_pow2(tokens.width)))  # a tile is a part of one row
    return rt.Launch(
        move_tokens_kernel,
        tokens.device,
        tiles,
        programs=tiles.grid(tokens.n_rows * rt.ceil_div(tokens.width, cols)),
        copy=rt.uneven_rows(tokens),
        n_tokens=tokens.n_rows,
        token_stride=rt.row_stride(tokens),
        COMBINE=combine,
        CHOICES=n_choices,
        WIDTH=tokens.width,
        COLS=cols,
        UNROLL=max(1, min(n_choices, tiles.unroll)),
    )


def _empty_rows(x: Tensor, places: Tensor, **_: object) -> Tensor:
    return x.new_empty((places.numel(), x.shape[1]))


@rt.op_pass("routing_spread", outputs=_empty_rows)
def spread(x: Tensor, places: Tensor, all_placed: bool) -> Tensor:
    """Each token, in each of its places."""
    rows = _empty_rows(x, places)
    _plan_move(layout(x), places.shape[1], combine=False)(x, rows, places)
    return rows


def _empty_tokens(rows: Tensor, places: Tensor, **_: object) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


@rt.op_pass("routing_combine", outputs=_empty_tokens)
def combine(rows: Tensor, places: Tensor, all_placed: bool, out: Tensor | None = None) -> Tensor:
    """The sum of each token's rows. `out` is contiguous, and not for compiled code."""
    tokens = _empty_tokens(rows, places) if out is None else out
    _plan_move(layout(tokens), places.shape[1], combine=True)(tokens, rows.contiguous(), places)
    return tokens
