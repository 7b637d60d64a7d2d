"""For norms in which several programs share a row or a group.

Their kernels take SUMS, OUT, X, DY, the parameters, STATS and the parameters' gradients. A first launch, without OUT,
leaves each program's sums in SUMS, and a second adds these up. Where nothing is shared there is only the second.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import jit, tl
from .outputs import empty_grad, empty_like
from .partial_sums import PartialSum
from .tile_access import load


@jit
def row_rms(terms, DY, STATS, SUMS, OUT, rows, live, across, eps, WIDTH: tl.constexpr, SLOTS: tl.constexpr):
    """Each row's 1 / rms(u) and the mean of its terms, which are u * u in the forward and u * du in the backward."""
    if SUMS is not None and OUT is not None:
        total = load(SUMS + rows * SLOTS, live)
        for slot in tl.static_range(1, (WIDTH + terms.shape[1] - 1) // terms.shape[1]):
            total += load(SUMS + rows * SLOTS + slot, live)
    else:
        total = tl.sum(terms, 1, keep_dims=True)
    rstd = tl.rsqrt(total / WIDTH + eps) if DY is None else load(STATS + rows, live)
    if OUT is None:
        tl.store(SUMS + rows * SLOTS + across, total, mask=live)
    elif DY is None:
        tl.store(STATS + rows, rstd, mask=live)  # a row's column tiles all write the same bits
    return rstd, total / WIDTH


def count_shares(units: int, *, most: int, programs: int) -> int:
    """Into how many shares, up to `most`, to cut each unit of work so that few of the programs stand idle."""
    counts = range(max(1, programs // units), most)
    return next((n for n in counts if -units * n % programs <= units * n // 4), most)


def count_slots(shares: int) -> int:
    """The room in SUMS for the shares of one sum, in whole blocks of 32 bytes."""
    return max(rt.ceil_pow2(shares), 8) if shares > 1 else 0


class RowSplit(NamedTuple):
    """How the rows of each sample are dealt out to programs."""

    tiles: rt.Tiles
    across: int  #: column tiles in a row
    shares: int  #: programs that share a sample's column tile


def split_rows(x: rt.Layout, tiles: rt.Tiles, *, n_samples: int = 1) -> RowSplit:
    across = rt.ceil_div(x.width, tiles.cols)
    row_tiles = rt.ceil_div(x.n_rows // n_samples, tiles.rows)
    return RowSplit(tiles, across, count_shares(n_samples * across, most=row_tiles, programs=tiles.programs))


class Parameters(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None = None


class Wanted(NamedTuple):
    """Which of the parameters want their gradients."""

    weight: bool = False
    bias: bool = False
    scale: bool = False


class Result(NamedTuple):
    output: Tensor
    stats: Tensor | None  #: in fp32, for the backward


class Grads(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None


def wanted_of(parameters: Parameters) -> Wanted:
    return Wanted(*[rt.wants_grad(parameter) for parameter in parameters])


def empty_grads(x: Tensor, parameters: Parameters, wanted: Wanted, **_: object) -> Grads:
    return Grads(empty_like(x), *map(empty_grad, parameters, wanted))


class SplitPlan:
    """Both launches, and the sum of each parameter's gradient, for as many parameters as the kernel takes."""

    def __init__(
        self, new_launch: Callable[[], rt.Launch], *, n_sums: int, copy: Sequence[int], sums: Sequence[PartialSum]
    ) -> None:
        self.first, self.second = new_launch(), new_launch()  # a Launch has None in the same places every time
        self.n_sums, self.copy, self.partial_sums = n_sums, copy, sums

    def _launch(self, out: Tensor, inputs: Sequence[Tensor | None], rest: Sequence[Tensor | None]) -> None:
        inputs, sums = rt.with_copies(inputs, self.copy), None
        if self.n_sums:
            sums = out.new_empty(self.n_sums, dtype=torch.float32)
            self.first(sums, None, *inputs, *rest)
        self.second(sums, out, *inputs, *rest)

    def forward(self, x: Tensor, parameters: Parameters, result: Result) -> Result:
        n_parameters = len(self.partial_sums)
        self._launch(result.output, (x, None, *parameters[:n_parameters]), (result.stats, *[None] * n_parameters))
        return result

    def backward(self, x: Tensor, dy: Tensor, parameters: Parameters, stats: Tensor | None, wanted: Wanted) -> Grads:
        grads = empty_grads(x, parameters, wanted)
        of_parameters = list(zip(self.partial_sums, (grads.weight, grads.bias, grads.scale), strict=False))
        parts = [total.parts_for(grad) for total, grad in of_parameters]
        self._launch(grads.input, (x, dy, *parameters[: len(parts)]), (stats, *parts))
        for (total, grad), its_parts in zip(of_parameters, parts, strict=True):
            total.add_up(its_parts, grad)
        return grads
