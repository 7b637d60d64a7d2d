"""Cross entropy, from logits or fused with the head. Each token's loss is a weighted sum of its statistics."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number
from ..ops._chunks import MAX_BYTES
from ..ops.linear_stats import Head, linear_stats, linear_total, weighted
from ..ops.token_stats import ARGMAX, LOG_PROB, LSE, LSE_SQUARED, TOTAL, Options, token_stats, zeros
from ._inputs import Count, check_class_weight, checked_labels, uncounted_head, working_bytes


@dataclass
class CrossEntropyOutput:
    """What a loss returns when more than the loss is asked for. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class Recipe(NamedTuple):
    """Which cross entropy, and what to report with it."""

    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None
    return_z_loss: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    use_token_scaling: bool = False
    logit_scale: float = 1.0  # applied before the soft cap

    def checked(self) -> Options:
        check_number("lse_square_scale", self.lse_square_scale, 0)
        check_number("label_smoothing", self.label_smoothing, 0, 1)
        check_number("logit_scale", self.logit_scale)
        check_choice(("mean", "sum", "none"), reduction=self.reduction)
        if self.softcap is not None:
            check_number("softcap", self.softcap, 0, closed=False)
        argmax = bool(self.return_token_accuracy or self.return_predicted_tokens)
        return self.logit_scale, self.softcap or 0.0, False, self.label_smoothing > 0, argmax


def _coefficients(
    recipe: Recipe, labels: Tensor, class_weight: Tensor | None, vocabulary: int, like: Tensor, divisor: Any
) -> Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    live = (labels >= 0).to(dtype)
    weights = live if class_weight is None else live * class_weight[labels.clamp(min=0)].to(dtype)
    share: Any = 1
    if recipe.reduction == "mean":  # with nothing to average the loss is 0, as Liger's is
        share = 1 / torch.where((total := weights.sum()) == 0, 1, total)
    coefficients = zeros(labels).to(dtype)
    coefficients[:, LOG_PROB] = weights * ((recipe.label_smoothing - 1) * share)
    if recipe.label_smoothing:
        spread = live * (recipe.label_smoothing / vocabulary * share)
        coefficients[:, TOTAL] = -spread
        coefficients[:, LSE] = spread * (vocabulary if class_weight is None else class_weight.sum(dtype=dtype))
    if recipe.lse_square_scale:  # class weights leave the z-loss alone
        count = live.sum().clamp(min=1) if recipe.reduction == "mean" else 1
        coefficients[:, LSE_SQUARED] = live * (recipe.lse_square_scale / count)
    return coefficients if divisor is None else coefficients / (divisor + (divisor == 0))


def _report(
    recipe: Recipe, loss: Tensor, stats: Tensor, coefficients: Tensor, labels: Tensor, shape: Any, dtype: torch.dtype
) -> Any:
    def reduced(values: Tensor) -> Tensor:
        return values.view(shape) if recipe.reduction == "none" else values.sum()

    if recipe.reduction == "none":
        loss = loss.view(shape)
    if not (recipe.return_z_loss or recipe.return_token_accuracy or recipe.return_predicted_tokens):
        return loss
    stats, live = stats.detach(), labels >= 0
    z_loss = accuracy = predicted = None
    if recipe.return_z_loss:
        z_loss = reduced(weighted(stats, coefficients, recipe.use_token_scaling)[:, LSE_SQUARED].contiguous()).to(dtype)
    if recipe.return_token_accuracy:
        accuracy = reduced((stats[:, ARGMAX] == labels).float())
        if recipe.reduction != "none":
            accuracy = accuracy / live.sum().clamp(min=1)
    if recipe.return_predicted_tokens:
        predicted = stats[:, ARGMAX].long().where(live, -1).view(shape)
    return CrossEntropyOutput(loss, z_loss, accuracy, predicted)


def logits_loss(
    recipe: Recipe,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype | None,
    divisor: Any = None,
) -> Any:
    """Cross entropy of (tokens, vocabulary) logits over `divisor`, in `dtype` or else in theirs."""
    options = recipe.checked()
    check_floats(input=input)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (tokens, vocabulary), not {tuple(input.shape)}")
    check_class_weight("weight", weight, input, input.shape[1])
    labels, _ = checked_labels(target, input, input.shape[1], ignore_index, False)
    stats = token_stats(input, labels, weight if recipe.label_smoothing else None, options)
    coefficients = _coefficients(recipe, labels, weight, input.shape[1], input, divisor)
    terms, dtype = weighted(stats, coefficients, recipe.use_token_scaling), dtype or input.dtype
    loss = terms.sum(1) if recipe.reduction == "none" else terms.sum()
    return _report(recipe, loss.to(dtype), stats, coefficients, labels, target.shape, dtype)


def head_loss(
    recipe: Recipe, head: Head, count: Count, shape: Any, accum_dtype: torch.dtype | None, max_bytes: int,
    divisor: Any = None,
) -> Any:  # fmt: skip
    """The fused loss over `divisor`. Dividing here, before the gradients are formed, saves a pass over them."""
    options = recipe.checked()
    coefficients = _coefficients(recipe, head.labels, head.class_weight, head.weight.shape[0], head.hidden, divisor)
    class_weight = head.class_weight if recipe.label_smoothing else None
    head = Head(head.hidden, head.weight, head.bias, head.labels, count(), class_weight)  # torch 2.7 traces no _replace
    if recipe.reduction == "none":
        stats = linear_stats(head, accum_dtype, max_bytes, options)
        loss = weighted(stats, coefficients, recipe.use_token_scaling).sum(1)
    else:
        loss, stats = linear_total(head, coefficients, bool(recipe.use_token_scaling), accum_dtype, max_bytes, options)
    return _report(recipe, loss, stats, coefficients, head.labels, shape, head.hidden.dtype)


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
) -> Any:
    """`F.cross_entropy` of (tokens, vocabulary) logits and class indices; a `CrossEntropyOutput` if more is asked for.

    `softcap` applies `softcap * tanh(input / softcap)` first, and `lse_square_scale` weighs a z-loss, the square of
    the log-sum-exp. The loss has input's dtype unless `loss_dtype` is fp32. `in_place` permits overwriting the
    logits, which is never needed.
    """
    check_choice((None, torch.float32), loss_dtype=loss_dtype)
    if size_average is not None or reduce is not None:  # torch's old spelling of the reduction
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    recipe = Recipe(
        lse_square_scale,
        label_smoothing,
        reduction,
        softcap,
        return_z_loss,
        return_token_accuracy,
        return_predicted_tokens,
    )
    return logits_loss(recipe, input, target, weight, ignore_index, loss_dtype)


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
) -> Any:
    """`liger_cross_entropy` of `F.linear(input, weight, bias)` in fp32, without ever holding all the logits.

    `max_bytes` bounds the working memory. `chunk_mem_const` is Liger's way to say so: that many times input's size.
    `accum_dtype=torch.float32` sums the weight's gradient over the chunks in fp32, in a buffer of its own.
    `skip_ignored` saves the work of ignored tokens, for which the host waits for the device once; under
    torch.compile and in a CUDA graph it never does. `use_token_scaling` weighs a token by its label's probability.
    """
    head, count = uncounted_head(
        input, weight, target, bias, ce_weight, ignore_index, skip_ignored, accum_dtype, max_bytes
    )
    recipe = Recipe(
        lse_square_scale, label_smoothing, reduction, softcap,
        return_z_loss, return_token_accuracy, return_predicted_tokens, use_token_scaling,
    )  # fmt: skip
    return head_loss(recipe, head, count, target.shape, accum_dtype, working_bytes(head, max_bytes, chunk_mem_const))
