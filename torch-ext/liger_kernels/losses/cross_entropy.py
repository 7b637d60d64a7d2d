"""Cross entropy, from logits or fused with the head. Each token's loss is a weighted sum of its statistics."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number
from ..ops._shared.outputs import at_least_fp32
from ..ops.lm_head.chunks import MAX_BYTES
from ..ops.lm_head.op import linear_stats, linear_total, weighted
from ..ops.lm_head.reference import Head
from ..ops.token_stats.op import token_stats
from ..ops.token_stats.reference import ARGMAX, LOG_PROB, LSE, LSE_SQUARED, TOTAL, StatsOptions, zero_stats
from ..ops.token_stats.shards import WHOLE, Shard
from .arguments import check_class_weight, checked_linear, checked_memory
from .labels import pending_labels
from .shards import Shards, local_logits, local_model


@dataclass
class CrossEntropyOutput:
    """What a loss returns when more than the loss is asked for. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


#: A tensor, or a `CrossEntropyOutput` if an option asks for more. A union would make every caller check which.
Loss: TypeAlias = Any


class CrossEntropyOptions(NamedTuple):
    """Which cross entropy, and what to report with it."""

    ignore_index: int = -100
    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None
    return_z_loss: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    use_token_scaling: bool = False
    logit_scale: float = 1.0  #: applied before the soft cap

    def check(self) -> None:
        check_number("lse_square_scale", self.lse_square_scale, 0)
        check_number("label_smoothing", self.label_smoothing, 0, 1)
        check_number("logit_scale", self.logit_scale)
        check_choice(("mean", "sum", "none"), reduction=self.reduction)
        if self.softcap is not None:
            check_number("softcap", self.softcap, 0, closed=False)

    def stats(self) -> StatsOptions:
        argmax = bool(self.return_token_accuracy or self.return_predicted_tokens)
        return StatsOptions(self.logit_scale, self.softcap or 0.0, total=self.label_smoothing > 0, argmax=argmax)


class FusedOptions(NamedTuple):
    """How the fused loss spends memory and time. `liger_fused_linear_cross_entropy` describes each."""

    max_bytes: int = MAX_BYTES
    accum_dtype: torch.dtype | None = None
    chunk_mem_const: int | None = None
    skip_ignored: bool = True


class Targets(NamedTuple):
    labels: Tensor  #: as the caller gave them
    class_weight: Tensor | None = None
    #: Divides the loss. That is done before its gradients are computed, which saves a pass over them.
    divisor: Tensor | int | None = None
    #: How many are not ignored, if the host has checked and counted them already.
    n_live: int | None = None


def _coefficients(
    options: CrossEntropyOptions, targets: Targets, labels: Tensor, vocabulary: int, like: Tensor
) -> Tensor:
    """What the loss multiplies each statistic of each token by."""
    dtype, class_weight = at_least_fp32(like.dtype), targets.class_weight
    live = (labels >= 0).to(dtype)
    weights = live if class_weight is None else live * class_weight[labels.clamp(min=0)].to(dtype)
    share: Tensor | int = 1
    if options.reduction == "mean":  # with nothing to average the loss is 0, as Liger's is
        share = 1 / torch.where((total := weights.sum()) == 0, 1, total)
    coefficients = zero_stats(labels).to(dtype)
    coefficients[:, LOG_PROB] = weights * ((options.label_smoothing - 1) * share)
    if options.label_smoothing:
        spread = live * (options.label_smoothing / vocabulary * share)
        coefficients[:, TOTAL] = -spread
        coefficients[:, LSE] = spread * (vocabulary if class_weight is None else class_weight.sum(dtype=dtype))
    if options.lse_square_scale:  # class weights leave the z-loss alone
        count = live.sum().clamp(min=1) if options.reduction == "mean" else 1
        coefficients[:, LSE_SQUARED] = live * (options.lse_square_scale / count)
    return coefficients if targets.divisor is None else coefficients / (targets.divisor + (targets.divisor == 0))


class _Tokens(NamedTuple):
    labels: Tensor
    stats: Tensor
    coefficients: Tensor
    shape: torch.Size


def _with_metrics(loss: Tensor, tokens: _Tokens, options: CrossEntropyOptions, z_loss_dtype: torch.dtype) -> Loss:
    def reduced(values: Tensor) -> Tensor:
        return values.view(tokens.shape) if options.reduction == "none" else values.sum()

    if options.reduction == "none":
        loss = loss.view(tokens.shape)
    if not (options.return_z_loss or options.return_token_accuracy or options.return_predicted_tokens):
        return loss
    stats, live = tokens.stats.detach(), tokens.labels >= 0
    z_loss = accuracy = predicted = None
    if options.return_z_loss:
        terms = weighted(stats, tokens.coefficients, by_prob=options.use_token_scaling)
        z_loss = reduced(terms[:, LSE_SQUARED].contiguous()).to(z_loss_dtype)
    if options.return_token_accuracy:
        accuracy = reduced((stats[:, ARGMAX] == tokens.labels).float())
        if options.reduction != "none":
            accuracy = accuracy / live.sum().clamp(min=1)
    if options.return_predicted_tokens:
        predicted = stats[:, ARGMAX].long().where(live, -1).view(tokens.shape)
    return CrossEntropyOutput(loss, z_loss, accuracy, predicted)


def logits_loss(
    input: Tensor, targets: Targets, options: CrossEntropyOptions, dtype: torch.dtype | None, shard: Shard = WHOLE
) -> Loss:
    """Cross entropy of (tokens, vocabulary) logits, in `dtype` or else in theirs."""
    options.check()
    check_floats(input=input)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (tokens, vocabulary), not {tuple(input.shape)}")
    vocabulary, dtype = shard.words(input.shape[1]), dtype or input.dtype
    check_class_weight("weight", targets.class_weight, input, vocabulary)
    labels, wait = pending_labels(
        targets.labels,
        input,
        vocabulary=vocabulary,
        ignore_index=options.ignore_index,
        skip_ignored=False,
        n_live=targets.n_live,
        shard=shard,
    )
    if shard.group:  # the ranks must be known to agree before they meet again
        wait()
    class_weight = shard.own_part(targets.class_weight, input.shape[1]) if options.label_smoothing else None
    stats = token_stats(input, labels, options.stats(), class_weight, shard)
    coefficients = _coefficients(options, targets, labels, vocabulary, input)
    terms = weighted(stats, coefficients, by_prob=options.use_token_scaling)
    loss = terms.sum(1) if options.reduction == "none" else terms.sum()
    wait()  # where the host checks the labels, the device has work meanwhile
    return _with_metrics(loss.to(dtype), _Tokens(labels, stats, coefficients, targets.labels.shape), options, dtype)


def head_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    options: CrossEntropyOptions,
    fused: FusedOptions,
    shard: Shard = WHOLE,
) -> Loss:
    """Cross entropy of `F.linear(input, weight, bias)`, in fp32."""
    linear = checked_linear(input, weight, bias, shard)
    vocabulary, by_prob = shard.words(weight.shape[0]), bool(options.use_token_scaling)
    check_class_weight("ce_weight", targets.class_weight, input, vocabulary)
    memory = checked_memory(linear, fused.max_bytes, fused.accum_dtype, fused.chunk_mem_const)
    options.check()
    labels, wait = pending_labels(
        targets.labels,
        input,
        vocabulary=vocabulary,
        ignore_index=options.ignore_index,
        skip_ignored=fused.skip_ignored,
        n_live=targets.n_live,
        shard=shard,
    )
    # The device idles from the wait until the first matmul, so all that can be is queued before it.
    coefficients = _coefficients(options, targets, labels, vocabulary, linear.hidden)
    class_weight = shard.own_part(targets.class_weight, len(weight)) if options.label_smoothing else None
    head = Head(linear, labels, shard, wait(), class_weight)
    if options.reduction == "none":
        stats = linear_stats(head, options.stats(), memory)
        loss = weighted(stats, coefficients, by_prob=by_prob).sum(1)
    else:
        loss, stats = linear_total(head, coefficients, options.stats(), memory, by_prob=by_prob)
    return _with_metrics(loss, _Tokens(labels, stats, coefficients, targets.labels.shape), options, linear.hidden.dtype)


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
    *,
    shards: Shards = None,
) -> Loss:
    """`F.cross_entropy` of (tokens, vocabulary) logits and class indices; a `CrossEntropyOutput` if more is asked for.

    `softcap` applies `softcap * tanh(input / softcap)` first, and `lse_square_scale` weighs a z-loss, the square of
    the log-sum-exp. The loss has input's dtype unless `loss_dtype` is fp32. `in_place` permits overwriting the
    logits, which is never needed.

    Logits that are sharded by vocabulary come as a DTensor, or as this rank's with `shards`: a process group or a
    `VocabShards`. Every rank gives the same target, and gets the same loss as a plain tensor.
    """
    check_choice((None, torch.float32), loss_dtype=loss_dtype)
    if size_average is not None or reduce is not None:  # torch's old spelling of the reduction
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    options = CrossEntropyOptions(
        ignore_index=ignore_index,
        lse_square_scale=lse_square_scale,
        label_smoothing=label_smoothing,
        reduction=reduction,
        softcap=softcap,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
    )
    logits, shard = local_logits(input, shards)
    return logits_loss(logits, Targets(target, class_weight=weight), options, loss_dtype, shard)


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int | None = None,
    *,
    max_bytes: int = MAX_BYTES,
    skip_ignored: bool = True,
    shards: Shards = None,
) -> Loss:
    """`liger_cross_entropy` of `F.linear(input, weight, bias)` in fp32, without ever holding all the logits.

    `max_bytes` bounds the working memory. `chunk_mem_const` is Liger's way to say so: that many times input's size.
    `accum_dtype=torch.float32` sums the weight's gradient over the chunks in fp32, in a buffer of its own.
    `skip_ignored` saves the work of ignored tokens, for which the host waits for the device once; under
    torch.compile and in a CUDA graph it never does. `use_token_scaling` weighs a token by its label's probability.

    A head that is sharded by vocabulary comes as a DTensor, or as this rank's rows with `shards`: a process group or a
    `VocabShards`. Every rank gives the same input and target, and gets the same loss and input's whole gradient.
    """
    options = CrossEntropyOptions(
        ignore_index=ignore_index,
        lse_square_scale=lse_square_scale,
        label_smoothing=label_smoothing,
        reduction=reduction,
        softcap=softcap,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        use_token_scaling=use_token_scaling,
    )
    fused = FusedOptions(
        max_bytes=max_bytes, accum_dtype=accum_dtype, chunk_mem_const=chunk_mem_const, skip_ignored=skip_ignored
    )
    input, weight, bias, shard = local_model(input, weight, bias, shards)
    return head_loss(input, weight, bias, Targets(target, class_weight=ce_weight), options, fused, shard)
