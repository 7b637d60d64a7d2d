"""The forward and backward of the streams' mixing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad, empty_like
from .._shared.streams import GpuTile, count_tokens, not_contiguous, plan_streams
from .kernels import mhc_post_backward_kernel, mhc_post_kernel
from .reference import check

_FORWARD_TILE = GpuTile(elements=4096, warps=4)
_BACKWARD_TILE = GpuTile(elements=2048, warps=1)


class PostGrads(NamedTuple):
    x: Tensor | None  #: None without a mixing, where it is the output's gradient
    f_out: Tensor
    h_post: Tensor
    mixing: Tensor | None


@rt.planned
def _plan_forward(x: Layout, f_out: Layout, h_post: Layout, mixing: Layout | None, dtype: torch.dtype) -> rt.Launch:
    check(x, f_out, h_post, mixing)
    n_tokens, n_streams = count_tokens(x), x.shape[-2]
    streamed = 3 * max(rt.widest_itemsize(x, f_out), dtype.itemsize)
    tiles = plan_streams(x, n_streams, _FORWARD_TILE, streamed=streamed, fp32_values=4)
    return rt.Launch(
        mhc_post_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_tokens * rt.ceil_div(x.width, tiles.cols)),
        copy=not_contiguous(x, f_out, h_post, mixing),
        n_tokens=n_tokens,
        N=n_streams,
        WIDTH=x.width,
        SLOTS=tiles.rows,
        COLS=tiles.cols,
    )


@rt.planned
def _plan_backward(x: Layout | None, f_out: Layout, h_post: Layout, mixing: Layout | None, dy: Layout) -> rt.Launch:
    n_tokens, n_streams = count_tokens(dy), dy.shape[-2]
    tiles = plan_streams(dy, n_streams, _BACKWARD_TILE, streamed=4 * rt.widest_itemsize(x, f_out, dy), fp32_values=4)
    return rt.Launch(
        mhc_post_backward_kernel,
        dy.device,
        tiles,
        programs=tiles.grid(n_tokens),
        copy=not_contiguous(x, f_out, h_post, mixing, dy),
        n_tokens=n_tokens,
        N=n_streams,
        WIDTH=dy.width,
        SLOTS=tiles.rows,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )


def _empty_output(x: Tensor, dtype: torch.dtype, **_: object) -> Tensor:
    return empty_like(x, dtype)


@rt.op_pass("mhc_post_forward", outputs=_empty_output)
def forward(x: Tensor, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, dtype: torch.dtype) -> Tensor:
    launch = _plan_forward(layout(x), layout(f_out), layout(h_post), layout(mixing), dtype)
    output = _empty_output(x, dtype)
    launch(x, f_out, h_post, mixing, output)
    return output


def _empty_grads(x: Tensor | None, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, **_: object) -> PostGrads:
    return PostGrads(empty_grad(x, True), empty_like(f_out), empty_like(h_post), empty_grad(mixing, True))


@rt.op_pass("mhc_post_backward", outputs=_empty_grads)
def backward(x: Tensor | None, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, dy: Tensor) -> PostGrads:
    """`x` is None where `mixing` is."""
    launch = _plan_backward(layout(x), layout(f_out), layout(h_post), layout(mixing), layout(dy))
    grads = _empty_grads(x, f_out, h_post, mixing)
    launch(x, f_out, h_post, mixing, dy, *grads)
    return grads
