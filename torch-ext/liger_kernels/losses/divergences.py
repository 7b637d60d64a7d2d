"""KL, Jensen-Shannon and total variation, from distributions or fused with the student's head, and distillation.

`shift_labels` only marks the tokens to leave out, by `ignore_index`. A mean over no token is 0.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number, check_shape
from ..ops._chunks import MAX_BYTES
from ..ops.divergence import Side, divergence
from ._inputs import check_ignore_index, check_memory, checked_labels, checked_linear, refuse_sharded, renamed

_REDUCTIONS = ("batchmean", "mean", "sum")


def _labels(name: str, labels: Any, like: Tensor, ignore_index: int, skip: bool, classes: int = 0) -> Any:
    """`checked_labels` for an argument of that name. Without `classes`, all that are not ignored become 0."""
    check_ignore_index(ignore_index)
    if labels is None and name == "shift_labels":
        return like.new_zeros(like.shape[:-1], dtype=torch.int32).flatten(), None
    if not classes and isinstance(labels, Tensor):
        labels, ignore_index = (labels.long() == ignore_index).to(labels.dtype), 1
    return renamed({"target": name}, checked_labels, labels, like, classes or 1, ignore_index, skip)


def _share(labels: Tensor | None, like: Tensor, reduction: str = "batchmean", width: int = 1) -> Tensor:
    """What the reduction multiplies the sum by, with shape (1,). Without labels, every row of `like` counts."""
    dtype, width = torch.promote_types(like.dtype, torch.float32), width if reduction == "mean" else 1
    if reduction == "sum":
        return like.new_ones(1, dtype=dtype)
    if labels is None:
        return like.new_full((1,), 1 / max(1, like.shape[0] * width), dtype=dtype)
    return ((labels >= 0).sum(0, keepdim=True).to(dtype) * width).clamp(min=1).reciprocal()


def _jsd_kind(name: str, beta: float) -> str:
    check_number(name, beta, 0, 1)
    return "forward" if beta == 0 else "reverse" if beta == 1 else "jsd"


def _plain(
    kind: str, input: Tensor, target: Tensor, labels: Any, ignore_index: int, reduction: str, beta: float, eps: float
) -> Tensor:
    check_choice((*_REDUCTIONS, "none"), reduction=reduction)
    check_number("eps", eps, 0)
    check_floats(target=target)
    check_floats(input=input, target=target)
    refuse_sharded(input=input, target=target)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (tokens, classes), not {tuple(input.shape)}")
    check_shape(input.shape, target=target)
    marks, _ = _labels("shift_labels", labels, input, ignore_index, False)
    share = None if reduction == "none" else _share(None if labels is None else marks, input, reduction, input.shape[1])
    options = kind, float(beta), float(eps), 1.0, False
    return divergence((input, None, None), (target, None, None), marks, None, share, options)[0]


def liger_kl_div(
    input: Tensor, target: Tensor, size_average: bool = True, reduce: bool = True, reduction: str = "mean",
    log_target: bool = False, eps: float = 1e-10,
) -> Tensor:  # fmt: skip
    """`F.kl_div` of (tokens, classes) log-probabilities, in fp32. A target below `eps` takes the log of `eps`."""
    reduction = "none" if reduce is False else "sum" if size_average is False else reduction
    return _plain("forward" if log_target else "kl", input, target, None, -100, reduction, 0, eps)


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    """The mean over tokens of `beta KL(p, m) + (1 - beta) KL(q, m)`, for `m = beta p + (1 - beta) q`, in input's dtype.

    `input` is log q and `target` is log p, both (tokens, classes). A `beta` of 0 gives KL(p, q), and 1 gives KL(q, p).
    """
    return _plain(_jsd_kind("beta", beta), input, target, shift_labels, ignore_index, "batchmean", beta, 0).to(input)


def liger_tvd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    """`abs(input - target) / 2` of (tokens, classes) probabilities, reduced as `F.kl_div` reduces, in fp32."""
    return _plain("tvd", input, target, shift_labels, ignore_index, reduction, 0, 0)


def _side(who: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> Side:
    names = {name: f"{who}_{name}" for name in ("input", "weight", "bias")}
    return renamed(names, checked_linear, input, weight, bias)


def _teacher(student_input: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    side = _side("teacher", input, weight, bias)
    check_floats(student_input=student_input, teacher_input=input)
    check_shape((*student_input.shape[:-1], input.shape[-1]), teacher_input=input)
    return tuple(None if t is None else t.detach() for t in side)


def _scale(temperature: float, weight: Tensor, accum_dtype: torch.dtype | None, max_bytes: int) -> float:
    """The logits' scale, once the options that every fused loss has are checked."""
    check_number("temperature", temperature, 0, closed=False)
    check_memory(weight, accum_dtype, max_bytes)
    return 1 / temperature


def liger_fused_linear_kl_div(
    student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None,
    reduction: str = "batchmean", ignore_index: int = -100, temperature: float = 1.0, eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None, *, max_bytes: int = MAX_BYTES,
) -> Tensor:  # fmt: skip
    """`liger_kl_div` of the student's log-softmax and (tokens, vocabulary) probabilities, without all the logits.

    `accum_dtype` and `max_bytes` are those of `liger_fused_linear_cross_entropy`.
    """
    check_choice(_REDUCTIONS, reduction=reduction)
    check_number("eps", eps, 0)
    student = _side("student", student_input, student_weight, None)
    check_floats(target=target)
    check_floats(student_input=student_input, target=target)
    refuse_sharded(target=target)
    check_shape((student[0].shape[0], student_weight.shape[0]), target=target)
    options = "kl", 0.0, float(eps), _scale(temperature, student_weight, accum_dtype, max_bytes), False
    labels, kept = _labels("shift_labels", shift_labels, student_input, ignore_index, True)
    share = _share(labels, student_input, reduction, target.shape[1])
    return divergence(student, (target, None, None), labels, kept, share, options, accum_dtype, max_bytes)[0]


def liger_fused_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    shift_labels: Tensor | None = None, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None, *, max_bytes: int = MAX_BYTES,
) -> Tensor:  # fmt: skip
    """`liger_jsd` of the two heads' log-softmax, in fp32 and without all the logits. The teacher gets no gradient."""
    student = _side("student", student_input, student_weight, None)
    teacher = _teacher(student_input, teacher_input, teacher_weight, None)
    check_shape((student_weight.shape[0], teacher_weight.shape[1]), teacher_weight=teacher_weight)
    kind, scale = _jsd_kind("jsd_beta", jsd_beta), _scale(temperature, student_weight, accum_dtype, max_bytes)
    labels, kept = _labels("shift_labels", shift_labels, student_input, ignore_index, True)
    share, options = _share(labels, student_input), (kind, float(jsd_beta), 0.0, scale, False)
    return divergence(student, teacher, labels, kept, share, options, accum_dtype, max_bytes)[0]


def distillation_loss(
    cosine: bool, student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    true_labels: Tensor, student_bias: Tensor | None, teacher_bias: Tensor | None, weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5, beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    compiled: bool = True, chunk_size: int = 1024, return_soft_hard_loss: bool = False, *, max_bytes: int = MAX_BYTES,
) -> Any:  # fmt: skip
    """A weighted sum of two means over the tokens, in fp32; on request also the two, which have no gradient.

    The soft loss is the JSD from the teacher, or `beta * (1 - cos)` between the logits, and the hard loss is the
    labels' cross entropy at temperature 1. The teacher gets no gradient. If its vocabulary is larger, zeros extend the
    student's logits for the soft loss. `compiled` and `chunk_size` are not needed: `max_bytes` sizes the chunks.
    """
    student = _side("student", student_input, student_weight, student_bias)
    teacher, classes = _teacher(student_input, teacher_input, teacher_weight, teacher_bias), student_weight.shape[0]
    if teacher_weight.shape[0] < classes:
        raise ValueError(f"teacher_weight must have {classes} rows or more, not {teacher_weight.shape[0]}")
    for name, value in ("weight_hard_loss", weight_hard_loss), ("weight_soft_loss", weight_soft_loss), ("beta", beta):
        check_number(name, value)
    kind, hard = "cosine" if cosine else _jsd_kind("beta", beta), bool(weight_hard_loss != 0 or return_soft_hard_loss)
    options = kind, float(beta), 1e-8, _scale(temperature, student_weight, None, max_bytes), hard
    labels, kept = _labels("true_labels", true_labels, student_input, ignore_index, True, classes if hard else 0)
    share = _share(labels, student_input)
    weights = torch.cat((share * weight_soft_loss, share * weight_hard_loss)) if hard else share * weight_soft_loss
    loss, sums = divergence(student, teacher, labels, kept, weights, options, None, max_bytes)
    return (loss, *(sums * share).unbind()) if return_soft_hard_loss else loss
