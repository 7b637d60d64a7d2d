"""The forward and the backward of a head's statistics, on the kernels. `upstream` is the statistics' gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ... import _runtime as rt
from ..token_stats.passes import backward_in_place, fill_stats
from ..token_stats.reference import StatsOptions, zero_stats
from .chunks import Chunks, LinearGrads, LinearWanted, Memory, bytes_a_token, chunk_length, empty_grads, parts
from .reference import Head, n_kept

#: Tokens with which a chunk's matmuls have their full speed. More only save passes over the weight's gradient.
_AMPLE_TOKENS = 2048


class StatsAndGrads(NamedTuple):
    stats: Tensor
    grads: LinearGrads


class Visit(NamedTuple):
    """A computation of one chunk's logits, and what is done with them."""

    part: slice  #: of the kept tokens
    finds_stats: bool
    differentiates: bool


def _token_bytes(head: Head) -> int:
    return bytes_a_token(head.linear.hidden, head.columns, gathered=head.kept is not None)


def even_length(head: Head, max_bytes: int) -> int:
    return chunk_length(n_kept(head.labels, head.kept), _token_bytes(head), max_bytes)


class _Walk:
    """One walk over the chunks. `labels` and `stats` are the kept tokens'."""

    def __init__(self, head: Head, length: int, wanted: LinearWanted, memory: Memory, first: slice | None) -> None:
        self.head = head
        self.chunks = Chunks(head.linear, length, kept=head.kept, wanted=wanted, accum_dtype=memory.accum_dtype)
        self.queued = None if first is None else self.chunks.logits(first)  # first of all: the device may be idle
        self.labels = self.of_kept(head.labels)
        self.stats = zero_stats(self.labels)

    def of_kept(self, per_token: Tensor) -> Tensor:
        return (per_token if self.head.kept is None else per_token[self.head.kept]).contiguous()

    def logits(self, part: slice) -> Tensor:
        logits, self.queued = self.queued, None
        return self.chunks.logits(part) if logits is None else logits

    def find_stats(self, logits: Tensor, part: slice, options: StatsOptions) -> None:
        fill_stats(self.stats[part], logits, self.labels[part], self.head.class_weight, options, self.head.shard)

    def differentiate(
        self, logits: Tensor, part: slice, upstream: Tensor, options: StatsOptions, *, find_stats: bool, by_prob: bool
    ) -> None:
        labels, class_weight, stats = self.labels[part], self.head.class_weight, self.stats[part]
        backward_in_place(
            logits,
            labels,
            class_weight,
            stats,
            upstream[part],
            options,
            self.head.shard,
            find_stats=find_stats,
            by_prob=by_prob,
        )
        self.chunks.carry_back(part)

    def all_stats(self) -> Tensor:
        kept = self.head.kept
        return self.stats if kept is None else zero_stats(self.head.labels).index_copy_(0, kept, self.stats)

    def finish(self) -> StatsAndGrads:
        grads = self.chunks.grads()
        return StatsAndGrads(self.all_stats(), grads)


def _even_walk(head: Head, wanted: LinearWanted, memory: Memory) -> tuple[_Walk, list[slice]]:
    max_bytes = memory.max_bytes if wanted.weight else min(memory.max_bytes, _AMPLE_TOKENS * _token_bytes(head))
    length = even_length(head, max_bytes)
    chunks = list(parts(n_kept(head.labels, head.kept), length))
    return _Walk(head, length, wanted, memory, first=next(iter(chunks), None)), chunks


@rt.op_pass("linear_stats_forward", outputs=lambda head, **_: zero_stats(head.labels))
def forward(head: Head, options: StatsOptions, memory: Memory) -> Tensor:
    walk, chunks = _even_walk(head, LinearWanted(), memory)
    for part in chunks:
        walk.find_stats(walk.logits(part), part, options)
    return walk.all_stats()


def _empty_results(head: Head, wanted: LinearWanted, **_: object) -> StatsAndGrads:
    return StatsAndGrads(zero_stats(head.labels), empty_grads(head.linear, wanted))


@rt.op_pass("linear_stats_backward", outputs=_empty_results)
def backward(
    head: Head, upstream: Tensor, options: StatsOptions, memory: Memory, wanted: LinearWanted, *, by_prob: bool = False
) -> StatsAndGrads:
    """It needs nothing from the forward, and finds the statistics on its way.

    `by_prob` multiplies a token's upstream by its label's probability.
    """
    walk, chunks = _even_walk(head, wanted, memory)
    upstream = walk.of_kept(upstream)
    for part in chunks:
        walk.differentiate(walk.logits(part), part, upstream, options, find_stats=True, by_prob=by_prob)
    return walk.finish()


def backward_from_stats(
    head: Head,
    upstream_from: Callable[[Tensor], Tensor],
    visits: Sequence[Visit],
    options: StatsOptions,
    memory: Memory,
    wanted: LinearWanted,
) -> StatsAndGrads:
    """`backward` where the upstream depends on the statistics. `upstream_from` gets those of the kept tokens so far."""
    length = max((visit.part.stop - visit.part.start for visit in visits), default=1)
    walk = _Walk(head, length, wanted, memory, first=visits[0].part if visits else None)
    for part, finds_stats, differentiates in visits:
        logits = walk.logits(part)
        if finds_stats:
            walk.find_stats(logits, part, options)
        if finds_stats and differentiates:  # the visits that only differentiate come right after such a one
            upstream = upstream_from(walk.stats)
        if differentiates:
            walk.differentiate(logits, part, upstream, options, find_stats=False, by_prob=False)
        del logits  # or the buffer would outlive the walk
    return walk.finish()
