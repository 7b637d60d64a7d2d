"""The causal convolution's forward, backward and update, on the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad
from .._shared.partial_sums import PartialSum
from .kernels import WINDOW, taps_kernel, update_kernel, window_kernel
from .reference import IDENTITY, ConvOptions, check, check_state


class ConvInputs(NamedTuple):
    x: Tensor  #: `readable`, as dy is too
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None  #: contiguous, in int32


class ConvGrads(NamedTuple):
    x: Tensor
    transposed_weight: Tensor | None
    bias: Tensor | None


class Updated(NamedTuple):
    y: Tensor
    state: Tensor


class _Convolution(NamedTuple):
    """A launch, and how many parts of the parameters' gradients it leaves."""

    launch: rt.Launch
    n_parts: int
    by_tap: bool = False  #: whether it reads the weight transposed

    def __call__(self, inputs: ConvInputs, dy: Tensor | None, *results: Tensor | None) -> None:
        x, weight, bias, seq_idx = inputs
        weight = (weight.t() if self.by_tap else weight).contiguous()
        self.launch(x, weight, None if bias is None else bias.contiguous(), seq_idx, dy, *results)


class _BackwardPlan(NamedTuple):
    convolution: _Convolution
    weight_sum: PartialSum
    bias_sum: PartialSum


def readable(x: Tensor, options: ConvOptions) -> Tensor:
    """x, or a copy of it, with the contiguous axis that the options' kernel needs."""
    axis = 1 if options.channels_last else 2
    if x.stride(axis) == 1 or x.shape[axis] == 1:
        return x
    return x.transpose(axis, 2).contiguous().transpose(axis, 2)


def _window_tiles(chip: rt.Chip, x: Layout, *, is_backward: bool) -> rt.Tiles:
    """For a step of one token. `programs` is how many run at once."""
    streamed, fp32_values = x.dtype.itemsize * (2 + is_backward), 28 if is_backward else 16
    return rt.plan_tiles(chip, rt.Pattern.WINDOW, x.shape[1], streamed=streamed, fp32_values=fp32_values)


def _plan_window(x: Layout, dy: Layout | None, width: int, options: ConvOptions) -> _Convolution:
    batch, channels, n_tokens = x.shape
    tiles = _window_tiles(rt.chip(x.device), x, is_backward=dy is not None)
    trail = WINDOW - 1 if dy else 0
    lead, steps = WINDOW - 1 + trail, rt.ceil_div(n_tokens, options.dilation) + trail
    lanes = batch * options.dilation * rt.ceil_div(channels, tiles.cols)
    run = max(rt.ceil_div(steps, _count_runs(lanes, steps, lead, tiles.programs)), 1)
    n_rounds = rt.ceil_div(lead + run, tiles.unroll)
    n_runs = rt.ceil_div(steps, n_rounds * tiles.unroll - lead)
    launch = rt.Launch(
        window_kernel,
        x.device,
        tiles,
        programs=tiles.grid(lanes * n_runs),
        n_items=lanes * n_runs,
        n_tokens=n_tokens,
        n_runs=n_runs,
        n_rounds=n_rounds,
        x_batch_stride=x.strides[0],
        dy_batch_stride=dy.strides[0] if dy else 0,
        X_STRIDE=x.strides[2],
        DY_STRIDE=dy.strides[2] if dy else 0,
        ACTIVATION=options.activation,
        WIDTH=width,
        DILATION=options.dilation,
        CHANNELS=channels,
        LEAD=lead,
        UNFUSED=tiles.unfused,
        COLS=tiles.cols,
        UNROLL=tiles.unroll,
        STAGES=tiles.stages,
    )
    return _Convolution(launch, n_parts=batch * options.dilation * n_runs, by_tap=tiles.unfused)


def _count_runs(lanes: int, steps: int, lead: int, programs: int) -> int:
    """Into how many runs to cut each of `lanes` walks, so that the busiest program takes the fewest steps."""
    most = max(1, min(steps // lead, 4 * rt.ceil_div(programs, lanes)))
    return min(range(1, most + 1), key=lambda n: rt.ceil_div(lanes * n, programs) * (lead + rt.ceil_div(steps, n)))


def _plan_taps(x: Layout, dy: Layout | None, width: int, options: ConvOptions) -> _Convolution:
    batch, channels, n_tokens = x.shape
    length = 64 if n_tokens <= 64 else 1024  # two sizes of tile serve all lengths
    tiles = rt.plan_tiles(rt.chip(x.device), rt.Pattern.MAP, length, streamed=4 * x.dtype.itemsize, fp32_values=12)
    n_parts = batch * rt.ceil_div(n_tokens, tiles.cols)
    launch = rt.Launch(
        taps_kernel,
        x.device,
        tiles._replace(warps=rt.ceil_div(tiles.cols, 256)),
        programs=tiles.grid(n_parts * channels),
        n_items=n_parts * channels,
        n_tokens=n_tokens,
        n_x_batch=x.strides[0],
        n_x_row=x.strides[1],
        n_dy_batch=dy.strides[0] if dy else 0,
        n_dy_row=dy.strides[1] if dy else 0,
        step=options.dilation,
        ACTIVATION=options.activation,
        WIDTH=width,
        CHANNELS=channels,
        UNFUSED=tiles.unfused,
        COLS=tiles.cols,
        UNROLL=min(width, tiles.unroll),
    )
    return _Convolution(launch, n_parts)


@rt.planned
def _plan_forward(x: Layout, weight: Layout, bias: Layout | None, packed: bool, options: ConvOptions) -> _Convolution:
    return (_plan_window if options.channels_last else _plan_taps)(x, None, weight.width, options)


@rt.planned
def _plan_backward(
    x: Layout,
    dy: Layout,
    weight: Layout,
    bias: Layout | None,
    packed: bool,
    options: ConvOptions,
    weight_grad: bool,
    bias_grad: bool,
) -> _BackwardPlan:
    convolution = (_plan_window if options.channels_last else _plan_taps)(x, dy, weight.width, options)
    flat_weight = weight._replace(shape=(weight.n_rows * weight.width,), strides=(1,))
    return _BackwardPlan(
        convolution, PartialSum(flat_weight, convolution.n_parts), PartialSum(bias, convolution.n_parts)
    )


def _empty_like(x: Tensor, options: ConvOptions) -> Tensor:
    _, channels, n_tokens = x.shape
    strides = (channels * n_tokens, 1, channels) if options.channels_last else (channels * n_tokens, n_tokens, 1)
    return x.new_empty_strided(x.shape, strides)


@rt.op_pass("causal_conv_forward", outputs=lambda inputs, options: _empty_like(inputs.x, options))
def forward(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    x, weight, bias, seq_idx = inputs
    x = readable(x, options)
    y = _empty_like(x, options)
    convolution = _plan_forward(layout(x), layout(weight), layout(bias), seq_idx is not None, options)
    convolution(ConvInputs(x, weight, bias, seq_idx), None, y, None, None)
    return y


def _empty_grads(
    inputs: ConvInputs, options: ConvOptions, weight_grad: bool, bias_grad: bool, **_: object
) -> ConvGrads:
    return ConvGrads(
        x=_empty_like(inputs.x, options),
        transposed_weight=inputs.weight.new_empty(inputs.weight.shape[::-1]) if weight_grad else None,
        bias=empty_grad(inputs.bias, bias_grad),
    )


@rt.op_pass("causal_conv_backward", outputs=_empty_grads)
def backward(inputs: ConvInputs, dy: Tensor, options: ConvOptions, *, weight_grad: bool, bias_grad: bool) -> ConvGrads:
    x, weight, bias, seq_idx = inputs
    x, dy, packed = readable(x, options), readable(dy, options), seq_idx is not None
    plan = _plan_backward(layout(x), layout(dy), layout(weight), layout(bias), packed, options, weight_grad, bias_grad)
    grads = _empty_grads(inputs, options, weight_grad, bias_grad)
    weight_parts, bias_parts = plan.weight_sum.parts_for(grads.transposed_weight), plan.bias_sum.parts_for(grads.bias)
    plan.convolution(ConvInputs(x, weight, bias, seq_idx), dy, grads.x, weight_parts, bias_parts)
    plan.weight_sum.add_up(weight_parts, grads.transposed_weight)
    plan.bias_sum.add_up(bias_parts, grads.bias)
    if options.channels_last:
        return grads
    mirrored = ConvOptions(IDENTITY, dilation=-options.dilation)
    return grads._replace(x=forward(ConvInputs(grads.x, weight, None, seq_idx), mirrored))


@rt.planned
def _plan_update(x: Layout, state: Layout, weight: Layout, bias: Layout | None, activation: str) -> rt.Launch:
    check(x, weight, bias)
    check_state(x, state, weight)
    batch, channels, length = state.shape
    slots = max(length, weight.width)
    tiles = rt.plan_tiles(rt.chip(x.device), rt.Pattern.MAP, slots, streamed=16, fp32_values=8)
    cols = max(rt.ceil_pow2(slots), tiles.cols if tiles.unfused else 1)  # only Ascend pads a short row
    rows = max(1, tiles.rows * tiles.cols // cols)
    n_items, copies_x = batch * rt.ceil_div(channels, rows), x.strides[1] != 1
    return rt.Launch(
        update_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_items),
        copy=[0] if copies_x else [],
        n_items=n_items,
        x_stride=channels if copies_x else x.strides[0],
        ACTIVATION=activation,
        WIDTH=weight.width,
        LENGTH=length,
        CHANNELS=channels,
        UNFUSED=tiles.unfused,
        ROWS=rows,
        COLS=cols,
    )


def update_in_place(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """For one token and a contiguous state. A custom op cannot overwrite that, so it is not for compiled code."""
    launch = _plan_update(layout(x), layout(state), layout(weight), layout(bias), activation)
    y = x.new_empty(x.shape)
    launch(x, state, weight.contiguous(), None if bias is None else bias.contiguous(), y)
    torch.autograd.graph.increment_version(state)
    return y


def _empty_update(x: Tensor, state: Tensor, **_: object) -> Updated:
    return Updated(x.new_empty(x.shape), state.new_empty(state.shape))


@rt.op_pass("causal_conv_update", outputs=_empty_update)
def update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Updated:
    """For one token."""
    state = state.clone(memory_format=torch.contiguous_format)
    return Updated(update_in_place(x, state, weight, bias, activation), state)
