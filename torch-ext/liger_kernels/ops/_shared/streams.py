"""A token's several residual streams as one tile: a row for each stream, and some of the columns."""

import math
from typing import NamedTuple

from ... import _runtime as rt
from ..._runtime import Layout, TensorLike, jit, tl


@jit
def stream_rows(N: tl.constexpr, SLOTS: tl.constexpr):
    """The streams' numbers, and which of them exist, both as columns."""
    streams = tl.arange(0, SLOTS)[:, None]
    return streams, streams < N


class GpuTile(NamedTuple):
    """What a kernel wants on a GPU."""

    elements: int
    warps: int
    stages: int = 1


def plan_streams(x: Layout, n_streams: int, on_gpu: GpuTile, *, streamed: int, fp32_values: int) -> rt.Tiles:
    """The tile's `rows` are the streams, padded to a power of two. The other arguments are `plan_tiles`'s."""
    slots, chip = rt.ceil_pow2(n_streams), rt.chip(x.device)
    tiles = rt.plan_tiles(chip, rt.Pattern.MAP, x.width, streamed=streamed * slots, fp32_values=fp32_values * slots)
    if tiles.unfused:
        return tiles._replace(rows=slots)
    cols = max(16, min(rt.ceil_pow2(x.width), on_gpu.elements // slots))
    warps = max(1, min(on_gpu.warps, cols // 128))
    stages = min(on_gpu.stages, 1 + chip.buffer // (2 * slots * cols * streamed))
    return rt.Tiles(slots, cols, rt.MAX_GPU_GRID, warps, stages)


def count_tokens(x: TensorLike) -> int:
    """For a tensor of shape (..., streams, width)."""
    return math.prod(x.shape[:-2])


def check_streams(x: TensorLike) -> None:
    if len(x.shape) < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"x must have shape (..., streams, width), with neither of the two 0, not {tuple(x.shape)}")


def not_contiguous(*tensors: Layout | None) -> list[int]:
    """For a `Launch`'s `copy`."""
    return [i for i, tensor in enumerate(tensors) if tensor is not None and not tensor.is_contiguous]
