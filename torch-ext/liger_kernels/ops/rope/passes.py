"""RoPE's forward and backward on the kernel. The backward is the transposed rotation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from . import heads
from .heads import HeadFormat, empty_heads
from .kernels import rope_kernel
from .reference import Pair, RopeOptions, check


class _Plan(NamedTuple):
    launch: rt.Launch
    results: HeadFormat
    keeps_format: bool


def _plan(
    q: Layout, k: Layout, cos: Layout, sin: Layout | None, options: RopeOptions, results: HeadFormat, *, backward: bool
) -> _Plan:
    check(q, k, cos, sin, options)
    head_axis, half, multimodal = (
        options.head_axis % len(q.shape),
        options.rotary_dim // 2,
        options.time_pairs is not None,
    )
    shape = heads.head_shape(q, k, head_axis)
    streamed = 2 * max(q.dtype.itemsize + results.q_dtype.itemsize, k.dtype.itemsize + results.k_dtype.itemsize)
    fp32_values = 6 if options.interleaved or multimodal else 4
    tiles = rt.plan_tiles(
        rt.chip(q.device), rt.Pattern.HEADS, options.rotary_dim, streamed=streamed, fp32_values=fp32_values
    )
    q_rows, k_rows = min(tiles.rows, rt.ceil_pow2(shape.q_heads)), min(tiles.rows, rt.ceil_pow2(shape.k_heads))
    launch = rt.Launch(
        rope_kernel,
        q.device,
        tiles._replace(warps=max(1, tiles.warps * max(q_rows, k_rows) // tiles.rows)),
        programs=tiles.grid(shape.n_tokens),
        copy=heads.strided_channels(q, k, cos, sin),
        n_tokens=shape.n_tokens,
        n_steps=shape.n_steps,
        **heads.input_and_output_strides(q, k, head_axis, results.transposed),
        **heads.table_strides("cos", cos, multimodal=multimodal),
        **heads.table_strides("sin", sin or cos, multimodal=multimodal),
        cos_axis=heads.section_stride(cos, multimodal=multimodal),
        sin_axis=heads.section_stride(sin or cos, multimodal=multimodal),
        Q_HEADS=shape.q_heads,
        K_HEADS=shape.k_heads,
        SIZE=shape.size,
        HALF=half,
        SECOND=half if options.time_pairs is None else options.time_pairs,
        THIRD=half if options.time_pairs is None else options.time_pairs + options.height_pairs,
        INTERLEAVED=options.interleaved,
        PER_PAIR=options.per_pair,
        REVERSE=options.reverse,
        BACKWARD=backward,
        Q_ROWS=q_rows,
        K_ROWS=k_rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )
    return _Plan(launch, results, heads.keeps_format(q, k, results))


@rt.planned
def _plan_forward(
    q: Layout, k: Layout, cos: Layout, sin: Layout | None, options: RopeOptions, transposed: bool
) -> _Plan:
    return _plan(q, k, cos, sin, options, HeadFormat(options.q_dtype, options.k_dtype, transposed), backward=False)


@rt.planned
def _plan_backward(
    dq: Layout, dk: Layout, cos: Layout, sin: Layout | None, options: RopeOptions, inputs: HeadFormat
) -> _Plan:
    return _plan(dq, dk, cos, sin, options, inputs, backward=True)


def _launch(plan: _Plan, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None) -> Pair:
    if plan.keeps_format:
        q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    else:
        q_out, k_out = empty_heads(q, k, plan.results)
    plan.launch(q, k, cos, sin, q_out, k_out)
    return q_out, k_out


def _empty_outputs(q: Tensor, k: Tensor, options: RopeOptions, transposed: bool, **_: object) -> Pair:
    return empty_heads(q, k, HeadFormat(options.q_dtype, options.k_dtype, transposed))


@rt.op_pass("rope_forward", outputs=_empty_outputs)
def forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions, transposed: bool) -> Pair:
    plan = _plan_forward(layout(q), layout(k), layout(cos), layout(sin), options, transposed)
    return _launch(plan, q, k, cos, sin)


@rt.op_pass("rope_backward", outputs=lambda dq, dk, inputs, **_: empty_heads(dq, dk, inputs))
def backward(dq: Tensor, dk: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions, inputs: HeadFormat) -> Pair:
    """`inputs` is the format of the forward's q and k, which their gradients take."""
    plan = _plan_backward(layout(dq), layout(dk), layout(cos), layout(sin), options, inputs)
    return _launch(plan, dq, dk, cos, sin)
