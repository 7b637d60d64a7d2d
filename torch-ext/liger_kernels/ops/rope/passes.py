"""RoPE's forward and backward on the kernel. The backward is the transposed rotation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from . import heads
from .heads import HeadFormat, HeadShape, empty_heads
from .kernels import rope_kernel
from .reference import Pair, RopeOptions, check

_WHOLE_HEAD_SIZES = (64, 128, 256)


class _HeadTiles(NamedTuple):
    """The heads and the tokens in a tile of q and of k."""

    q_rows: int
    k_rows: int
    q_steps: int = 0  #: 0 for one token at a time, with each half of a head copied by itself
    k_steps: int = 0
    is_dense: bool = False  #: whether every tensor lies token by token, with no gaps


class _Plan(NamedTuple):
    launch: rt.Launch
    results: HeadFormat
    keeps_format: bool


def _plan_head_tiles(chip: rt.Chip, n_heads: int, size: int, itemsize: int) -> rt.Tiles | None:
    """A row for each token, of as many whole heads as fit and divide `n_heads`."""
    for group in range(n_heads, 0, -1):
        if n_heads % group == 0:
            # Two rows of the tables come with each token's heads.
            streamed, fp32_values = (rt.ceil_div(n * (group + 2), group) for n in (2 * itemsize, 3))
            tiles = rt.plan_tiles(
                chip,
                rt.Pattern.ROWS,
                group * size,
                streamed=streamed,
                fp32_values=fp32_values,
                packed=rt.Packed.at_most(streamed=streamed, fp32_values=fp32_values),
            )
            if tiles.cols == group * size and tiles.keep:
                return tiles
    return None


def _plan_whole_heads(chip: rt.Chip, shape: HeadShape, strides: dict[str, int], itemsize: int) -> _HeadTiles | None:
    """None for decoding, for tables or tensors that repeat one step, and where no head makes a tile."""
    steps = [strides[f"{name}_step"] for name in ("q", "k", "cos", "sin")]
    if shape.size not in _WHOLE_HEAD_SIZES or not all(steps):
        return None
    q_tiles = _plan_head_tiles(chip, shape.q_heads, shape.size, itemsize)
    k_tiles = _plan_head_tiles(chip, shape.k_heads, shape.size, itemsize) if shape.k_heads else q_tiles
    if q_tiles is None or k_tiles is None:
        return None
    counts = {
        "q": shape.q_heads,
        "q_out": shape.q_heads,
        "k": shape.k_heads,
        "k_out": shape.k_heads,
        "cos": 1,
        "sin": 1,
    }
    is_dense = all(
        strides[f"{name}_step"] == count * shape.size and (count == 1 or strides[f"{name}_head"] == shape.size)
        for name, count in counts.items()
        if count
    )
    return _HeadTiles(q_tiles.cols // shape.size, k_tiles.cols // shape.size, q_tiles.rows, k_tiles.rows, is_dense)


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
    strides = {
        **heads.input_and_output_strides(q, k, head_axis, results.transposed),
        **heads.table_strides("cos", cos, multimodal=multimodal),
        **heads.table_strides("sin", sin or cos, multimodal=multimodal),
    }
    head_tiles = _HeadTiles(q_rows, k_rows)
    is_as_in_llama = options.rotary_dim == shape.size and not (options.interleaved or options.per_pair or multimodal)
    if tiles.unfused and is_as_in_llama and sin is not None:
        itemsize = max(rt.widest_itemsize(q, k, cos, sin), results.q_dtype.itemsize, results.k_dtype.itemsize)
        head_tiles = _plan_whole_heads(rt.chip(q.device), shape, strides, itemsize) or head_tiles
    launch = rt.Launch(
        rope_kernel,
        q.device,
        tiles._replace(warps=max(1, tiles.warps * max(q_rows, k_rows) // tiles.rows)),
        programs=tiles.grid(shape.n_tokens),
        copy=heads.strided_channels(q, k, cos, sin),
        n_tokens=shape.n_tokens,
        n_steps=shape.n_steps,
        **strides,
        cos_axis=heads.section_stride(cos, multimodal=multimodal),
        sin_axis=heads.section_stride(sin or cos, multimodal=multimodal),
        Q_HEADS=shape.q_heads,
        K_HEADS=shape.k_heads,
        SIZE=shape.size,
        START=options.first_channel(shape.size),
        HALF=half,
        SECOND=half if options.time_pairs is None else options.time_pairs,
        THIRD=half if options.time_pairs is None else options.time_pairs + options.height_pairs,
        INTERLEAVED=options.interleaved and not (options.regroups and backward),
        OUT_INTERLEAVED=options.interleaved and (backward or not options.regroups),
        PER_PAIR=options.per_pair,
        REVERSE=options.reverse,
        BACKWARD=backward,
        Q_ROWS=head_tiles.q_rows,
        K_ROWS=head_tiles.k_rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
        Q_STEPS=head_tiles.q_steps,
        K_STEPS=head_tiles.k_steps,
        DENSE=head_tiles.is_dense,
    )
    return _Plan(launch, results, heads.keeps_format(q, k, results))


@rt.planned
def _plan_forward(
    q: Layout, k: Layout, cos: Layout, sin: Layout | None, options: RopeOptions, transposed: bool | None
) -> _Plan:
    if transposed is None:
        transposed = heads.lies_transposed(q.strides)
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
def forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions, transposed: bool | None
) -> Pair:
    """With None the results are transposed if q is. That spares the host a look, but a compiler may lay q out anew."""
    plan = _plan_forward(layout(q), layout(k), layout(cos), layout(sin), options, transposed)
    return _launch(plan, q, k, cos, sin)


@rt.op_pass("rope_backward", outputs=lambda dq, dk, inputs, **_: empty_heads(dq, dk, inputs))
def backward(dq: Tensor, dk: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions, inputs: HeadFormat) -> Pair:
    """`inputs` is the format of the forward's q and k, which their gradients take."""
    plan = _plan_backward(layout(dq), layout(dk), layout(cos), layout(sin), options, inputs)
    return _launch(plan, dq, dk, cos, sin)
