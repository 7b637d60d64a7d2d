"""`linear_stats` with two more results from the same matmuls: chosen logits, and the sum of squared probabilities."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from ..token_stats import reference as token_stats
from ..token_stats.passes import backward_in_place, forward
from ..token_stats.reference import LOG_SUM, TOP, StatsOptions, scaled_and_capped, zero_stats
from ..token_stats.shards import Shard, summed
from .chunks import Chunks, Linear, LinearWanted, Memory, bytes_a_token, chunk_length, parts, wanted_of
from .passes import even_length
from .reference import Head, among_all_tokens, for_each_chunk, logits_function, only_kept, stats_bytes


class Request(NamedTuple):
    options: StatsOptions
    memory: Memory
    sum_squares: bool


class Details(NamedTuple):
    stats: Tensor  #: (tokens, COLUMNS)
    chosen_logits: Tensor  #: (tokens, k), in fp32, before the scale and the cap
    log_sum_squares: Tensor  #: (tokens,), without a gradient. Zeros unless it is requested.


def _chosen(logits: Tensor, ids: Tensor) -> Tensor:
    """A rank that has only padding gets zeros, in a graph like the others', so that its backward keeps in step."""
    return (logits if logits.shape[1] else F.pad(logits, (0, 1))).gather(1, ids)


def _doubled(options: StatsOptions) -> StatsOptions:
    return StatsOptions(scale=2 * options.scale, softcap=2 * options.softcap)


def _log_sum_squares(stats: Tensor, doubled: Tensor) -> Tensor:
    """The log-sum-exp of 2z, less twice that of z. The maxima cancel apart from the sums, so nothing is lost."""
    difference = doubled - 2 * stats
    return difference[:, TOP] + difference[:, LOG_SUM]


def _reference(head: Head, ids: Tensor, request: Request) -> Details:
    linear, options = head.linear, request.options
    logits_of = logits_function(linear.weight, linear.bias, request.memory.accum_dtype)

    def chunk(hidden: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = logits_of(hidden)
        logits = logits.to(at_least_fp32(logits.dtype))
        log_sum_squares = logits.new_zeros(len(logits))
        stats = token_stats.reference(logits, labels, None, options, head.shard)
        if request.sum_squares and head.shard.group:
            doubled = token_stats.reference(logits.detach(), labels, None, _doubled(options), head.shard)
            log_sum_squares = _log_sum_squares(stats.detach(), doubled)
        elif request.sum_squares:
            log_probs = scaled_and_capped(logits.detach(), options).log_softmax(-1)
            log_sum_squares = (2 * log_probs).logsumexp(-1).where(labels >= 0, 0)
        return stats, _chosen(logits, ids), log_sum_squares

    per_token = linear.hidden, head.labels, ids
    results = for_each_chunk(chunk, per_token, token_bytes=stats_bytes(head), max_bytes=request.memory.max_bytes)
    return Details(*(torch.cat(column) for column in zip(*results, strict=True)))


class _State(NamedTuple):
    request: Request
    wanted: LinearWanted
    shard: Shard


class _LinearDetails(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        ids: Tensor,
        request: Request,
        shard: Shard,
    ) -> tuple[Tensor, Tensor, Tensor]:
        linear, stats = Linear(hidden, weight, bias), zero_stats(labels)
        chosen_logits, log_sum_squares = stats.new_empty(ids.shape), stats.new_zeros(len(labels))
        length = even_length(Head(linear, labels, shard), request.memory.max_bytes)
        chunks = Chunks(linear, length)
        for part in parts(len(labels), length):
            logits = chunks.logits(part)
            stats[part] = forward(logits, labels[part], None, request.options, shard)
            chosen_logits[part] = _chosen(logits, ids[part])
            if request.sum_squares:
                doubled = forward(logits, labels[part], None, _doubled(request.options), shard)
                log_sum_squares[part] = _log_sum_squares(stats[part], doubled)
        ctx.save_for_backward(hidden, weight, bias, labels, ids)
        ctx.state = _State(request, wanted_of(linear), shard)
        ctx.mark_non_differentiable(log_sum_squares)
        return stats, chosen_logits, log_sum_squares

    @staticmethod
    def backward(
        ctx: rt.Context[_State], stats_grad: Tensor, chosen_grad: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        rt.first_order_only("linear_log_probs")
        hidden, weight, bias, labels, ids = ctx.saved_tensors
        options, memory, shard = ctx.state.request.options, ctx.state.request.memory, ctx.state.shard
        head = Head(Linear(hidden, weight, bias), labels, shard)
        # A likely token's own gradient all but cancels the softmax's, so the two meet in an fp32 copy of the chunk.
        widen = ids.shape[1] > 0 and hidden.dtype != torch.float32
        token_bytes = bytes_a_token(hidden, head.columns, gathered=False) + widen * 4 * head.columns
        length = chunk_length(len(labels), token_bytes, memory.max_bytes)
        chunks = Chunks(head.linear, length, wanted=ctx.state.wanted, accum_dtype=memory.accum_dtype)
        labels, stats_grad, stats = labels.contiguous(), stats_grad.contiguous(), zero_stats(labels)

        def differentiate_in_place(logits: Tensor, part: slice) -> None:
            wide = logits.float() if widen else logits
            backward_in_place(wide, labels[part], None, stats[part], stats_grad[part], options, shard, find_stats=True)
            if len(weight):
                wide.scatter_add_(1, ids[part], chosen_grad[part].to(wide.dtype))
            if widen:
                logits.copy_(wide)

        for part in parts(len(labels), length):
            differentiate_in_place(chunks.logits(part), part)
            chunks.carry_back(part)
        grads = chunks.grads()
        return grads.hidden, grads.weight, grads.bias, None, None, None, None


def _of_own_words(head: Head, ids: Tensor, request: Request) -> Details:
    if torch.compiler.is_compiling() or rt.route(*head.linear) == rt.REFERENCE:
        return _reference(head, ids, request)
    return Details(*rt.apply(_LinearDetails, *head.linear, head.labels, ids, request, head.shard))


def linear_details(head: Head, ids: Tensor, request: Request) -> Details:
    """`ids` is (tokens, k) in int64, each below the vocabulary's size. k may be 0."""
    kept = head.kept
    if kept is not None:
        of_kept = linear_details(only_kept(head, kept), ids[kept], request)
        return Details(*(among_all_tokens(rows, kept, len(ids)) for rows in of_kept))
    if not head.shard.group:
        return _of_own_words(head, ids, request)
    places = ids - head.shard.first
    is_own = (places >= 0) & (places < len(head.linear.weight))
    details = _of_own_words(head, places.where(is_own, 0), request)
    return details._replace(chosen_logits=summed(details.chosen_logits.where(is_own, 0), head.shard))
