"""The layout of q, k and their rotary tables: its checks, and the strides that the kernels take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import Spec, check_floats, check_shape

#: head_axis, rotary_dim, per_pair, interleaved, reverse, then the lengths of a multimodal table's first two
#: sections (-1, -1 for a plain table)
Options = tuple[int, int, bool, bool, bool, int, int]


def without(values: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*values[:axis], *values[axis + 1 :])


def check(q: Any, k: Any, cos: Any, sin: Any, options: Options) -> None:
    head_axis, rotary_dim, per_pair, _, _, first, _ = options
    check_floats(q=q, k=k, cos=cos, sin=sin)
    check_shape(cos.shape, sin=sin)
    rank, size = len(q.shape), q.shape[-1]
    if rank not in (3, 4):
        raise ValueError(f"q must have 3 or 4 axes, not shape {tuple(q.shape)}")
    if not isinstance(head_axis, int) or not -rank <= head_axis < rank or head_axis % rank == rank - 1:
        raise ValueError(f"unsqueeze_dim must be the axis of q's heads, one before its last, not {head_axis!r}")
    shape = without(q.shape, head_axis % rank)
    if len(k.shape) != rank or without(k.shape, head_axis % rank) != shape:
        raise ValueError(f"k must have q's shape {tuple(q.shape)}, its heads aside, not {tuple(k.shape)}")
    if not isinstance(rotary_dim, (int, torch.SymInt)) or rotary_dim % 2 or not 0 <= rotary_dim <= size:
        raise ValueError(f"rotary_dim, by default cos's width, must be even and at most q's {size}, not {rotary_dim!r}")
    width = rotary_dim // 2 if per_pair and sin is not None else rotary_dim
    lead, got = (3,) if first >= 0 else (), tuple(cos.shape)
    tokens = got[len(lead) : -1]
    fits = len(tokens) == rank - 2 and all(n == 1 or n == full for n, full in zip(tokens, shape[:-1], strict=True))
    if not fits or got[: len(lead)] != lead or got[-1] != width:
        name = "the frequencies, as pairs of reals," if sin is None else "cos"
        raise ValueError(f"{name} must have shape {(*lead, *shape[:-1], width)} or a batch of 1, not {got}")


def dense(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """Strides with no gaps; `transposed` swaps the two axes before the last, as attention's views of q and k do."""
    outer, inner, size = shape[-3:]
    strides = (size, outer * size, 1) if transposed else (inner * size, size, 1)
    return (outer * inner * size, *strides) if len(shape) == 4 else strides


def head_strides(name: str, shape: Sequence[int], strides: Sequence[int], head_axis: int) -> dict[str, int]:
    """The kernel's batch, step and head strides. An axis of length 1 gets 0, which also broadcasts it."""
    strides = [0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]
    batch, step = (0, *without(strides, head_axis))[-3:-1]
    return {f"{name}_batch": batch, f"{name}_step": step, f"{name}_head": strides[head_axis]}


def empty(x: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype == x.dtype and strides == x.stride():
        return torch.empty_like(x)
    return x.new_empty_strided(x.shape, strides, dtype=dtype)


def readable(*tensors: Any) -> tuple[list[Any], list[int]]:
    """The specs as a kernel will see them, and the positions of those that are copied for their last axis's stride."""
    copy = [i for i, t in enumerate(tensors) if t and t.shape[-1] > 1 and t.strides[-1] != 1]
    specs = list(tensors)
    for i in copy:
        specs[i] = specs[i]._replace(strides=torch.empty(specs[i].shape, device="meta").stride())
    return specs, copy


def strides_of(
    q: Spec, k: Spec, cos: Spec, sin: Spec, head_axis: int, transposed: bool, multimodal: bool
) -> dict[str, int]:
    """The kernels' arguments for q, k, their dense results and the tables."""
    arguments: dict[str, int] = {}
    for name, x in (("q", q), ("k", k)):
        arguments |= head_strides(name, x.shape, x.strides, head_axis)
        arguments |= head_strides(f"{name}_out", x.shape, dense(x.shape, transposed), head_axis)
    for name, table in (("cos", cos), ("sin", sin)):
        shape, strides = (table.shape, table.strides) if multimodal else ((1, *table.shape), (0, *table.strides))
        arguments |= head_strides(name, shape, strides, 0)
        arguments[f"{name}_axis"] = arguments.pop(f"{name}_head")
    return arguments
