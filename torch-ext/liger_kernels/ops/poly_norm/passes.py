"""PolyNorm's forward and backward on the kernel."""

from functools import partial

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .._shared.partial_sums import PartialSum
from .._shared.split_rows import Grads, Parameters, Result, SplitPlan, Wanted, count_slots, empty_grads, split_rows
from .kernels import poly_norm_kernel

_POWERS = 3


@rt.planned
def _plan(
    x: Layout, dy: Layout | None, weight: Layout | None, bias: Layout | None, eps: float, wanted: Wanted
) -> SplitPlan:
    streamed = rt.widest_itemsize(x, dy, weight, bias) * (3 if dy else 2)
    pattern = rt.Pattern.SUMS if dy else rt.Pattern.ROWS
    tiles = rt.plan_tiles(rt.chip(x.device), pattern, x.width, streamed=streamed, fp32_values=6 if dy else 5)
    split = split_rows(x, tiles)
    programs, slots = split.shares * split.across, count_slots(split.across)
    new_launch = partial(
        rt.Launch,
        poly_norm_kernel,
        x.device,
        tiles,
        programs,
        n_rows=x.n_rows,
        n_shares=split.shares,
        x_stride=rt.row_stride(x),
        dy_stride=rt.row_stride(dy),
        eps=eps,
        WIDTH=x.width,
        SLOTS=slots,
        ROWS=tiles.rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )
    sums = PartialSum(weight, n_parts=programs), PartialSum(bias, n_parts=programs)
    return SplitPlan(new_launch, n_sums=_POWERS * x.n_rows * slots, copy=rt.uneven_rows(x, dy, weight, bias), sums=sums)


def _empty_result(x: Tensor, **_: object) -> Result:
    return Result(empty_like(x), stats=x.new_empty((_POWERS, *x.shape[:-1]), dtype=torch.float32))


@rt.op_pass("poly_norm_forward", outputs=_empty_result)
def forward(x: Tensor, parameters: Parameters, eps: float) -> Result:
    plan = _plan(layout(x), None, layout(parameters.weight), layout(parameters.bias), eps, Wanted())
    return plan.forward(x, parameters, _empty_result(x))


@rt.op_pass("poly_norm_backward", outputs=empty_grads)
def backward(x: Tensor, dy: Tensor, parameters: Parameters, stats: Tensor | None, eps: float, wanted: Wanted) -> Grads:
    plan = _plan(layout(x), layout(dy), layout(parameters.weight), layout(parameters.bias), eps, wanted)
    return plan.backward(x, dy, parameters, stats, wanted)
