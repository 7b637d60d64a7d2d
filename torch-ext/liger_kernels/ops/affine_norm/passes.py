"""The forward and the backward of modulated RMSNorm and DyT, on the kernel."""

from functools import partial

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .._shared.partial_sums import PartialSum
from .._shared.split_rows import Grads, Parameters, Result, SplitPlan, Wanted, count_slots, empty_grads, split_rows
from .kernels import affine_norm_kernel
from .reference import AffineOptions


@rt.planned
def _plan(
    x: Layout,
    dy: Layout | None,
    weight: Layout | None,
    bias: Layout | None,
    scale: Layout | None,
    options: AffineOptions,
    wanted: Wanted,
) -> SplitPlan:
    assert scale is not None
    per_row = not options.tanh and scale.n_rows == x.n_rows
    n_samples = 1 if per_row else scale.n_rows
    streamed = rt.widest_itemsize(x, dy, weight, bias, scale) * (3 if dy else 2) * (1 + per_row)
    fp32_values = 8 if options.tanh else 6 if dy else 5
    plan_tiles = partial(rt.plan_tiles, rt.chip(x.device), streamed=streamed, fp32_values=fp32_values)
    width = plan_tiles(rt.Pattern.MAP, x.width).cols if options.tanh else x.width  # no tanh of padding
    tiles = plan_tiles(rt.Pattern.SUMS if dy else rt.Pattern.ROWS, width)
    split = split_rows(x, tiles, n_samples=n_samples)
    n_items, slots = split.shares * n_samples * split.across, 0 if options.tanh else count_slots(split.across)
    new_launch = partial(
        rt.Launch,
        affine_norm_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_items),
        n_rows=x.n_rows // n_samples,
        n_shares=split.shares,
        n_samples=n_samples,
        x_stride=rt.row_stride(x),
        dy_stride=rt.row_stride(dy),
        b_stride=rt.row_stride(bias),
        scale_stride=rt.row_stride(scale),
        eps=options.eps,
        offset=options.weight_offset,
        TANH=options.tanh,
        PER_ROW=per_row,
        ROUND=options.rounding == "llama",
        KEEP=tiles.keep and not per_row,
        WIDTH=x.width,
        SLOTS=slots,
        ROWS=tiles.rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )
    bias_parts = 1 if per_row else split.shares
    sums = (
        PartialSum(weight, n_parts=split.shares * n_samples),
        PartialSum(bias, n_parts=bias_parts),
        PartialSum(scale, n_parts=n_items if options.tanh else bias_parts),
    )
    return SplitPlan(new_launch, n_sums=x.n_rows * slots, copy=rt.uneven_rows(x, dy, weight, bias, scale), sums=sums)


def _empty_result(x: Tensor, options: AffineOptions, **_: object) -> Result:
    return Result(empty_like(x), None if options.tanh else x.new_empty((1, *x.shape[:-1]), dtype=torch.float32))


@rt.op_pass("affine_norm_forward", outputs=_empty_result)
def forward(x: Tensor, parameters: Parameters, options: AffineOptions) -> Result:
    weight, bias, scale = parameters
    plan = _plan(layout(x), None, layout(weight), layout(bias), layout(scale), options, Wanted())
    return plan.forward(x, parameters, _empty_result(x, options))


@rt.op_pass("affine_norm_backward", outputs=empty_grads)
def backward(
    x: Tensor, dy: Tensor, parameters: Parameters, stats: Tensor | None, options: AffineOptions, wanted: Wanted
) -> Grads:
    weight, bias, scale = parameters
    plan = _plan(layout(x), layout(dy), layout(weight), layout(bias), layout(scale), options, wanted)
    return plan.backward(x, dy, parameters, stats, wanted)
