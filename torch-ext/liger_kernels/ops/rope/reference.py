"""RoPE in PyTorch. Where `sin` is None, `cos` holds complex numbers as pairs of reals."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32

Pair = tuple[Tensor, Tensor]


class RopeOptions(NamedTuple):
    q_dtype: torch.dtype  #: of the results
    k_dtype: torch.dtype
    head_axis: int
    rotary_dim: int  #: how many of a head's channels turn
    per_pair: bool = False  #: whether the tables have a value for each pair of channels, not for each channel
    interleaved: bool = False  #: whether a channel pairs with its neighbour, not with one in the other half
    reverse: bool = False  #: whether it turns the other way
    #: A multimodal table is three: time, height and width. These count the pairs that follow the first two.
    time_pairs: int | None = None
    height_pairs: int = 0
    trailing: bool = False  #: whether the channels that turn are a head's last, not its first
    #: For interleaved pairs: whether the result, and a table for each channel, have them split into halves.
    regroups: bool = False

    def first_channel(self, size: int) -> int:
        """Of those that turn, in a head of this size."""
        return size - self.rotary_dim if self.trailing else 0


def without(values: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*values[:axis], *values[axis + 1 :])


def check(
    q: rt.TensorLike, k: rt.TensorLike, cos: rt.TensorLike, sin: rt.TensorLike | None, options: RopeOptions
) -> None:
    rt.check_floats(q=q, k=k, cos=cos, sin=sin)
    rt.check_shape(cos.shape, sin=sin)
    head_axis, rotary_dim = options.head_axis, options.rotary_dim
    rank, size = len(q.shape), q.shape[-1]
    if rank not in (3, 4):
        raise ValueError(f"q must have 3 or 4 axes, not shape {tuple(q.shape)}")
    if not rt.is_integer(head_axis) or not -rank <= head_axis < rank or head_axis % rank == rank - 1:
        raise ValueError(f"unsqueeze_dim must be the axis of q's heads, one before its last, not {head_axis!r}")
    shape = without(q.shape, head_axis % rank)
    if len(k.shape) != rank or without(k.shape, head_axis % rank) != shape:
        raise ValueError(f"k must have q's shape {tuple(q.shape)}, its heads aside, not {tuple(k.shape)}")
    if not rt.is_integer(rotary_dim) or rotary_dim % 2 or not 0 <= rotary_dim <= size:
        raise ValueError(f"rotary_dim, by default cos's width, must be even and at most q's {size}, not {rotary_dim!r}")
    if options.regroups and not options.interleaved:
        raise ValueError("regroups is for interleaved pairs")
    width = rotary_dim // 2 if options.per_pair and sin is not None else rotary_dim
    lead = () if options.time_pairs is None else (3,)
    got = tuple(cos.shape)
    tokens = got[len(lead) : -1]
    fits = len(tokens) == rank - 2 and all(n == 1 or n == full for n, full in zip(tokens, shape[:-1], strict=True))
    if not fits or got[: len(lead)] != lead or got[-1] != width:
        name = "the frequencies, as pairs of reals," if sin is None else "cos"
        raise ValueError(f"{name} must have shape {(*lead, *shape[:-1], width)} or a batch of 1, not {got}")


def _paired_channels(x: Tensor, options: RopeOptions) -> Pair:
    """The first channel of each pair, and the second."""
    end = options.rotary_dim
    if options.interleaved:
        return x[..., 0:end:2], x[..., 1:end:2]
    return x[..., : end // 2], x[..., end // 2 : end]


def _mixed_sections(table: Tensor, options: RopeOptions) -> Tensor:
    if options.time_pairs is None:
        return table
    time, height, width = table.unbind()
    first, second = options.time_pairs, options.time_pairs + options.height_pairs
    return torch.cat((time[..., :first], height[..., first:second], width[..., second:]), -1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor | None, dtype: torch.dtype, options: RopeOptions) -> Tensor:
    wide = at_least_fp32(torch.promote_types(x.dtype, cos.dtype))
    of_result = options._replace(interleaved=False) if options.regroups else options

    def for_each_channel(table: Tensor) -> list[Tensor]:
        both = (table, table) if options.per_pair else _paired_channels(table, of_result)
        return [_mixed_sections(half, options).to(wide).unsqueeze(options.head_axis) for half in both]

    if sin is None:
        cos, sin = _paired_channels(cos, options)
    cos1, cos2 = for_each_channel(cos)
    sin1, sin2 = for_each_channel(-sin if options.reverse else sin)
    start = options.first_channel(x.shape[-1])
    x1, x2 = _paired_channels(x[..., start:].to(wide), options)
    turned = (x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)
    y = torch.stack(turned, -1).flatten(-2) if of_result.interleaved else torch.cat(turned, -1)
    parts = x[..., :start], y, x[..., start + options.rotary_dim :]
    return torch.cat([part.to(dtype) for part in parts], -1)  # the only rounding


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions) -> Pair:
    return _turned(q, cos, sin, options.q_dtype, options), _turned(k, cos, sin, options.k_dtype, options)
