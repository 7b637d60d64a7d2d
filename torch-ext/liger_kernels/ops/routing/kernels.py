"""A counting sort in two launches, and the copies that follow from it. None has atomics, so each repeats to the bit.

For the sort, each program has a run of `n_each` choices. The counts and the experts' numbers are floats.
"""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store


@jit
def _load_choices(CHOICES, first, n_choices, BLOCK: tl.constexpr, COLS: tl.constexpr):
    """A negative one becomes COLS, which is above all the experts. So do those after the last."""
    index = tl.arange(0, BLOCK)
    ids = tl.load(CHOICES + first + index, mask=index < n_choices - first, other=-1).to(tl.float32)
    return tl.where(ids < 0.0, COLS * 1.0, ids)


@jit
def count_choices_kernel(CHOICES, EQUAL, LOWER, n_choices, n_each, BLOCK: tl.constexpr, COLS: tl.constexpr):
    """A row of each table for each program: how many of its choices are each expert, and how many a lower one."""
    program, cols = tl.program_id(0), tl.arange(0, COLS)
    experts, equal, lower = cols.to(tl.float32)[None, :], tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32)
    for first in range(program * n_each, tl.minimum((program + 1) * n_each, n_choices), BLOCK):
        ids = _load_choices(CHOICES, first, n_choices, BLOCK, COLS)[:, None]
        equal += tl.sum(tl.where(ids == experts, 1.0, 0.0), 0)
        lower += tl.sum(tl.where(ids < experts, 1.0, 0.0), 0)
    tl.store(EQUAL + program * COLS + cols, equal)
    tl.store(LOWER + program * COLS + cols, lower)


@jit
def _sum_rows(TABLE, n_rows, BLOCK: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.arange(0, BLOCK)[:, None], tl.arange(0, COLS)[None, :]
    total = tl.zeros((COLS,), tl.float32)
    for first in range(0, n_rows, BLOCK):
        total += tl.sum(load(TABLE + (first + rows) * COLS + cols, rows < n_rows - first), 0)
    return total


@jit
def place_choices_kernel(
    CHOICES,
    EQUAL,
    LOWER,
    PLACES,
    ENDS,
    n_choices,
    n_each,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLS: tl.constexpr,
):
    """A choice's place is after the rows of the lower experts, and after the earlier choices of its own."""
    program, cols, index = tl.program_id(0), tl.arange(0, COLS), tl.arange(0, BLOCK)
    starts = _sum_rows(LOWER, tl.num_programs(0), BLOCK, COLS)
    if program == 0:
        ends = starts + _sum_rows(EQUAL, tl.num_programs(0), BLOCK, COLS)
        tl.store(ENDS + cols, ends.to(tl.int32), mask=cols < EXPERTS)
    starts += _sum_rows(EQUAL, program, BLOCK, COLS)
    taken = tl.zeros((COLS,), tl.float32)  # if the loop advanced `starts` itself, Ascend would pad every tile
    experts, order, nowhere = cols.to(tl.float32), index.to(tl.float32), tl.cast(n_choices, tl.float32)
    is_earlier = tl.where(order[None, :] < order[:, None], 1.0, 0.0)
    for first in range(program * n_each, tl.minimum((program + 1) * n_each, n_choices), BLOCK):
        ids = _load_choices(CHOICES, first, n_choices, BLOCK, COLS)
        is_chosen = ids[:, None] == experts[None, :]
        places = tl.sum(tl.where(is_chosen, (starts + taken)[None, :], 0.0), 1)
        places += tl.sum(tl.where(ids[:, None] == ids[None, :], is_earlier, 0.0), 1)
        places = tl.where(ids < EXPERTS, places, nowhere)
        tl.store(PLACES + first + index, places.to(tl.int64), mask=index < n_choices - first)
        taken += tl.sum(tl.where(is_chosen, 1.0, 0.0), 0)


@jit
def move_tokens_kernel(
    TOKENS,
    ROWS,
    PLACES,
    n_tokens,
    token_stride,
    COMBINE: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Copies each token to its rows, or with COMBINE, makes it their sum."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    for tile in range(tl.program_id(0), n_tokens * ACROSS, tl.num_programs(0)):
        token, cols = tl.cast(tile // ACROSS, tl.int64), tile % ACROSS * COLS + tl.arange(0, COLS)
        if COMBINE:
            values = tl.zeros((COLS,), tl.float32)
        else:
            values = tl.load(TOKENS + token * token_stride + cols, mask=cols < WIDTH)
        for choice in tl.range(CHOICES, loop_unroll_factor=UNROLL):
            row = tl.load(PLACES + token * CHOICES + choice)
            inside = cols < tl.where(row < n_tokens * CHOICES, WIDTH, 0)
            if COMBINE:
                values += load(ROWS + row * WIDTH + cols, inside)
            else:
                tl.store(ROWS + row * WIDTH + cols, values, mask=inside)
        if COMBINE:
            store(TOKENS + token * token_stride + cols, values, cols < WIDTH)
