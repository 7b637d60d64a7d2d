"""One rank's part of a vocabulary that is sharded over a process group, and the collectives between these parts.

Every rank has the same tokens and computes the same loss from what they share. So a gradient that arrives from the loss
is whole on every rank, and only that of the hidden states has to be added up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt


class Shard(NamedTuple):
    """It holds only plain values, so that it can key a plan and pass through a custom op."""

    group: str = ""  #: the process group's name, or nothing where the vocabulary is whole
    rank: int = 0
    ranks: int = 1
    first: int = 0  #: the id of this rank's first word
    widest: int = 0  #: the most words that any rank has. Chunks are sized for it, so all ranks walk in step.
    vocabulary: int = 0  #: the words of all ranks, without padding

    def words(self, own: int) -> int:
        """Of all ranks, given how many this one has."""
        return self.vocabulary if self.group else own

    def own_part(self, per_word: Tensor | None, own: int) -> Tensor | None:
        return per_word[self.first : self.first + own] if self.group and per_word is not None else per_word


WHOLE = Shard()


def from_each_rank(values: Tensor, shard: Shard) -> Tensor:
    """With a new first axis for the ranks."""
    return rt.private.all_gather(values.contiguous(), shard.ranks, shard.group).view(shard.ranks, *values.shape)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[Shard], values: Tensor, shard: Shard) -> Tensor:
        ctx.state = shard
        return from_each_rank(values, shard)

    @staticmethod
    def backward(ctx: rt.Context[Shard], grad: Tensor) -> tuple[Tensor, None]:
        rt.first_order_only("a loss over a sharded vocabulary")
        return grad[ctx.state.rank], None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[None], values: Tensor, shard: Shard) -> Tensor:
        return rt.private.all_reduce(values.clone(memory_format=torch.contiguous_format), shard.group)

    @staticmethod
    def backward(ctx: rt.Context[None], grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[Shard], hidden: Tensor, shard: Shard) -> Tensor:
        ctx.state = shard
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: rt.Context[Shard], grad: Tensor) -> tuple[Tensor, None]:
        return rt.private.all_reduce(grad.contiguous(), ctx.state.group), None


def gathered(values: Tensor, shard: Shard) -> Tensor:
    """`from_each_rank`, differentiable."""
    return rt.apply(_Gathered, values, shard)


def summed(values: Tensor, shard: Shard) -> Tensor:
    """Over the ranks, differentiable."""
    return rt.apply(_Summed, values, shard) if shard.group and values.numel() else values


def shared(hidden: Tensor, shard: Shard) -> Tensor:
    """The hidden states, for a loss alone to read: the gradient that it makes is summed over the ranks in place."""
    return rt.apply(_Shared, hidden, shard) if hidden.requires_grad and torch.is_grad_enabled() else hidden
