"""The convolution's forward and backward on the kernel. The backward is the forward with the window mirrored."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .kernels import convolution_kernel
from .reference import Window


class ConvolutionGrads(NamedTuple):
    input: Tensor
    weight: Tensor | None


class _Plan(NamedTuple):
    launch: rt.Launch
    tiles_a_matrix: int


@rt.planned
def _plan(x: Layout, weight: Layout, bias: Layout | None, forward_x: Layout | None, window: Window) -> _Plan:
    batch, channels, height, width = x.shape
    tall, wide = weight.shape[2:]
    cols = min(rt.ceil_pow2(window.out_width), 512)
    tiles = rt.plan_tiles(rt.chip(x.device), rt.Pattern.ROWS, cols, streamed=3 * x.dtype.itemsize, fp32_values=6)
    tiles_a_matrix = window.out_height * rt.ceil_div(window.out_width, tiles.cols)
    n_tiles = batch * channels * tiles_a_matrix
    launch = rt.Launch(
        convolution_kernel,
        x.device,
        tiles._replace(warps=1),  # so that a tap's sum needs no barrier
        programs=tiles.grid(n_tiles),
        copy=range(4),  # the kernel reads all its inputs as contiguous
        n_tiles=n_tiles,
        channels=channels,
        height=height,
        width=width,
        **window._asdict(),
        TALL=tall,
        WIDE=wide,
        COLS=tiles.cols,
    )
    return _Plan(launch, tiles_a_matrix)


def _empty_output(x: Tensor, window: Window, **_: object) -> Tensor:
    return x.new_empty((*x.shape[:2], window.out_height, window.out_width))


@rt.op_pass("convolution_forward", outputs=_empty_output)
def forward(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    output = _empty_output(x, window)
    _plan(layout(x), layout(weight), layout(bias), None, window).launch(x, weight, bias, None, output, None)
    return output


def _empty_grads(dy: Tensor, weight: Tensor, x: Tensor | None, mirrored: Window) -> ConvolutionGrads:
    return ConvolutionGrads(_empty_output(dy, mirrored), weight=None if x is None else empty_like(weight))


@rt.op_pass("convolution_backward", outputs=_empty_grads)
def backward(dy: Tensor, weight: Tensor, x: Tensor | None, mirrored: Window) -> ConvolutionGrads:
    """The weight gets its gradient if the forward's x is given."""
    plan = _plan(layout(dy), layout(weight), None, layout(x), mirrored)
    grads = _empty_grads(dy, weight, x, mirrored)
    if grads.weight is None:
        plan.launch(dy, weight, None, None, grads.input, None)
    else:
        parts = dy.new_zeros((*dy.shape[:2], plan.tiles_a_matrix, *weight.shape[1:]), dtype=torch.float32)
        plan.launch(dy, weight, None, x, grads.input, parts)
        grads.weight.copy_(parts.sum((0, 2)))
    return grads
