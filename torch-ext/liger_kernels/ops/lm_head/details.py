"""`linear_stats` with two more results from the same matmuls: chosen logits, and the sum of squared probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from ..token_stats import reference as token_stats
from ..token_stats.passes import backward_in_place, forward
from ..token_stats.reference import LOG_SUM, TOP, StatsOptions, scaled_and_capped, zero_stats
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


def _reference(head: Head, ids: Tensor, request: Request) -> Details:
    linear, options = head.linear, request.options
    logits_of = logits_function(linear.weight, linear.bias, request.memory.accum_dtype)

    def chunk(hidden: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = logits_of(hidden)
        logits = logits.to(at_least_fp32(logits.dtype))
        log_sum_squares = logits.new_zeros(len(logits))
        if request.sum_squares:
            log_probs = scaled_and_capped(logits.detach(), options).log_softmax(-1)
            log_sum_squares = (2 * log_probs).logsumexp(-1).where(labels >= 0, 0)
        return token_stats.reference(logits, labels, None, options), logits.gather(1, ids), log_sum_squares

    per_token = linear.hidden, head.labels, ids
    results = for_each_chunk(chunk, per_token, token_bytes=stats_bytes(linear), max_bytes=request.memory.max_bytes)
    return Details(*(torch.cat(column) for column in zip(*results, strict=True)))


def _log_sum_squares(logits: Tensor, labels: Tensor, stats: Tensor, options: StatsOptions) -> Tensor:
    """The log-sum-exp of 2z, less twice that of z. The maxima cancel apart from the sums, so nothing is lost."""
    doubled = forward(logits, labels, None, StatsOptions(scale=2 * options.scale, softcap=2 * options.softcap))
    difference = doubled - 2 * stats
    return difference[:, TOP] + difference[:, LOG_SUM]


class _State(NamedTuple):
    request: Request
    wanted: LinearWanted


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
    ) -> tuple[Tensor, Tensor, Tensor]:
        linear, stats = Linear(hidden, weight, bias), zero_stats(labels)
        chosen_logits, log_sum_squares = stats.new_empty(ids.shape), stats.new_zeros(len(labels))
        length = even_length(Head(linear, labels), request.memory.max_bytes)
        chunks = Chunks(linear, length)
        for part in parts(len(labels), length):
            logits = chunks.logits(part)
            stats[part] = forward(logits, labels[part], None, request.options)
            chosen_logits[part] = logits.gather(1, ids[part])
            if request.sum_squares:
                log_sum_squares[part] = _log_sum_squares(logits, labels[part], stats[part], request.options)
        ctx.save_for_backward(hidden, weight, bias, labels, ids)
        ctx.state = _State(request, wanted_of(linear))
        ctx.mark_non_differentiable(log_sum_squares)
        return stats, chosen_logits, log_sum_squares

    @staticmethod
    def backward(
        ctx: rt.Context[_State], stats_grad: Tensor, chosen_grad: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        rt.first_order_only("linear_log_probs")
        hidden, weight, bias, labels, ids = ctx.saved_tensors
        options, memory = ctx.state.request.options, ctx.state.request.memory
        # A likely token's own gradient all but cancels the softmax's, so the two meet in an fp32 copy of the chunk.
        widen = ids.shape[1] > 0 and hidden.dtype != torch.float32
        token_bytes = bytes_a_token(hidden, len(weight), gathered=False) + widen * 4 * len(weight)
        length = chunk_length(len(labels), token_bytes, memory.max_bytes)
        chunks = Chunks(Linear(hidden, weight, bias), length, wanted=ctx.state.wanted, accum_dtype=memory.accum_dtype)
        labels, stats_grad, stats = labels.contiguous(), stats_grad.contiguous(), zero_stats(labels)

        def differentiate_in_place(logits: Tensor, part: slice) -> None:
            wide = logits.float() if widen else logits
            backward_in_place(wide, labels[part], None, stats[part], stats_grad[part], options, find_stats=True)
            wide.scatter_add_(1, ids[part], chosen_grad[part].to(wide.dtype))
            if widen:
                logits.copy_(wide)

        for part in parts(len(labels), length):
            differentiate_in_place(chunks.logits(part), part)
            chunks.carry_back(part)
        grads = chunks.grads()
        return grads.hidden, grads.weight, grads.bias, None, None, None


def linear_details(head: Head, ids: Tensor, request: Request) -> Details:
    """`ids` is (tokens, k) in int64, each below the vocabulary's size. k may be 0."""
    kept = head.kept
    if kept is not None:
        of_kept = linear_details(only_kept(head, kept), ids[kept], request)
        return Details(*(among_all_tokens(rows, kept, len(ids)) for rows in of_kept))
    if torch.compiler.is_compiling() or rt.route(*head.linear) == rt.REFERENCE:
        return _reference(head, ids, request)
    return Details(*rt.apply(_LinearDetails, *head.linear, head.labels, ids, request))
