"""The forward and the backward of the heads' norms with RoPE, on the kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad
from .._shared.partial_sums import plan_sum_of_parts
from ..rope import heads
from ..rope.heads import HeadFormat, empty_heads
from ..rope.reference import Pair
from .kernels import norm_rope_kernel
from .reference import NormRopeInputs, NormRopeOptions, check


class NormRopeGrads(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None


class _Plan(NamedTuple):
    launch: rt.Launch
    sum_parts: rt.Launch | None
    results: HeadFormat
    keeps_format: bool

    def empty_results(self, q: Tensor, k: Tensor) -> Pair:
        return (torch.empty_like(q), torch.empty_like(k)) if self.keeps_format else empty_heads(q, k, self.results)


@rt.planned
def _plan(
    q: Layout,
    k: Layout,
    cos: Layout,
    sin: Layout,
    q_weight: Layout | None,
    k_weight: Layout | None,
    dq: Layout | None,
    dk: Layout | None,
    options: NormRopeOptions,
    transposed: bool,
    weight_grads: bool = False,
) -> _Plan:
    """With dq and dk, for the backward."""
    check(q, k, cos, sin, q_weight, k_weight, options)
    rope = options.rope
    results = HeadFormat(q.dtype, k.dtype, transposed) if dq else HeadFormat(rope.q_dtype, rope.k_dtype, transposed)
    head_axis = rope.head_axis % len(q.shape)
    shape = heads.head_shape(q, k, head_axis)
    pairs, rest = max(8, rt.ceil_pow2(rope.rotary_dim // 2)), max(8, rt.ceil_pow2(shape.size - rope.rotary_dim))
    width = 2 * pairs + (rest if rope.rotary_dim < shape.size else 0)

    read = rt.widest_itemsize(q, k, dq, dk) * (2 if dq else 1)
    streamed = 2 * (read + max(results.q_dtype.itemsize, results.k_dtype.itemsize))
    pattern = rt.Pattern.HEAD_SUMS if dq else rt.Pattern.NORMED_HEADS
    fp32_values = (12 if dq else 4) + 2 * rope.interleaved
    tiles = rt.plan_tiles(rt.chip(q.device), pattern, width, streamed=streamed, fp32_values=fp32_values)
    rows = max(1, tiles.rows * tiles.cols // rt.ceil_pow2(width))
    q_rows, k_rows = min(rows, rt.ceil_pow2(shape.q_heads)), min(rows, rt.ceil_pow2(shape.k_heads))
    if not dq:
        tiles = tiles._replace(warps=max(1, tiles.warps * max(q_rows, k_rows) // rows))
    launch = rt.Launch(
        norm_rope_kernel,
        q.device,
        tiles,
        programs=tiles.grid(shape.n_tokens),
        copy=heads.strided_channels(q, k, cos, sin, q_weight, k_weight, dq, dk),
        n_tokens=shape.n_tokens,
        n_steps=shape.n_steps,
        **heads.input_and_output_strides(q, k, head_axis, transposed),
        **heads.head_strides("dq", dq or q, head_axis),
        **heads.head_strides("dk", dk or k, head_axis),
        **heads.table_strides("cos", cos),
        **heads.table_strides("sin", sin),
        eps=float(options.eps),
        offset=float(options.weight_offset),
        Q_HEADS=shape.q_heads,
        K_HEADS=shape.k_heads,
        SIZE=shape.size,
        HALF=rope.rotary_dim // 2,
        PER_PAIR=rope.per_pair,
        Q_ROWS=q_rows,
        K_ROWS=k_rows,
        PAIRS=pairs,
        REST=rest,
        START=rope.first_channel(shape.size),
        INTERLEAVED=rope.interleaved,
        STAGES=tiles.stages,
    )
    sum_parts = plan_sum_of_parts(q.device, n_parts=launch.programs, width=shape.size) if weight_grads else None
    return _Plan(launch, sum_parts, results, heads.keeps_format(q, k, results))


def _empty_outputs(inputs: NormRopeInputs, options: NormRopeOptions, transposed: bool) -> Pair:
    return empty_heads(inputs.q, inputs.k, HeadFormat(options.rope.q_dtype, options.rope.k_dtype, transposed))


@rt.op_pass("norm_rope_forward", outputs=_empty_outputs)
def forward(inputs: NormRopeInputs, options: NormRopeOptions, transposed: bool) -> Pair:
    q, k, cos, sin, q_weight, k_weight = inputs
    layouts = layout(q), layout(k), layout(cos), layout(sin), layout(q_weight), layout(k_weight)
    plan = _plan(*layouts, None, None, options, transposed)
    q_out, k_out = plan.empty_results(q, k)
    plan.launch(q, k, cos, sin, q_weight, k_weight, None, None, q_out, k_out, None)
    return q_out, k_out


def _with_weight_grads(head_grads: Pair, inputs: NormRopeInputs, wanted: bool) -> NormRopeGrads:
    dq, dk = head_grads
    return NormRopeGrads(dq, dk, empty_grad(inputs.q_weight, wanted), empty_grad(inputs.k_weight, wanted))


def _empty_grads(inputs: NormRopeInputs, transposed: bool, weight_grads: bool, **_: object) -> NormRopeGrads:
    like = HeadFormat(inputs.q.dtype, inputs.k.dtype, transposed)
    return _with_weight_grads(empty_heads(inputs.q, inputs.k, like), inputs, weight_grads)


@rt.op_pass("norm_rope_backward", outputs=_empty_grads)
def backward(
    inputs: NormRopeInputs, dq: Tensor, dk: Tensor, options: NormRopeOptions, *, transposed: bool, weight_grads: bool
) -> NormRopeGrads:
    q, k, cos, sin, q_weight, k_weight = inputs
    layouts = layout(q), layout(k), layout(cos), layout(sin), layout(q_weight), layout(k_weight)
    plan = _plan(*layouts, layout(dq), layout(dk), options, transposed, weight_grads)
    grads = _with_weight_grads(plan.empty_results(q, k), inputs, weight_grads)
    parts = q.new_empty((2 * plan.launch.programs, q.shape[-1]), dtype=torch.float32) if plan.sum_parts else None
    plan.launch(q, k, cos, sin, q_weight, k_weight, dq, dk, grads.q, grads.k, parts)
    if plan.sum_parts:
        plan.sum_parts(parts, grads.q_weight, grads.k_weight)
    return grads
