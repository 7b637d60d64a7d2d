"""The forward and backward of the streams' weighted sum."""

from typing import NamedTuple

from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad, empty_like
from .._shared.streams import GpuTile, count_tokens, not_contiguous, plan_streams
from .kernels import mhc_pre_backward_kernel, mhc_pre_kernel
from .reference import check

_FORWARD_TILE = GpuTile(elements=4096, warps=4)
_BACKWARD_TILE = GpuTile(elements=8192, warps=4)


class PreGrads(NamedTuple):
    x: Tensor | None
    h_pre: Tensor


@rt.planned
def _plan_forward(x: Layout, h_pre: Layout) -> rt.Launch:
    check(x, h_pre)
    n_tokens, n_streams = count_tokens(x), x.shape[-2]
    tiles = plan_streams(x, n_streams, _FORWARD_TILE, streamed=2 * x.dtype.itemsize, fp32_values=3)
    return rt.Launch(
        mhc_pre_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_tokens * rt.ceil_div(x.width, tiles.cols)),
        copy=not_contiguous(x, h_pre),
        n_tokens=n_tokens,
        N=n_streams,
        WIDTH=x.width,
        SLOTS=tiles.rows,
        COLS=tiles.cols,
    )


@rt.planned
def _plan_backward(x: Layout, h_pre: Layout, dy: Layout, x_grad: bool) -> rt.Launch:
    n_tokens, n_streams = count_tokens(x), x.shape[-2]
    tiles = plan_streams(x, n_streams, _BACKWARD_TILE, streamed=(2 + x_grad) * x.dtype.itemsize, fp32_values=4)
    return rt.Launch(
        mhc_pre_backward_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_tokens),
        copy=not_contiguous(x, h_pre, dy),
        n_tokens=n_tokens,
        N=n_streams,
        WIDTH=x.width,
        SLOTS=tiles.rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )


def _empty_output(x: Tensor, **_: object) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


@rt.op_pass("mhc_pre_forward", outputs=_empty_output)
def forward(x: Tensor, h_pre: Tensor) -> Tensor:
    launch = _plan_forward(layout(x), layout(h_pre))
    output = _empty_output(x)
    launch(x, h_pre, output)
    return output


def _empty_grads(x: Tensor, h_pre: Tensor, x_grad: bool, **_: object) -> PreGrads:
    return PreGrads(x=empty_grad(x, x_grad), h_pre=empty_like(h_pre))


@rt.op_pass("mhc_pre_backward", outputs=_empty_grads)
def backward(x: Tensor, h_pre: Tensor, dy: Tensor, *, x_grad: bool) -> PreGrads:
    launch = _plan_backward(layout(x), layout(h_pre), layout(dy), x_grad)
    grads = _empty_grads(x, h_pre, x_grad)
    launch(x, h_pre, dy, grads.x, grads.h_pre)
    return grads
