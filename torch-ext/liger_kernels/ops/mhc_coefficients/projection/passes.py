"""The plans of the projection's forward and backward, for contiguous tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from .... import _runtime as rt
from ...._runtime import Layout
from ..._shared.streams import count_tokens
from ..reference import MhcOptions
from .kernels import mhc_project_backward_kernel, mhc_project_kernel

_MOST_LOGITS = 128  # for a kernel's own matmul, which holds a sum for each
_SLAB_ELEMENTS = 2**23  # of the streams, in fp32 at once
_SPAN = 2048
_FORWARD_TILES = rt.Tiles(rows=128, cols=64, programs=rt.MAX_GPU_GRID, warps=4, stages=4)
_BACKWARD_TILES = rt.Tiles(rows=32, cols=128, programs=4, warps=4, stages=3)


def _padded_logits(n_logits: int) -> int:
    return max(16, rt.ceil_pow2(n_logits))  # the least that `tl.dot` takes


def _multiplies_in_kernel(x: Layout, tiles: rt.Tiles, n_logits: int) -> bool:
    return not tiles.unfused and x.dtype.itemsize == 2 and n_logits <= _MOST_LOGITS


def _fitted(tiles: rt.Tiles, chip: rt.Chip, width: int, n_logits: int, *, streamed: int) -> rt.Tiles:
    """A GPU's tiles for this shape and this chip's shared memory."""
    cols = max(16, min(tiles.cols * 32 // max(32, _padded_logits(n_logits)), rt.ceil_pow2(width)))
    stages = min(tiles.stages, chip.buffer // (tiles.rows * cols * streamed))
    return tiles._replace(cols=cols, stages=max(1, stages))


def _as_linear(weight: Tensor, options: MhcOptions) -> Tensor:
    return weight.t() if options.features_first else weight


class Sums(NamedTuple):
    """Each has a part for every span of the features."""

    products: Tensor  #: (spans, tokens, logits)
    squares: Tensor  #: (spans, tokens)


class Projection:
    """The forward's plan."""

    def __init__(self, x: Layout, options: MhcOptions) -> None:
        chip, n_features = rt.chip(x.device), x.shape[-2] * x.width
        self.n_tokens, self.n_logits, self.options = count_tokens(x), options.count_logits(x.shape[-2]), options
        tiles = rt.plan_tiles(chip, rt.Pattern.STREAM, n_features, streamed=x.dtype.itemsize, fp32_values=4)
        self.in_kernel = _multiplies_in_kernel(x, tiles, self.n_logits)
        span = rt.ceil_div(n_features, tiles.cols) * tiles.cols
        if self.in_kernel:
            tiles = _fitted(_FORWARD_TILES, chip, n_features, self.n_logits, streamed=4)
            span = min(rt.ceil_pow2(max(n_features, tiles.cols)), max(_SPAN, rt.ceil_pow2(n_features) // 16))
        self.n_spans = rt.ceil_div(n_features, span)
        self.launch = rt.Launch(
            mhc_project_kernel,
            x.device,
            tiles,
            programs=tiles.grid(rt.ceil_div(self.n_tokens, tiles.rows) * self.n_spans),
            n_tokens=self.n_tokens,
            FEATURES=n_features,
            M=self.n_logits,
            FEATURES_FIRST=options.features_first,
            SPAN=span,
            LOGITS=_padded_logits(self.n_logits),
            ROWS=tiles.rows,
            COLS=tiles.cols,
            STAGES=tiles.stages,
        )

    def __call__(self, x: Tensor, weight: Tensor) -> Sums:
        squares = x.new_empty((self.n_spans, self.n_tokens), dtype=torch.float32)
        products = squares.new_empty((self.n_spans, self.n_tokens, self.n_logits))
        if self.in_kernel:
            self.launch(x, weight, products, squares)
            return Sums(products, squares)
        self.launch(x, None, None, squares)
        matrix = _as_linear(weight, self.options).float().t()
        rows = max(1, self.n_tokens if x.dtype == torch.float32 else _SLAB_ELEMENTS // len(matrix))
        for slab, result in zip(x.view(-1, len(matrix)).split(rows), products[0].split(rows), strict=True):
            rt.add_product(result, slab.float(), matrix, overwrite=True)
        return Sums(products, squares)


class StreamGrads(NamedTuple):
    """All that the streams' gradient is made of."""

    products: Tensor  #: the gradient of (tokens, logits), in the streams' dtype
    decay: Tensor  #: for each token, the multiple of its streams that they get through the norm
    pre: Tensor
    layer_input: Tensor | None  #: the gradient of the streams' sum, weighted by `pre`
    residual: Tensor | None  #: what the streams have got from their mixing


class ProjectionBackward:
    """The backward's plan."""

    def __init__(self, x: Layout, options: MhcOptions) -> None:
        chip, n_tokens, n_streams = rt.chip(x.device), count_tokens(x), x.shape[-2]
        n_logits, self.options = options.count_logits(n_streams), options
        tiles = rt.plan_tiles(chip, rt.Pattern.MAP, x.width, streamed=4 * x.dtype.itemsize, fp32_values=5)
        self.in_kernel = _multiplies_in_kernel(x, tiles, n_logits)
        wanted_programs = 8 * chip.cores if tiles.unfused else tiles.programs
        if self.in_kernel:
            wanted_programs = _BACKWARD_TILES.programs * chip.cores
            tiles = _fitted(_BACKWARD_TILES, chip, x.width, n_logits, streamed=8)._replace(programs=tiles.programs)
        column_tiles = n_streams * rt.ceil_div(x.width, tiles.cols)
        self.n_shares = max(1, min(wanted_programs // column_tiles, rt.ceil_div(n_tokens, tiles.rows)))
        self.launch = rt.Launch(
            mhc_project_backward_kernel,
            x.device,
            tiles,
            programs=tiles.grid(column_tiles * self.n_shares),
            n_tokens=n_tokens,
            n_shares=self.n_shares,
            N=n_streams,
            WIDTH=x.width,
            M=n_logits,
            FEATURES_FIRST=options.features_first,
            LOGITS=_padded_logits(n_logits),
            SLOTS=rt.ceil_pow2(n_streams),
            ROWS=tiles.rows,
            COLS=tiles.cols,
            STAGES=tiles.stages,
        )

    def __call__(self, x: Tensor, weight: Tensor, grads: StreamGrads, dx: Tensor, dweight: Tensor | None) -> None:
        """Fills `dx`, which may be `grads.residual`, and `dweight`."""
        others = grads.decay, grads.pre, grads.layer_input, grads.residual
        if self.in_kernel:
            parts = None if dweight is None else x.new_empty((self.n_shares, *weight.shape), dtype=torch.float32)
            self.launch(x, weight, grads.products, *others, dx, parts)
            if dweight is not None and parts is not None:
                torch.sum(parts, 0, out=dweight) if dweight.dtype == parts.dtype else dweight.copy_(parts.sum(0))
            return
        self.launch(x, None, None, *others, dx, None)
        matrix = _as_linear(weight, self.options).to(x.dtype)
        rows = x.view(-1, matrix.shape[1])
        rt.add_product(dx.view(rows.shape), grads.products, matrix)
        if dweight is not None:
            left, right = (rows, grads.products) if self.options.features_first else (grads.products, rows)
            rt.add_product(dweight, left.t(), right, overwrite=True)
