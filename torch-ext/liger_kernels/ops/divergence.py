"""Divergences of a student's rows x from a teacher's rows y, each given as it is or as hidden states with a head.

    kind     each term                                                 without a head, x and y are
    kl       p log(max(p, eps) / q)                                    log q and p
    forward  p log(p / q), and "reverse" is q log(q / p)               log q and log p
    jsd      b p log(p / m) + (1 - b) q log(q / m), m = q + b (p - q)  log q and log p
    tvd      |q - p| / 2                                               q and p
    cosine   b (1 - cos(x, y)), one for the row

With a head, a chunk of tokens is done at a time, and its logits become their own gradient in place.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _runtime as rt
from ._chunks import NOTHING, Chunks, bytes_a_token, chunk_length, fake_gradients, wanted_of, with_own_head
from ._divergence_kernels import divergence_kernel
from ._tiles import Maybe, as_matrices, empty_like
from .formed import formed
from .token_stats import LOG_PROB, token_stats

#: kind, b, eps, the logits' scale, and whether the labels' cross entropy (the hard loss) follows the soft loss
Options = tuple[str, float, float, float, bool]
#: (tokens, width) rows; then the weight and the bias of their head, which is applied in the rows' dtype
Side = tuple[Tensor, Maybe, Maybe]


def _terms(x: Tensor, y: Tensor, kind: str, beta: float, eps: float) -> Tensor:
    def times(probability: Tensor, log_ratio: Tensor) -> Tensor:
        return probability * log_ratio.where((probability != 0) | log_ratio.isfinite(), 0)

    if kind == "cosine":
        return beta * (1 - F.cosine_similarity(x, y, 1, eps)[:, None])
    if kind == "tvd":
        return 0.5 * (x - y).abs()
    if kind == "kl":
        return times(y, y.where(y < 0, y.clamp(min=eps)).log() - x)
    if kind == "jsd":
        x, y = x.clamp(min=-1e4), y.clamp(min=-1e4)
        top = torch.maximum(x, y).detach()
        mixed = (beta * (y - top).exp() + (1 - beta) * (x - top).exp()).log()
        return beta * y.exp() * (y - top - mixed) + (1 - beta) * x.exp() * (x - top - mixed)
    return times(y.exp(), y - x) if kind == "forward" else times(x.exp(), x - y)


def _formula(student: Side, teacher: Side, labels: Tensor, accum_dtype: Any, max_bytes: int, options: Options) -> Any:
    """Without a head, the terms. With one, the sum of each loss."""
    (x, weight, bias), (y, y_weight, y_bias), (kind, beta, eps, scale, hard) = student, teacher, options
    wide = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)

    def rows(live: Tensor, x: Tensor, weight: Maybe = None, bias: Maybe = None) -> Tensor:
        z = x if weight is None else F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        return z.to(wide).where(live, 0)

    def chunk(x: Tensor, y: Tensor, labels: Tensor) -> Tensor:
        live = labels[:, None] >= 0
        logits, y = rows(live, x, weight, bias), rows(live, y, y_weight, y_bias)
        x = F.pad(logits, (0, y.shape[1] - logits.shape[1]))
        if kind != "cosine":
            x, y = (x * scale).log_softmax(1), y if kind == "kl" else (y * scale).log_softmax(1)
        entropy = [F.cross_entropy(logits, labels.long(), ignore_index=-1, reduction="sum")] if hard else []
        return torch.stack([_terms(x, y, kind, beta, eps).where(live, 0).sum(), *entropy])

    if weight is None:
        return _terms(rows(labels[:, None] >= 0, x), rows(labels[:, None] >= 0, y), kind, beta, eps)
    weight = weight.to(torch.promote_types(weight.dtype, accum_dtype or weight.dtype))  # autograd sums in this dtype
    bias = None if bias is None else bias.to(wide)
    length = chunk_length(len(x), 16 * 4 * len(weight), max_bytes)  # PyTorch holds about sixteen fp32 copies
    pieces = zip(x.split(length), y.split(length), labels.split(length), strict=True)
    return sum(checkpoint(chunk, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces)


@rt.planned
def _plan(x: Any, y: Any, upstream: Any, out: Any, heads: bool, options: Options) -> rt.Launch:
    """A launch on (x, y, upstream, labels, three token_stats or None, totals, out). `totals` gets each row's soft loss.

    `out` gets x's gradient, for an `upstream` that holds a factor for each loss or for each term; without, the terms.
    """
    x, y, upstream, out = (t and rt.Spec(*t) for t in (x, y, upstream, out))
    (kind, beta, eps, scale, hard), (n_rows, width) = options, x.shape
    (x_stride, y_stride, upstream_stride, out_stride), copy = as_matrices(x, y, upstream, out)
    each = upstream is not None and len(upstream.shape) == 2
    streamed = (x.dtype.itemsize + y.dtype.itemsize) * (1 + heads) + 4 * (bool(out) + each + hard)
    pattern = rt.Pattern.STREAM if heads or kind == "jsd" else rt.Pattern.SWEEP
    tiles = rt.plan_tiles(rt.chip(x.device), pattern, width, streamed, 16 + 8 * heads)
    return rt.Launch(
        divergence_kernel, x.device, tiles, tiles.grid(n_rows), copy,
        n_rows=n_rows, x_stride=x_stride, y_stride=y_stride, upstream_stride=upstream_stride, out_stride=out_stride,
        scale=scale, beta=beta, alpha=1 - beta, eps=eps,
        WIDTH=width, KIND=kind, EACH=each, COLS=tiles.cols, STAGES=tiles.stages,
    )  # fmt: skip


def _chunks(
    totals: Tensor, hidden: Tensor, weight: Tensor, bias: Maybe, y: Tensor, y_weight: Maybe, y_bias: Maybe,
    labels: Tensor, kept: Maybe, upstream: Maybe, wanted: Any, accum_dtype: Any, max_bytes: int, *options: Any,
) -> list[Maybe]:  # fmt: skip
    """Fills `totals` with each kept token's losses, and returns the gradients."""
    kind, _, _, scale, hard = options
    n_tokens, classes, width = totals.shape[1], len(weight), len(weight if y_weight is None else y_weight)
    token_bytes = bytes_a_token(hidden, width, kept is not None or hidden.stride(1) != 1)
    token_bytes += bytes_a_token(y, 0 if y_weight is None else width, kept is not None or y.stride(1) != 1)
    length = chunk_length(n_tokens, token_bytes, max_bytes)
    student = Chunks((hidden, weight, bias), kept, length, width, wanted, accum_dtype)
    teacher = None if y_weight is None else Chunks((y, y_weight, y_bias), kept, length, width)

    def chunk(part: slice) -> None:
        rows = part if kept is None else kept[part]
        logits, own_labels = student.logits(part), labels[rows].contiguous()
        target = y[rows] if teacher is None else teacher.logits(part)
        sources = (logits, scale, kind != "cosine"), (target, scale, kind not in ("cosine", "kl"))
        stats = [
            token_stats(z, own_labels, None, (factor, 0.0, False, False, False)) if needed else None
            for z, factor, needed in (*sources, (logits[:, :classes], 1.0, hard))
        ]
        if stats[2] is not None:
            totals[1, part] = -stats[2][:, LOG_PROB]
        out = None if upstream is None else logits
        launch = _plan(rt.spec(logits), rt.spec(target), rt.spec(upstream), rt.spec(out), True, options)
        launch(logits, target, upstream, own_labels, *stats, totals[0, part], out)
        student.carry(part)

    for start in range(0, n_tokens, length):
        chunk(slice(start, min(start + length, n_tokens)))
    teacher = None
    return student.gradients()


def _fake(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    each, wanted, *_, hard = rest[6:]
    sums = x.new_empty(x.shape if each else (1 + hard,), dtype=torch.float32)
    return sums, *fake_gradients((x, weight, bias), wanted)


@rt.opaque(
    "divergence(Tensor x, Tensor? weight, Tensor? bias, Tensor y, Tensor? y_weight, Tensor? y_bias, Tensor labels,"
    " Tensor? kept, Tensor? upstream, bool each, bool[] wanted, ScalarType? accum_dtype, SymInt max_bytes, str kind,"
    " float beta, float eps, float scale, bool hard) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _fake,
)
def _run(*arguments: Any) -> Any:
    """The sum of each loss, or `each` term; and for their `upstream` gradient, the `wanted` ones of the student."""
    x, weight, _, y, _, _, labels, kept, upstream, each = arguments[:10]
    totals = x.new_zeros((1 + arguments[-1], len(labels if kept is None else kept)), dtype=torch.float32)
    if weight is not None:
        gradients = _chunks(totals, *arguments[:9], *arguments[10:])
        return totals.sum(1), *gradients
    out = empty_like(x, torch.float32) if each else None if upstream is None else empty_like(x)
    launch = _plan(rt.spec(x), rt.spec(y), rt.spec(upstream), rt.spec(out), False, arguments[13:])
    launch(x, y, upstream, labels.contiguous(), None, None, None, totals, out)
    return (out, None, None, None) if each else (totals.sum(1), out, None, None)


class _Late(torch.autograd.Function):
    """For any upstream gradient: the backward starts again from the inputs."""

    @staticmethod
    def forward(ctx: Any, each: bool, wanted: Any, rest: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.rest = (False, wanted, *rest)
        return _run(*inputs, None, each, NOTHING, *rest)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("a divergence")
        return None, None, None, *_run(*ctx.saved_tensors, upstream, *ctx.rest)[1:], *[None] * 5


def divergence(
    student: Side, teacher: Side, labels: Tensor, kept: Maybe, weights: Maybe, options: Options,
    accum_dtype: torch.dtype | None = None, max_bytes: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The sums of the losses added up with `weights`, and those sums without a gradient. Without weights, the terms.

    A row whose int32 label is negative counts for nothing. `kept` lists the others for a head to compute, or is None.
    """
    (x, weight, _), way, each = student, rt.route(*student, *teacher), weights is None
    wanted, rest = wanted_of(*student), (accum_dtype, max_bytes, *options)
    if way == rt.FORMULA or (way == rt.AUTOGRAD and teacher[0].requires_grad):  # the kernel holds the teacher fixed
        found = _formula(student, teacher, labels, accum_dtype, max_bytes, options)
        found = found if each or weight is not None else found.sum()[None]
    elif way != rt.AUTOGRAD:
        found = _run(*student, *teacher, labels, kept, None, each, NOTHING, *rest)[0]
    elif weights is not None and x.dtype != torch.float16:
        with torch.no_grad():
            sums, *gradients = _run(*student, *teacher, labels, kept, weights, False, wanted, *rest)
        return formed((sums * weights).sum(), *student, *gradients), sums
    else:  # in fp16 the gradients would underflow before a loss scale reached them, so they wait for the backward
        rest = (accum_dtype or (None if weight is None else weight.dtype), *rest[1:])
        found = rt.apply(_Late, each, wanted, rest, *with_own_head(*student), *with_own_head(*teacher), labels, kept)
    return found if weights is None else (found * weights).sum(), found.detach()
