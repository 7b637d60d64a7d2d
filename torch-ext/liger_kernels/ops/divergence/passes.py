"""The divergences' forward and backward on the kernel. `upstream` is the gradient of the result."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .kernels import divergence_kernel
from .reference import DivergenceOptions


class SumAndGrad(NamedTuple):
    sum: Tensor  #: of all the terms, with shape (1,)
    x_grad: Tensor


class RowStats(NamedTuple):
    """The `token_stats` that turn logits into log-probabilities, for those rows that need it."""

    x: Tensor | None
    y: Tensor | None
    hard_loss: Tensor | None


@rt.planned
def _plan(
    x: Layout, y: Layout, upstream: Layout | None, out: Layout | None, options: DivergenceOptions, *, logits: bool
) -> rt.Launch:
    """`out` gets x's gradient, for an `upstream` with a factor for each loss or for each term; without, the terms."""
    each_term = upstream is not None and len(upstream.shape) == 2
    streamed = (x.dtype.itemsize + y.dtype.itemsize) * (1 + logits) + 4 * (bool(out) + each_term + options.hard_loss)
    pattern = rt.Pattern.STREAM if logits or options.kind == "jsd" else rt.Pattern.SWEEP
    tiles = rt.plan_tiles(rt.chip(x.device), pattern, x.width, streamed=streamed, fp32_values=16 + 8 * logits)
    return rt.Launch(
        divergence_kernel,
        x.device,
        tiles,
        programs=tiles.grid(x.n_rows),
        copy=rt.uneven_rows(x, y, upstream),
        n_rows=x.n_rows,
        x_stride=rt.row_stride(x),
        y_stride=rt.row_stride(y),
        upstream_stride=rt.row_stride(upstream),
        out_stride=rt.row_stride(out),
        scale=options.scale,
        beta=options.beta,
        alpha=1 - options.beta,
        eps=options.eps,
        WIDTH=x.width,
        KIND=options.kind,
        EACH=each_term,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )


def _row_sums(
    x: Tensor, y: Tensor, labels: Tensor, upstream: Tensor | None, out: Tensor | None, options: DivergenceOptions
) -> Tensor:
    sums = x.new_zeros(len(labels), dtype=torch.float32)
    launch = _plan(layout(x), layout(y), layout(upstream), layout(out), options, logits=False)
    launch(x, y, upstream, labels.contiguous(), None, None, None, sums, out)
    return sums


def _empty_output(x: Tensor, each_term: bool = False, **_: object) -> Tensor:
    return empty_like(x, torch.float32) if each_term else x.new_empty(1, dtype=torch.float32)


@rt.op_pass("divergence_forward", outputs=_empty_output)
def forward(x: Tensor, y: Tensor, labels: Tensor, options: DivergenceOptions, *, each_term: bool) -> Tensor:
    """Each term, or their sum with shape (1,)."""
    if not each_term:
        return _row_sums(x, y, labels, None, None, options).sum(0, keepdim=True)
    terms = _empty_output(x, each_term=True)
    _row_sums(x, y, labels, None, terms, options)
    return terms


@rt.op_pass("divergence_backward", outputs=lambda x, **_: SumAndGrad(_empty_output(x), empty_like(x)))
def backward(x: Tensor, y: Tensor, labels: Tensor, upstream: Tensor, options: DivergenceOptions) -> SumAndGrad:
    """It needs nothing from the forward, and finds the sum on its way."""
    x_grad = empty_like(x)
    return SumAndGrad(_row_sums(x, y, labels, upstream, x_grad, options).sum(0, keepdim=True), x_grad)


def fill_sums_of_logits(
    sums: Tensor,
    logits: Tensor,
    y: Tensor,
    labels: Tensor,
    stats: RowStats,
    upstream: Tensor | None,
    gradient: Tensor,
    options: DivergenceOptions,
) -> None:
    """Each row's divergence. With an `upstream`, it also writes the logits' `gradient`, which may be in their place."""
    out = None if upstream is None else gradient
    launch = _plan(layout(logits), layout(y), layout(upstream), layout(out), options, logits=True)
    launch(logits, y, upstream, labels, stats.x, stats.y, stats.hard_loss, sums, out)
