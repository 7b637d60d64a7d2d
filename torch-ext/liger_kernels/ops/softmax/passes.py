"""The forward and the backward of softmax and sparsemax, on the kernels."""

import math

from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .kernels import softmax_backward_kernel, softmax_forward_kernel
from .reference import SoftmaxOptions


@rt.planned
def _plan(x_or_dy: Layout, options: SoftmaxOptions, *, backward: bool) -> rt.Launch:
    """The width is often a number of tokens, so only the tile's is compiled in."""
    n_rows, width = x_or_dy.n_rows, x_or_dy.width
    streamed, fp32_values = x_or_dy.dtype.itemsize * (2 + backward), 6 + 2 * options.sparse + options.causal
    tiles = rt.plan_tiles(
        rt.chip(x_or_dy.device), rt.Pattern.ROWS, rt.ceil_pow2(width), streamed=streamed, fp32_values=fp32_values
    )
    matrices, height = (math.prod(x_or_dy.shape[:-2]), width) if options.causal else (1, n_rows)
    n_tiles = matrices * rt.ceil_div(height, tiles.rows) if width else 0
    return rt.Launch(
        softmax_backward_kernel if backward else softmax_forward_kernel,
        x_or_dy.device,
        tiles,
        programs=tiles.grid(n_tiles),
        copy=rt.uneven_rows(x_or_dy),
        n_tiles=n_tiles,
        n_rows=n_rows,
        width=width,
        above=options.rows_above,
        stride=rt.row_stride(x_or_dy),
        SPARSE=options.sparse,
        CAUSAL=options.causal,
        WHOLE=width <= tiles.cols,
        ROWS=tiles.rows,
        COLS=tiles.cols,
    )


def _with_more_rows(x: Tensor, rows: int) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-2] + rows, x.shape[-1])) if rows else empty_like(x)


@rt.op_pass("softmax_forward", outputs=lambda x, options: _with_more_rows(x, options.rows_above))
def forward(x: Tensor, options: SoftmaxOptions) -> Tensor:
    y = _with_more_rows(x, options.rows_above)
    if options.rows_above:
        y[..., : options.rows_above, :].zero_()
    _plan(layout(x), options, backward=False)(x, y)
    return y


@rt.op_pass("softmax_backward", outputs=lambda y, dy, options: _with_more_rows(y, -options.rows_above))
def backward(y: Tensor, dy: Tensor, options: SoftmaxOptions) -> Tensor:
    dx = _with_more_rows(y, -options.rows_above)
    _plan(layout(dy), options, backward=True)(dy, y.contiguous(), dx)
    return dx
