"""GroupNorm's forward and backward on the kernel."""

import math
from functools import partial

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .._shared.partial_sums import PartialSum
from .._shared.split_rows import Grads, Parameters, Result, SplitPlan, Wanted, count_shares, count_slots, empty_grads
from .kernels import group_norm_kernel
from .reference import GroupOptions


@rt.planned
def _plan(
    x: Layout, dy: Layout | None, weight: Layout | None, bias: Layout | None, options: GroupOptions, wanted: Wanted
) -> SplitPlan:
    chip = rt.chip(x.device)
    batch, all_channels, *positions = x.shape
    n_groups, channels, length = batch * options.groups, all_channels // options.groups, math.prod(positions)
    streamed = rt.widest_itemsize(x, dy, weight, bias) * (5 if dy else 3)
    tiles = rt.plan_tiles(chip, rt.Pattern.STREAM, channels * length, streamed=streamed, fp32_values=6)
    elements = tiles.rows * tiles.cols
    # A tile spans channels, so that their sums take few reductions. A few tiles are not worth a second launch.
    cols = min(max(rt.ceil_pow2(length), 16), max(elements // rt.ceil_pow2(channels), 512), elements)
    most = min(rt.ceil_div(length, cols), rt.ceil_div(channels * length, 4 * elements))
    shares = count_shares(n_groups, most=most, programs=tiles.grid(8 * chip.cores))
    new_launch = partial(
        rt.Launch,
        group_norm_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_groups * shares),
        n_groups=n_groups,
        n_shares=shares,
        length=length,
        eps=options.eps,
        GROUPS=options.groups,
        CHANNELS=channels,
        SLOTS=count_slots(shares),
        ROWS=min(elements // cols, rt.ceil_pow2(channels)),
        COLS=cols,
        STAGES=tiles.stages if length > cols else 1,
    )
    sums = PartialSum(weight, n_parts=shares * batch), PartialSum(bias, n_parts=shares * batch)
    all_inputs = range(4)  # the kernel reads them as contiguous
    return SplitPlan(new_launch, n_sums=2 * n_groups * count_slots(shares), copy=all_inputs, sums=sums)


def _empty_result(x: Tensor, options: GroupOptions, **_: object) -> Result:
    return Result(empty_like(x), stats=x.new_empty((2, x.shape[0], options.groups), dtype=torch.float32))


@rt.op_pass("group_norm_forward", outputs=_empty_result)
def forward(x: Tensor, parameters: Parameters, options: GroupOptions) -> Result:
    plan = _plan(layout(x), None, layout(parameters.weight), layout(parameters.bias), options, Wanted())
    return plan.forward(x, parameters, _empty_result(x, options))


@rt.op_pass("group_norm_backward", outputs=empty_grads)
def backward(
    x: Tensor, dy: Tensor, parameters: Parameters, stats: Tensor | None, options: GroupOptions, wanted: Wanted
) -> Grads:
    plan = _plan(layout(x), layout(dy), layout(parameters.weight), layout(parameters.bias), options, wanted)
    return plan.backward(x, dy, parameters, stats, wanted)
