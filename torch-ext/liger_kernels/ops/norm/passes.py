"""The row norms' forward and backward on the kernels."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad, empty_like
from .._shared.partial_sums import plan_sum_of_parts
from .kernels import norm_backward_kernel, norm_forward_kernel, norm_row_means_kernel
from .reference import NormOptions, check


class NormResult(NamedTuple):
    output: Tensor
    summed: Tensor | None  #: x + residual, if there is a residual
    stats: Tensor | None  #: each row's 1 / deviation, then each row's mean if that is subtracted


class NormSaved(NamedTuple):
    """What the backward reads."""

    x: Tensor  #: what was normalised, which with a residual is the sum
    weight: Tensor | None
    stats: Tensor | None
    bias: Tensor | None = None
    gate: Tensor | None = None


class NormWanted(NamedTuple):
    """What the backward gives beside the gradients of the input and the gate."""

    weight_grad: bool = False
    bias_grad: bool = False
    recomputed: bool = False  #: the forward's output again, for a norm with neither a bias nor a gate


class NormGrads(NamedTuple):
    input: Tensor
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    recomputed: Tensor | None  #: no gradient: the forward's output again, in the shape of its gradient


class _ForwardPlan(NamedTuple):
    launch: rt.Launch
    is_like_x: bool  #: whether the output and the sum are `torch.empty_like(x)`, which costs the host least
    stats_shape: tuple[int, ...] | None


@rt.planned
def _plan_forward(
    x: Layout,
    residual: Layout | None,
    gate: Layout | None,
    weight: Layout | None,
    bias: Layout | None,
    factor: Layout | None,
    options: NormOptions,
    keep_stats: bool,
    adds_after: bool,
) -> _ForwardPlan:
    """`adds_after` changes no number here. It tells apart two launches that get None in different places."""
    check(x, weight, options, bias=bias, residual=residual, gate=gate, factor=factor)
    itemsize = max(rt.widest_itemsize(x, residual, gate), (options.out_dtype or x.dtype).itemsize)
    streamed = itemsize * (2 + 2 * bool(residual) + bool(gate))
    fp32_values = 3 + bool(residual) + 2 * bool(gate) + options.subtract_mean + 2 * bool(bias)
    packed = rt.Packed.at_most(streamed=streamed, fp32_values=fp32_values)
    if itemsize == 2 == rt.widest_itemsize(x, weight, bias) and not gate:  # measured
        for_residual = 0 if not residual else 4 if options.rounding == "llama" else 8
        packed = rt.Packed(18 + for_residual + 6 * bool(options.subtract_mean or bias), of_kept=2)
    tiles = rt.plan_tiles(
        rt.chip(x.device),
        rt.Pattern.ROWS,
        x.width,
        streamed=streamed,
        fp32_values=fp32_values,
        packed=packed,
    )
    launch = rt.Launch(
        norm_forward_kernel,
        x.device,
        tiles,
        programs=tiles.grid(rt.ceil_div(x.n_rows, tiles.rows)) if x.width else 0,
        copy=rt.uneven_rows(x, residual, gate, weight, bias),
        n_rows=x.n_rows,
        x_stride=rt.row_stride(x),
        residual_stride=rt.row_stride(residual),
        gate_stride=rt.row_stride(gate),
        eps=float(options.eps),
        offset=float(options.weight_offset),
        WIDTH=x.width,
        CENTER=options.subtract_mean,
        ROUND=options.rounding == "llama",
        ACTIVATION=options.activation,
        ROWS=tiles.rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
        KEEP=tiles.keep and x.width <= tiles.cols,
    )
    keeps_dtype = options.out_dtype is None and (residual is None or residual.dtype == x.dtype)
    return _ForwardPlan(launch, x.is_contiguous and keeps_dtype, _stats_shape(x, options) if keep_stats else None)


def _stats_shape(x: rt.TensorLike, options: NormOptions) -> tuple[int, ...]:
    return (2 if options.subtract_mean else 1, *x.shape[:-1])


def _empty_stats(x: Tensor, options: NormOptions) -> Tensor:
    return x.new_empty(_stats_shape(x, options), dtype=torch.float32)


def _empty_result(
    x: Tensor, options: NormOptions, residual: Tensor | None, keep_stats: bool, **_: object
) -> NormResult:
    summed = stats = None
    if residual is not None:
        summed = empty_like(x, torch.promote_types(x.dtype, residual.dtype))
    if keep_stats:
        stats = _empty_stats(x, options)
    return NormResult(empty_like(x if summed is None else summed, options.out_dtype), summed, stats)


@rt.op_pass("norm_forward", outputs=_empty_result)
def forward(
    x: Tensor,
    weight: Tensor | None,
    options: NormOptions,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    keep_stats: bool = False,
) -> NormResult:
    launch, is_like_x, stats_shape = _plan_forward(
        layout(x),
        None if residual is None else layout(residual),  # each call that is spared shows in decoding
        None if gate is None else layout(gate),
        layout(weight),
        None if bias is None else layout(bias),
        None,
        options,
        keep_stats,
        False,
    )
    if is_like_x:
        output, summed = torch.empty_like(x), None if residual is None else torch.empty_like(x)
        stats = None if stats_shape is None else x.new_empty(stats_shape, dtype=torch.float32)
    else:
        output, summed, stats = _empty_result(x, options, residual, keep_stats)
    launch(x, residual, gate, weight, bias, None, output, summed, stats)
    return tuple.__new__(NormResult, (output, summed, stats))  # in half the constructor's time


def _empty_total(x: Tensor, residual: Tensor, options: NormOptions, keep_stats: bool, **_: object) -> NormResult:
    dtype = torch.promote_types(options.out_dtype or x.dtype, residual.dtype)
    return NormResult(empty_like(x, dtype), None, _empty_stats(x, options) if keep_stats else None)


@rt.op_pass("norm_add_forward", outputs=_empty_total)
def forward_with_add(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    options: NormOptions,
    factor: Tensor | None = None,
    *,
    keep_stats: bool = False,
) -> NormResult:
    """`(residual + norm(x)) * factor`, where `factor` has one element."""
    plan = _plan_forward(
        layout(x), layout(residual), None, layout(weight), None, layout(factor), options, keep_stats, True
    )
    result = _empty_total(x, residual, options, keep_stats)
    plan.launch(x, residual, None, weight, None, factor, *result)
    return result


class _BackwardPlan(NamedTuple):
    row_means: rt.Launch | None  #: for rows that are wider than a tile
    main: rt.Launch
    sum_parts: rt.Launch | None  #: if a parameter wants its gradient
    n_parts: int


@rt.planned
def _plan_backward(
    x: Layout,
    dy: Layout,
    summed_grad: Layout | None,
    gate: Layout | None,
    weight: Layout | None,
    bias: Layout | None,
    factor: Layout | None,
    options: NormOptions,
    wanted: NormWanted,
) -> _BackwardPlan:
    more_outputs = wanted.recomputed + bool(factor)
    streamed = rt.widest_itemsize(x, dy, gate) * (3 + bool(summed_grad) + 2 * bool(gate) + more_outputs)
    fp32_values = 4 + bool(summed_grad) + 4 * bool(gate) + wanted.bias_grad + options.subtract_mean
    plan_tiles = partial(rt.plan_tiles, rt.chip(x.device), width=x.width, streamed=streamed, fp32_values=fp32_values)
    packed = rt.Packed.at_most(streamed=streamed, fp32_values=fp32_values)
    if rt.widest_itemsize(x, dy, summed_grad, weight) == 2 and not gate:  # measured, with `summed_grad` and without
        packed = rt.Packed(26 + 8 * more_outputs + 6 * (options.subtract_mean or wanted.bias_grad), of_kept=2)
    tiles = plan_tiles(rt.Pattern.SUMS, packed=packed)
    row_tiles, column_tiles = rt.ceil_div(x.n_rows, tiles.rows), rt.ceil_div(x.width, tiles.cols)
    shares = min(row_tiles, max(1, tiles.programs // max(column_tiles, 1)))
    launch = partial(
        rt.Launch,
        device=x.device,
        tiles=tiles,
        n_rows=x.n_rows,
        x_stride=rt.row_stride(x),
        dy_stride=rt.row_stride(dy),
        gate_stride=rt.row_stride(gate),
        offset=float(options.weight_offset),
        WIDTH=x.width,
        CENTER=options.subtract_mean,
        ACTIVATION=options.activation,
        ROWS=tiles.rows,
        COLS=tiles.cols,
    )
    main = launch(
        norm_backward_kernel,
        programs=shares * column_tiles,
        copy=rt.uneven_rows(x, dy, summed_grad, gate, weight),
        d_summed_stride=rt.row_stride(summed_grad),
        SUM_DW=wanted.weight_grad,
        SUM_DB=wanted.bias_grad,
        ROUND=wanted.recomputed and options.rounding == "llama",
        STAGES=tiles.stages,
        KEEP=tiles.keep,
    )
    row_means = None
    if column_tiles > 1:
        programs = plan_tiles(rt.Pattern.ROWS).grid(row_tiles)
        row_means = launch(norm_row_means_kernel, programs=programs, copy=rt.uneven_rows(x, dy, gate, weight))
    n_sums = wanted.weight_grad + wanted.bias_grad
    sum_parts = plan_sum_of_parts(x.device, n_parts=shares, width=x.width) if n_sums else None
    return _BackwardPlan(row_means, main, sum_parts, n_parts=shares * n_sums)


def _empty_grads(saved: NormSaved, dy: Tensor, wanted: NormWanted, **_: object) -> NormGrads:
    return NormGrads(
        input=empty_like(saved.x),
        gate=None if saved.gate is None else empty_like(saved.gate),
        weight=empty_grad(saved.weight, wanted.weight_grad),
        bias=empty_grad(saved.bias, wanted.bias_grad),
        recomputed=empty_like(dy) if wanted.recomputed else None,
    )


@rt.op_pass("norm_backward", outputs=_empty_grads)
def backward(
    saved: NormSaved, dy: Tensor, options: NormOptions, wanted: NormWanted, *, summed_grad: Tensor | None = None
) -> NormGrads:
    """`summed_grad` reaches the norm's input by another way, the residual's, and is added to its gradient."""
    return _backward(saved, dy, options, wanted, summed_grad, factor=None, scaled_dy=None)


class NormAddGrads(NamedTuple):
    of_norm: NormGrads
    residual: Tensor


def _empty_grads_with_factor(saved: NormSaved, dy: Tensor, wanted: NormWanted, **_: object) -> NormAddGrads:
    return NormAddGrads(_empty_grads(saved, dy, wanted), residual=empty_like(dy))


@rt.op_pass("norm_add_backward", outputs=_empty_grads_with_factor)
def backward_with_factor(
    saved: NormSaved, dy: Tensor, options: NormOptions, wanted: NormWanted, factor: Tensor
) -> NormAddGrads:
    """For `forward_with_add`. Without a factor, `backward` serves, and the residual's gradient is dy itself."""
    scaled_dy = empty_like(dy)
    return NormAddGrads(_backward(saved, dy, options, wanted, None, factor, scaled_dy), residual=scaled_dy)


def _backward(
    saved: NormSaved,
    dy: Tensor,
    options: NormOptions,
    wanted: NormWanted,
    summed_grad: Tensor | None,
    factor: Tensor | None,
    scaled_dy: Tensor | None,
) -> NormGrads:
    x, weight, stats, bias, gate = saved
    plan = _plan_backward(
        layout(x),
        layout(dy),
        layout(summed_grad),
        layout(gate),
        layout(weight),
        layout(bias),
        layout(factor),
        options,
        wanted,
    )
    grads = _empty_grads(saved, dy, wanted)
    means = parts = None
    if plan.row_means:
        means = _empty_stats(x, options)
        plan.row_means(x, dy, gate, weight, stats, factor, means)
    if plan.sum_parts:
        parts = x.new_empty((plan.n_parts, x.shape[-1]), dtype=torch.float32)
    outputs = grads.input, grads.gate, scaled_dy, grads.recomputed, parts
    plan.main(x, dy, summed_grad, gate, weight, stats, means, factor, *outputs)
    if plan.sum_parts:
        plan.sum_parts(parts, grads.weight, grads.bias)
    return grads
