"""`linear_stats` with two more results from the same matmuls: chosen logits, and the sum of squared probabilities."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _runtime as rt
from . import token_stats
from ._chunks import Chunks, bytes_a_token, chunk_length
from .linear_stats import Head
from .token_stats import LOG_SUM, TOP, Options


class Request(NamedTuple):
    stats: Options
    sum_squares: bool
    accum_dtype: torch.dtype | None
    max_bytes: int


class Details(NamedTuple):
    stats: Tensor  #: (tokens, COLUMNS)
    chosen_logits: Tensor  #: (tokens, k), in fp32, before the scale and the cap
    log_sum_squares: Tensor  #: (tokens,), without a gradient. Zeros unless it is requested.


def _formula(head: Head, ids: Tensor, request: Request) -> Details:
    weight = head.weight.to(torch.promote_types(head.weight.dtype, request.accum_dtype or head.weight.dtype))
    scale, softcap = request.stats[:2]

    def chunk(hidden: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(hidden, weight.to(hidden.dtype), None if head.bias is None else head.bias.to(hidden.dtype))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        log_sum_squares = logits.new_zeros(len(logits))
        if request.sum_squares:
            log_probs = token_stats.scaled_and_capped(logits.detach(), scale, softcap).log_softmax(-1)
            log_sum_squares = (2 * log_probs).logsumexp(-1).where(labels >= 0, 0)
        return token_stats.formula(logits, labels, None, request.stats), logits.gather(1, ids), log_sum_squares

    length = chunk_length(len(ids), 8 * 4 * len(weight), request.max_bytes)  # PyTorch holds about eight fp32 copies
    pieces = zip(head.hidden.split(length), head.labels.split(length), ids.split(length), strict=True)
    results = [checkpoint(chunk, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces]
    return Details(*(torch.cat(column) for column in zip(*results, strict=True)))


def _parts(n_tokens: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, n_tokens)) for start in range(0, n_tokens, length))


def _log_sum_squares(logits: Tensor, labels: Tensor, stats: Tensor, options: Options) -> Tensor:
    """The log-sum-exp of 2z, less twice that of z. The maxima cancel apart from the sums, so nothing is lost."""
    scale, softcap = options[:2]
    doubled = token_stats.token_stats(logits, labels, None, (2 * scale, 2 * softcap, False, False, False))
    difference = doubled - 2 * stats
    return difference[:, TOP] + difference[:, LOG_SUM]


class _LinearDetails(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ids: Tensor, request: Request
    ) -> tuple[Tensor, Tensor, Tensor]:
        stats = token_stats.zeros(labels)
        chosen_logits, log_sum_squares = stats.new_empty(ids.shape), stats.new_zeros(len(labels))
        length = chunk_length(len(labels), bytes_a_token(hidden, len(weight), gathered=False), request.max_bytes)
        chunks = Chunks((hidden, weight, bias), None, length, len(weight))
        for part in _parts(len(labels), length):
            logits = chunks.logits(part)
            stats[part] = token_stats.token_stats(logits, labels[part], None, request.stats)
            chosen_logits[part] = logits.gather(1, ids[part])
            if request.sum_squares:
                log_sum_squares[part] = _log_sum_squares(logits, labels[part], stats[part], request.stats)
        ctx.save_for_backward(hidden, weight, bias, labels, ids)
        ctx.request = request
        ctx.mark_non_differentiable(log_sum_squares)
        return stats, chosen_logits, log_sum_squares

    @staticmethod
    def backward(ctx: Any, stats_grad: Tensor, chosen_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("linear_log_probs")
        hidden, weight, bias, labels, ids = ctx.saved_tensors
        request: Request = ctx.request
        # A likely token's own gradient all but cancels the softmax's, so the two meet in an fp32 copy of the chunk.
        widen = ids.shape[1] > 0 and hidden.dtype != torch.float32
        token_bytes = bytes_a_token(hidden, len(weight), gathered=False) + widen * 4 * len(weight)
        length = chunk_length(len(labels), token_bytes, request.max_bytes)
        chunks = Chunks((hidden, weight, bias), None, length, len(weight), ctx.needs_input_grad, request.accum_dtype)
        labels, stats_grad, stats = labels.contiguous(), stats_grad.contiguous(), token_stats.zeros(labels)

        def differentiate_in_place(logits: Tensor, part: slice) -> None:
            wide = logits.float() if widen else logits
            launch = token_stats.plan(rt.spec(wide), None, wide.stride(0), True, False, request.stats)
            launch(wide, None, labels[part], stats[part], stats_grad[part], wide)
            wide.scatter_add_(1, ids[part], chosen_grad[part].to(wide.dtype))
            if widen:
                logits.copy_(wide)

        for part in _parts(len(labels), length):
            differentiate_in_place(chunks.logits(part), part)
            chunks.carry(part)
        return *chunks.gradients(), None, None, None


def linear_details(head: Head, ids: Tensor, request: Request) -> Details:
    """`ids` is (tokens, k) in int64, each below the vocabulary's size. k may be 0."""
    kept = head.kept
    if kept is not None:
        live = Head(head.hidden[kept], head.weight, head.bias, head.labels[kept], None, None)
        found = linear_details(live, ids[kept], request)
        return Details(*(rows.new_zeros((len(ids), *rows.shape[1:])).index_copy(0, kept, rows) for rows in found))
    if torch.compiler.is_compiling() or rt.route(head.hidden, head.weight, head.bias) == rt.FORMULA:
        return _formula(head, ids, request)
    return Details(*rt.apply(_LinearDetails, head.hidden, head.weight, head.bias, head.labels, ids, request))
