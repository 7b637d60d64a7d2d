"""The layout of q, k and their tables, as the kernels of `rope` and `norm_rope` take it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import Layout, is_integer
from .reference import Pair, without


class HeadFormat(NamedTuple):
    """How a new q and k, or their gradients, lie in memory."""

    q_dtype: torch.dtype
    k_dtype: torch.dtype
    transposed: bool  #: whether the two axes before the last are swapped, as in attention's views of q and k


class HeadShape(NamedTuple):
    n_tokens: int
    n_steps: int  #: tokens in a sequence
    q_heads: int
    k_heads: int
    size: int


def lies_transposed(strides: Sequence[int]) -> bool:
    return len(strides) > 2 and bool(strides[-3] < strides[-2])


def is_transposed(q: Tensor) -> bool:
    return lies_transposed(q.stride())


def without_heads(q: Tensor, head_axis: int) -> Tensor:
    """A k for a q that turns by itself."""
    shape = list(q.shape)
    if not is_integer(head_axis) or not -len(shape) <= head_axis < len(shape):
        raise ValueError(f"unsqueeze_dim must be the axis of the heads, not {head_axis!r}")
    shape[head_axis] = 0
    return q.new_empty(shape)


def head_shape(q: Layout, k: Layout, head_axis: int) -> HeadShape:
    batch, steps, size = (1, *without(q.shape, head_axis))[-3:]  # the batch may be left out
    return HeadShape(batch * steps, steps, q_heads=q.shape[head_axis], k_heads=k.shape[head_axis], size=size)


def dense_strides(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    outer, inner, size = shape[-3:]
    strides = (size, outer * size, 1) if transposed else (inner * size, size, 1)
    return (outer * inner * size, *strides) if len(shape) == 4 else strides


def empty_heads(q: Tensor, k: Tensor, like: HeadFormat) -> Pair:
    return (
        q.new_empty_strided(q.shape, dense_strides(q.shape, like.transposed), dtype=like.q_dtype),
        k.new_empty_strided(k.shape, dense_strides(k.shape, like.transposed), dtype=like.k_dtype),
    )


def keeps_format(q: Layout, k: Layout, like: HeadFormat) -> bool:
    """Whether `torch.empty_like`, which is quicker, puts each element where `empty_heads` does."""
    same_strides = all(
        length == 1 or stride == dense
        for x in (q, k)
        for length, stride, dense in zip(x.shape, x.strides, dense_strides(x.shape, like.transposed), strict=True)
    )
    return same_strides and q.dtype == like.q_dtype and k.dtype == like.k_dtype


def _needs_copy(tensor: Layout) -> bool:
    return tensor.width > 1 and tensor.strides[-1] != 1


def strided_channels(*tensors: Layout | None) -> list[int]:
    """For a `Launch`'s `copy`: the kernels read any view whose last axis is contiguous."""
    return [i for i, tensor in enumerate(tensors) if tensor is not None and _needs_copy(tensor)]


def _strides_as_read(tensor: Layout) -> list[int]:
    """An axis of length 1 gets 0, which also broadcasts it."""
    strides = torch.empty(tensor.shape, device="meta").stride() if _needs_copy(tensor) else tensor.strides
    return [0 if length == 1 else stride for length, stride in zip(tensor.shape, strides, strict=True)]


def head_strides(name: str, x: Layout, head_axis: int) -> dict[str, int]:
    """The kernel's arguments for this tensor."""
    strides = _strides_as_read(x)
    batch, step, _ = (0, *without(strides, head_axis))[-3:]
    return {f"{name}_batch": batch, f"{name}_step": step, f"{name}_head": strides[head_axis]}


def input_and_output_strides(q: Layout, k: Layout, head_axis: int, transposed: bool) -> dict[str, int]:
    arguments: dict[str, int] = {}
    for name, x in (("q", q), ("k", k)):
        arguments |= head_strides(name, x, head_axis)
        arguments |= head_strides(f"{name}_out", x._replace(strides=dense_strides(x.shape, transposed)), head_axis)
    return arguments


def table_strides(name: str, table: Layout, *, multimodal: bool = False) -> dict[str, int]:
    strides = _strides_as_read(table)
    batch, step, _ = (0, *(strides[1:] if multimodal else strides))[-3:]
    return {f"{name}_batch": batch, f"{name}_step": step}


def section_stride(table: Layout, *, multimodal: bool) -> int:
    """The distance between the three tables of a multimodal one."""
    return _strides_as_read(table)[0] if multimodal else 0
