"""What every loss needs from a row of logits, as eight fp32 numbers for each token, and their gradient.

With z the scaled and capped logits and p = softmax(z), the columns are the constants below. A token whose label is
negative is not read: its numbers and its gradient are 0.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _runtime as rt
from ._tiles import Maybe, as_matrices, empty_like
from ._token_kernels import token_kernel

LOG_PROB = 0  # log p of the label
LSE = 1  # log-sum-exp of z
LSE_SQUARED = 2
ENTROPY = 3  # on request
TOTAL = 4  # on request: the sum of z, with class weights if there are any
TOP = 5  # max(z). The kernel alone gives this and the next, and neither has a gradient.
LOG_SUM = 6  # LSE - max(z)
ARGMAX = 7  # on request, without a gradient
COLUMNS = 8

#: scale, soft cap (0 for none), then whether to find ENTROPY, TOTAL and ARGMAX
Options = tuple[float, float, bool, bool, bool]
OPTIONS_SCHEMA = "float scale, float softcap, bool entropy, bool total, bool argmax"


def scaled_and_capped(logits: Tensor, scale: float, softcap: float) -> Tensor:
    z = logits * scale
    return softcap * torch.tanh(z / softcap) if softcap else z


def formula(logits: Tensor, labels: Tensor, class_weight: Maybe, options: Options) -> Tensor:
    scale, softcap, entropy, total, argmax = options
    live = labels[:, None] >= 0
    z = scaled_and_capped(logits.to(torch.promote_types(logits.dtype, torch.float32)).where(live, 0), scale, softcap)
    log_p, lse = z.log_softmax(-1), z.logsumexp(-1)
    columns = [torch.zeros_like(lse)] * COLUMNS
    columns[:3] = log_p.gather(1, labels.clamp(min=0).long()[:, None])[:, 0], lse, lse.clamp(-1e19, 1e19).square()
    if entropy:
        columns[ENTROPY] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    if total:
        columns[TOTAL] = (z if class_weight is None else z * class_weight).sum(-1)
    if argmax:
        columns[ARGMAX] = z.argmax(-1).to(z.dtype)
    return torch.stack(columns, -1).where(live, 0)


@rt.planned
def plan(
    logits: Any, class_weight: Any, out_stride: int | None, find: bool, by_prob: bool, options: Options
) -> rt.Launch:
    """A launch on (logits, class_weight, labels, stats, upstream, out), of which the last four are contiguous.

    It fills stats if `find`, and else reads them. With an `out_stride` it writes the logits' gradient for `upstream`
    into out, which may be logits itself. `by_prob` multiplies a token's upstream by its label's probability.
    """
    logits, class_weight = rt.Spec(*logits), class_weight and rt.Spec(*class_weight)
    scale, softcap, entropy, total, argmax = options
    (n_rows, width), backward = logits.shape, out_stride is not None
    (stride, _), copy = as_matrices(logits, class_weight)
    # The quick tanh (1) is off by 1e-7 of the cap, far below a 16-bit logit's rounding. Else the exact one (2) serves.
    capped = 0 if not softcap else 1 if logits.dtype.itemsize == 2 and softcap <= 256 else 2
    streamed = (logits.dtype.itemsize + 4 * bool(class_weight)) * (find + backward) + logits.dtype.itemsize * backward
    live = 4 + 4 * bool(softcap) + 4 * entropy + total + argmax + 3 * find
    tiles = rt.plan_tiles(rt.chip(logits.device), rt.Pattern.STREAM, width, streamed, live)
    return rt.Launch(
        token_kernel, logits.device, tiles, tiles.grid(n_rows), copy,
        n_rows=n_rows, stride=stride, out_stride=out_stride or 0, scale=float(scale), softcap=float(softcap),
        WIDTH=width, FIND=find, SCALED=scale != 1, CAPPED=capped, ENTROPY=entropy, TOTAL=total, ARGMAX=argmax,
        BY_PROB=by_prob, COLS=tiles.cols, STAGES=tiles.stages,
    )  # fmt: skip


def zeros(like: Tensor, *_: Any) -> Tensor:
    return like.new_zeros((like.shape[0], COLUMNS), dtype=torch.float32)


@rt.opaque(f"token_stats(Tensor logits, Tensor labels, Tensor? class_weight, {OPTIONS_SCHEMA}) -> Tensor", zeros)
def _forward(logits: Tensor, labels: Tensor, class_weight: Maybe, *options: Any) -> Tensor:
    stats = zeros(logits)
    launch = plan(rt.spec(logits), rt.spec(class_weight), None, True, False, options)
    launch(logits, class_weight, labels.contiguous(), stats, None, None)
    return stats


@rt.opaque(
    "token_stats_backward(Tensor logits, Tensor labels, Tensor? class_weight, Tensor stats, Tensor upstream,"
    f" {OPTIONS_SCHEMA}) -> Tensor",
    lambda logits, *_: empty_like(logits),
)
def _backward(logits: Tensor, labels: Tensor, weight: Maybe, stats: Tensor, upstream: Tensor, *options: Any) -> Tensor:
    out = empty_like(logits)
    launch = plan(rt.spec(logits), rt.spec(weight), logits.shape[1], False, False, options)
    launch(logits, weight, labels.contiguous(), stats.contiguous(), upstream.contiguous(), out)
    return out


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, class_weight: Maybe, options: Options) -> Tensor:
        stats = _forward(logits, labels, class_weight, *options)
        ctx.save_for_backward(logits, labels, class_weight, stats)
        ctx.options = options
        return stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("cross entropy")
        logits, labels, class_weight, stats = ctx.saved_tensors
        return _backward(logits, labels, class_weight, stats, upstream, *ctx.options), None, None, None


def token_stats(logits: Tensor, labels: Tensor, class_weight: Maybe, options: Options) -> Tensor:
    """(tokens, COLUMNS) from (tokens, vocabulary) logits and int32 labels that are below the vocabulary's size."""
    way = rt.route(logits, class_weight)
    if way == rt.FORMULA:
        return formula(logits, labels, class_weight, options)
    if way == rt.AUTOGRAD:
        return rt.apply(_TokenStats, logits, labels, class_weight, options)
    return _forward(logits, labels, class_weight, *options)
