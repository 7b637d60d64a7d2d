"""token_stats of `hidden @ weight.T + bias`, a chunk of tokens at a time, so that all the logits never exist."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _runtime as rt
from . import token_stats
from ._chunks import NOTHING, Chunks, bytes_a_token, chunk_length, fake_gradients, wanted_of
from ._tiles import Maybe
from .formed import formed
from .token_stats import LOG_PROB, OPTIONS_SCHEMA, Options

#: A chunk: its start and stop among the kept tokens, whether to find its statistics, and whether to carry its gradient.
Step = tuple[int, int, bool, bool]


class Head(NamedTuple):
    """`hidden` is (tokens, width), in the dtype of the matmuls. `kept` lists the tokens worth computing, or is None."""

    hidden: Tensor
    weight: Tensor
    bias: Maybe
    labels: Tensor
    kept: Maybe
    class_weight: Maybe


def _formula(head: Head, accum_dtype: torch.dtype | None, max_bytes: int, options: Options) -> Tensor:
    hidden, weight, bias, labels, kept, class_weight = head
    if kept is not None:
        stats = _formula(
            head._replace(hidden=hidden[kept], labels=labels[kept], kept=None), accum_dtype, max_bytes, options
        )
        return stats.new_zeros((len(hidden), stats.shape[1])).index_copy(0, kept, stats)
    weight = weight.to(torch.promote_types(weight.dtype, accum_dtype or weight.dtype))  # autograd sums in this dtype
    bias = None if bias is None else bias.to(torch.promote_types(bias.dtype, torch.float32))

    def chunk(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
        return token_stats.formula(logits, labels, class_weight, options)

    length = chunk_length(len(hidden), 8 * 4 * len(weight), max_bytes)  # PyTorch holds about eight fp32 copies
    pieces = zip(hidden.split(length), labels.split(length), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces])


def _fake(hidden: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Any:
    return token_stats.zeros(hidden), *fake_gradients((hidden, weight, bias), rest[4])


def sweep(
    hidden: Tensor, weight: Tensor, bias: Maybe, labels: Tensor, kept: Maybe, class_weight: Maybe, upstream: Maybe,
    wanted: Sequence[bool], by_prob: bool, accum_dtype: torch.dtype | None, max_bytes: int, *options: Any,
    steps: Sequence[Step] = (), steer: Callable[[Tensor], Tensor] | None = None,
) -> Any:  # fmt: skip
    """The statistics, and for an `upstream` gradient of theirs, the `wanted` ones of hidden, weight and bias.

    Where that gradient depends on the statistics, `steer` gives it from those found so far, and `steps` are the chunks.
    """
    n_tokens = len(labels if kept is None else kept)
    if steps:
        length = max(stop - start for start, stop, _, _ in steps)
    else:
        length = chunk_length(n_tokens, bytes_a_token(hidden, len(weight), kept is not None), max_bytes)
        steps = [(start, min(start + length, n_tokens), True, True) for start in range(0, n_tokens, length)]

    chunks = Chunks((hidden, weight, bias), kept, length, len(weight), wanted, accum_dtype)
    logits = chunks.logits(slice(*steps[0][:2])) if steps else None  # first of all: the device may be idle
    if kept is not None:
        labels, upstream = labels[kept], None if upstream is None else upstream[kept]
    labels, upstream = labels.contiguous(), None if upstream is None else upstream.contiguous()
    stats = token_stats.zeros(labels)

    def launch(logits: Tensor, part: slice, find: bool, upstream: Maybe) -> None:
        out_stride, targets = (None, (None, None)) if upstream is None else (logits.stride(0), (upstream[part], logits))
        plan = token_stats.plan(rt.spec(logits), rt.spec(class_weight), out_stride, find, by_prob, options)
        plan(logits, class_weight, labels[part], stats[part], *targets)

    for start, stop, find, carry in steps:
        part = slice(start, stop)
        logits = chunks.logits(part) if logits is None else logits
        if steer is not None and find:
            launch(logits, part, True, None)
            upstream = steer(stats) if carry else None
        if carry:
            launch(logits, part, steer is None, upstream)
            chunks.carry(part)
        logits = None  # this also lets go of the buffer below
    gradients = chunks.gradients()
    return stats if kept is None else token_stats.zeros(hidden).index_copy_(0, kept, stats), *gradients


run = rt.opaque(
    "linear_stats(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? kept, Tensor? class_weight,"
    " Tensor? upstream, bool[] wanted, bool by_prob, ScalarType? accum_dtype, SymInt max_bytes,"
    f" {OPTIONS_SCHEMA}) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _fake,
)(sweep)


def weighted(stats: Tensor, coefficients: Tensor, by_prob: bool) -> Tensor:
    """Each token's statistics times its coefficients; with `by_prob`, also its label's probability, held fixed."""
    terms = stats * coefficients
    return terms * stats[:, LOG_PROB, None].detach().exp() if by_prob else terms


class _Stats(torch.autograd.Function):
    """For any upstream gradient: the backward computes the logits again, which makes four matmuls in all."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, kept: Any, classes: Any, rest: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels, kept, classes)
        ctx.rest, ctx.wanted = rest, wanted_of(hidden, weight, bias)
        return run(hidden, weight, bias, labels, kept, classes, None, NOTHING, False, *rest)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("the fused linear loss")
        return *run(*ctx.saved_tensors, upstream, ctx.wanted, False, *ctx.rest)[1:], None, None, None, None


def linear_stats(head: Head, accum_dtype: torch.dtype | None, max_bytes: int, options: Options) -> Tensor:
    """(tokens, COLUMNS), differentiable for any upstream gradient."""
    way = rt.route(head.hidden, head.weight, head.bias, head.class_weight)
    if way == rt.FORMULA:
        return _formula(head, accum_dtype, max_bytes, options)
    if way == rt.AUTOGRAD:
        return rt.apply(_Stats, *head, (accum_dtype, max_bytes, *options))
    return run(*head, None, NOTHING, False, accum_dtype, max_bytes, *options)[0]


def linear_total(
    head: Head, coefficients: Tensor, by_prob: bool, accum_dtype: torch.dtype | None, max_bytes: int, options: Options
) -> tuple[Tensor, Tensor]:
    """`weighted(stats, coefficients, by_prob).sum()`, and the statistics without a gradient. It takes three matmuls."""
    hidden, weight, bias, _, _, class_weight = head
    # In fp16 the gradients would underflow before a loss scale reached them, so they wait for the backward.
    if rt.route(hidden, weight, bias, class_weight) == rt.AUTOGRAD and hidden.dtype != torch.float16:
        wanted = wanted_of(hidden, weight, bias)
        with torch.no_grad():
            stats, *gradients = run(*head, coefficients, wanted, by_prob, accum_dtype, max_bytes, *options)
            total = weighted(stats, coefficients, by_prob).sum()
        return formed(total, hidden, weight, bias, *gradients), stats
    stats = linear_stats(head, accum_dtype, max_bytes, options)
    return weighted(stats, coefficients, by_prob).sum(), stats.detach()
