"""token_stats of `hidden @ weight.T + bias`, a chunk of tokens at a time, so that all the logits never exist.

The matmuls are torch's. A chunk's logits become their own gradient in place, which two more matmuls carry to the
hidden states and the weight.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from .._runtime import AUTOGRAD, FORMULA, add_product, apply, ceil_div, first_order_only, opaque, route, spec
from . import token_stats
from .scale import scale_in_place
from .token_stats import LOG_PROB, OPTIONS_SCHEMA, Maybe, Options

MAX_BYTES = 2**30
ROW_ALIGNMENT = 64  # elements. Matmuls and the kernel's wide loads both want each row of logits aligned.
_CHUNK_ALIGNMENT = 128  # tokens: a matmul's tile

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


def chunk_length(n_tokens: int, token_bytes: int, max_bytes: int) -> int:
    """The fewest chunks that fit, of even length. A chunk has one token at least."""
    most = max(1, max_bytes // token_bytes)
    step = _CHUNK_ALIGNMENT if most >= 4 * _CHUNK_ALIGNMENT and n_tokens > most else 1
    chunks = max(1, ceil_div(n_tokens, most - most % step))
    return max(1, ceil_div(ceil_div(n_tokens, chunks), step) * step)


def bytes_a_token(hidden: Tensor, weight: Tensor, gathered: bool) -> int:
    """What a chunk holds for each token: its logits, and its hidden state if that is not read in place."""
    vocabulary, width = weight.shape
    return (ceil_div(vocabulary, ROW_ALIGNMENT) * ROW_ALIGNMENT + gathered * width) * hidden.dtype.itemsize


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
    pairs = zip((hidden, weight, bias), rest[4], strict=True)
    return token_stats.zeros(hidden), *(
        t.new_empty(t.shape) if t is not None and wanted else None for t, wanted in pairs
    )


def sweep(*arguments: Any, steps: Sequence[Step] = (), steer: Callable[[Tensor], Tensor] | None = None) -> Any:
    """The statistics, and for an `upstream` gradient of theirs, the `wanted` ones of hidden, weight and bias.

    Where that gradient depends on the statistics, `steer` gives it from those found so far, and `steps` are the chunks.
    """
    hidden, weight, bias, labels, kept, class_weight, upstream, wanted, by_prob, accum_dtype, max_bytes = arguments[:11]
    (vocabulary, width), dtype = weight.shape, hidden.dtype
    if kept is not None:
        labels, upstream = labels[kept], None if upstream is None else upstream[kept]
    labels, upstream = labels.contiguous(), None if upstream is None else upstream.contiguous()
    n_tokens, stride = len(labels), ceil_div(vocabulary, ROW_ALIGNMENT) * ROW_ALIGNMENT
    if steps:
        length = max(stop - start for start, stop, _, _ in steps)
    else:
        length = chunk_length(n_tokens, bytes_a_token(hidden, weight, kept is not None), max_bytes)
        steps = [(start, min(start + length, n_tokens), True, True) for start in range(0, n_tokens, length)]

    stats, d_hidden, d_weight, d_bias = token_stats.zeros(labels), None, None, None
    if wanted[0]:
        d_hidden = hidden.new_empty(hidden.shape) if kept is None else hidden.new_zeros(hidden.shape)
    if wanted[1]:  # one chunk sums nothing, so it gains nothing from a wider dtype
        sum_dtype = accum_dtype if accum_dtype and n_tokens > length else weight.dtype
        d_weight = (weight.new_empty if n_tokens else weight.new_zeros)(weight.shape, dtype=sum_dtype)
    if wanted[2]:
        d_bias = bias.new_zeros(bias.shape, dtype=torch.float32)

    matrix, offsets = weight.to(dtype), None if bias is None else bias.to(dtype)
    buffer = hidden.new_empty((length, stride))[:, :vocabulary]
    gathered = None if kept is None else hidden.new_empty((length, width))
    first = True
    for start, stop, find, carry in steps:
        part, logits = slice(start, stop), buffer[: stop - start]
        if gathered is None:
            x = hidden[part]
        else:
            x = torch.index_select(hidden, 0, kept[part], out=gathered[: len(logits)])
        if offsets is None:
            torch.mm(x, matrix.T, out=logits)
        else:
            torch.addmm(offsets, x, matrix.T, out=logits)

        if steer is not None and find:
            launch = token_stats.plan(spec(logits), spec(class_weight), None, True, False, arguments[11:])
            launch(logits, class_weight, labels[part], stats[part], None, None)
            if not carry:
                continue
            upstream = steer(stats)
        targets = (None, None) if upstream is None else (upstream[part], logits)
        out_stride = None if upstream is None else stride
        launch = token_stats.plan(spec(logits), spec(class_weight), out_stride, steer is None, by_prob, arguments[11:])
        launch(logits, class_weight, labels[part], stats[part], *targets)
        if d_bias is not None:
            d_bias += logits.sum(0, dtype=torch.float32)
        if d_weight is not None:
            add_product(d_weight, logits.T, x, overwrite=first)
            first = False
        if d_hidden is not None and gathered is None:
            torch.mm(logits, matrix, out=d_hidden[part])
        elif d_hidden is not None:
            d_hidden.index_copy_(0, kept[part], torch.mm(logits, matrix, out=x))

    buffer = logits = targets = matrix = None  # type: ignore[assignment]  # freed before the cast below allocates
    if kept is not None:
        stats = token_stats.zeros(hidden).index_copy_(0, kept, stats)
    return (
        stats,
        d_hidden,
        *(None if d is None else d.to(like.dtype) for d, like in ((d_weight, weight), (d_bias, bias))),
    )


_run = opaque(
    "linear_stats(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? kept, Tensor? class_weight,"
    " Tensor? upstream, bool[] wanted, bool by_prob, ScalarType? accum_dtype, SymInt max_bytes,"
    f" {OPTIONS_SCHEMA}) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _fake,
)(sweep)
_NOTHING = [False, False, False]


def _wanted(*tensors: Maybe) -> list[bool]:
    return [t is not None and t.requires_grad for t in tensors]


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
        ctx.rest, ctx.wanted = rest, _wanted(hidden, weight, bias)
        return _run(hidden, weight, bias, labels, kept, classes, None, _NOTHING, False, *rest)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        first_order_only("the fused linear loss")
        return *_run(*ctx.saved_tensors, upstream, ctx.wanted, False, *ctx.rest)[1:], None, None, None, None


class _Total(torch.autograd.Function):
    """For a weighted sum: the forward knows the gradients but for a factor, so three matmuls do."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, kept: Any, classes: Any, factors: Any, rest: Any
    ) -> tuple[Tensor, Tensor]:
        inputs = hidden, weight, bias, labels, kept, classes, factors
        ctx.rest = (_wanted(hidden, weight, bias), *rest)
        stats, *gradients = _run(*inputs, *ctx.rest)
        ctx.traced = is_compiling()
        if ctx.traced:
            ctx.save_for_backward(*gradients)
        else:
            ctx.save_for_backward(*inputs)
            ctx.gradients = gradients
        ctx.mark_non_differentiable(stats)
        return weighted(stats, factors, rest[0]).sum(), stats

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Maybe, ...]:
        first_order_only("the fused linear loss")
        if ctx.traced:
            return *(None if d is None else d * factor for d in ctx.saved_tensors), *[None] * 5
        # The stored gradients are scaled where they lie and given away, so a second backward computes them anew.
        gradients, ctx.gradients = ctx.gradients or _run(*ctx.saved_tensors, *ctx.rest)[1:], None
        return *(None if d is None else scale_in_place(d, factor) for d in gradients), *[None] * 5


def linear_stats(head: Head, accum_dtype: torch.dtype | None, max_bytes: int, options: Options) -> Tensor:
    """(tokens, COLUMNS), differentiable for any upstream gradient."""
    way = route(head.hidden, head.weight, head.bias, head.class_weight)
    if way == FORMULA:
        return _formula(head, accum_dtype, max_bytes, options)
    if way == AUTOGRAD:
        return apply(_Stats, *head, (accum_dtype, max_bytes, *options))
    return _run(*head, None, _NOTHING, False, accum_dtype, max_bytes, *options)[0]


def linear_total(
    head: Head, coefficients: Tensor, by_prob: bool, accum_dtype: torch.dtype | None, max_bytes: int, options: Options
) -> tuple[Tensor, Tensor]:
    """`weighted(stats, coefficients, by_prob).sum()`, and the statistics without a gradient."""
    # In fp16 the gradients would underflow before a loss scale reached them, so they wait for the backward.
    if route(head.hidden, head.weight, head.bias, head.class_weight) == AUTOGRAD and head.hidden.dtype != torch.float16:
        return apply(_Total, *head, coefficients, (by_prob, accum_dtype, max_bytes, *options))
    stats = linear_stats(head, accum_dtype, max_bytes, options)
    return weighted(stats, coefficients, by_prob).sum(), stats.detach()
