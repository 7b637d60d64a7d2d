"""KL, Jensen-Shannon and total variation, from distributions or fused with the student's head, and distillation.

`shift_labels` only marks the tokens to leave out, by `ignore_index`. A mean over no token is 0.
"""

import torch
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number, check_shape
from ..ops._shared.outputs import at_least_fp32
from ..ops.divergence.op import divergence_sum, divergence_terms
from ..ops.divergence.reference import DivergenceOptions, Kind
from ..ops.lm_head.chunks import MAX_BYTES, Linear
from ..ops.lm_head.distillation import Teacher, linear_divergence
from ..ops.lm_head.reference import Head
from ..ops.token_stats.shards import WHOLE
from .arguments import checked_linear, checked_memory, refuse_sharded, renamed
from .labels import Labels, check_ignore_index, checked_labels

_REDUCTIONS = ("batchmean", "mean", "sum")


def _marks(name: str, labels: Tensor, like: Tensor, ignore_index: int, *, skip_ignored: bool) -> Labels:
    """For labels of that name that only mark what is ignored: all the others become 0."""
    check_ignore_index(ignore_index)
    if isinstance(labels, Tensor):
        labels = (labels.long() == ignore_index).to(labels.dtype)
    return renamed(
        {"target": name}, checked_labels, labels, like, vocabulary=1, ignore_index=1, skip_ignored=skip_ignored
    )


def _shift_marks(shift_labels: Tensor | None, like: Tensor, ignore_index: int, *, skip_ignored: bool) -> Labels:
    if shift_labels is not None:
        return _marks("shift_labels", shift_labels, like, ignore_index, skip_ignored=skip_ignored)
    check_ignore_index(ignore_index)
    return Labels(like.new_zeros(like.shape[:-1], dtype=torch.int32).flatten(), kept=None)


def _share(labels: Tensor | None, like: Tensor, reduction: str = "batchmean", width: int = 1) -> Tensor:
    """What the reduction multiplies the sum by, with shape (1,). Without labels, every row of `like` counts."""
    dtype, width = at_least_fp32(like.dtype), width if reduction == "mean" else 1
    if reduction == "sum":
        return like.new_ones(1, dtype=dtype)
    if labels is None:
        return like.new_full((1,), 1 / max(1, like.shape[0] * width), dtype=dtype)
    return ((labels >= 0).sum(0, keepdim=True).to(dtype) * width).clamp(min=1).reciprocal()


def _jsd_kind(name: str, beta: float) -> Kind:
    check_number(name, beta, 0, 1)
    return "forward" if beta == 0 else "reverse" if beta == 1 else "jsd"


def _of_distributions(
    input: Tensor,
    target: Tensor,
    options: DivergenceOptions,
    reduction: str,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    check_choice((*_REDUCTIONS, "none"), reduction=reduction)
    check_floats(target=target)
    check_floats(input=input, target=target)
    refuse_sharded(input=input, target=target)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (tokens, classes), not {tuple(input.shape)}")
    check_shape(input.shape, target=target)
    marks = _shift_marks(shift_labels, input, ignore_index, skip_ignored=False).labels
    if reduction == "none":
        return divergence_terms(input, target, marks, options)
    share = _share(None if shift_labels is None else marks, input, reduction, width=input.shape[1])
    return divergence_sum(input, target, marks, share, options)


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    """`F.kl_div` of (tokens, classes) log-probabilities, in fp32. A target below `eps` takes the log of `eps`."""
    reduction = "none" if reduce is False else "sum" if size_average is False else reduction
    check_number("eps", eps, 0)
    options = DivergenceOptions("forward" if log_target else "kl", eps=float(eps))
    return _of_distributions(input, target, options, reduction)


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    """The mean over tokens of `beta KL(p, m) + (1 - beta) KL(q, m)`, for `m = beta p + (1 - beta) q`, in input's dtype.

    `input` is log q and `target` is log p, both (tokens, classes). A `beta` of 0 gives KL(p, q), and 1 gives KL(q, p).
    """
    options = DivergenceOptions(_jsd_kind("beta", beta), beta=float(beta))
    return _of_distributions(input, target, options, "batchmean", shift_labels, ignore_index).to(input)


def liger_tvd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    """`abs(input - target) / 2` of (tokens, classes) probabilities, reduced as `F.kl_div` reduces, in fp32."""
    return _of_distributions(input, target, DivergenceOptions("tvd"), reduction, shift_labels, ignore_index)


def _linear_of(who: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Linear:
    names = {name: f"{who}_{name}" for name in ("input", "weight", "bias")}
    return renamed(names, checked_linear, input, weight, bias)


def _teacher(student_input: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Teacher:
    linear = _linear_of("teacher", input, weight, bias)
    check_floats(student_input=student_input, teacher_input=input)
    check_shape((*student_input.shape[:-1], input.shape[-1]), teacher_input=input)
    return Teacher(linear.hidden.detach(), weight.detach(), None if bias is None else bias.detach())


def _scale(temperature: float) -> float:
    check_number("temperature", temperature, 0, closed=False)
    return 1 / temperature


def liger_fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None,
    *,
    max_bytes: int = MAX_BYTES,
) -> Tensor:
    """`liger_kl_div` of the student's log-softmax and (tokens, vocabulary) probabilities, without all the logits.

    `accum_dtype` and `max_bytes` are those of `liger_fused_linear_cross_entropy`.
    """
    check_choice(_REDUCTIONS, reduction=reduction)
    check_number("eps", eps, 0)
    student = _linear_of("student", student_input, student_weight)
    check_floats(target=target)
    check_floats(student_input=student_input, target=target)
    refuse_sharded(target=target)
    check_shape((student.hidden.shape[0], student_weight.shape[0]), target=target)
    options = DivergenceOptions("kl", eps=float(eps), scale=_scale(temperature))
    memory = checked_memory(student, max_bytes, accum_dtype)
    labels, kept = _shift_marks(shift_labels, student_input, ignore_index, skip_ignored=True)
    share = _share(labels, student_input, reduction, width=target.shape[1])
    return linear_divergence(Head(student, labels, WHOLE, kept), Teacher(target), share, options, memory).loss


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
    *,
    max_bytes: int = MAX_BYTES,
) -> Tensor:
    """`liger_jsd` of the two heads' log-softmax, in fp32 and without all the logits. The teacher gets no gradient."""
    student = _linear_of("student", student_input, student_weight)
    teacher = _teacher(student_input, teacher_input, teacher_weight)
    check_shape((student_weight.shape[0], teacher_weight.shape[1]), teacher_weight=teacher_weight)
    options = DivergenceOptions(_jsd_kind("jsd_beta", jsd_beta), beta=float(jsd_beta), scale=_scale(temperature))
    memory = checked_memory(student, max_bytes, accum_dtype)
    labels, kept = _shift_marks(shift_labels, student_input, ignore_index, skip_ignored=True)
    head = Head(student, labels, WHOLE, kept)
    return linear_divergence(head, teacher, _share(labels, student_input), options, memory).loss


def distillation_loss(
    cosine: bool,
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    true_labels: Tensor,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5,
    beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    compiled: bool = True,
    chunk_size: int = 1024,
    return_soft_hard_loss: bool = False,
    *,
    max_bytes: int = MAX_BYTES,
) -> Tensor | tuple[Tensor, ...]:
    """A weighted sum of two means over the tokens, in fp32; on request also the two, which have no gradient.

    The soft loss is the JSD from the teacher, or `beta * (1 - cos)` between the logits, and the hard loss is the
    labels' cross entropy at temperature 1. The teacher gets no gradient. If its vocabulary is larger, zeros extend the
    student's logits for the soft loss. `compiled` and `chunk_size` are not needed: `max_bytes` sizes the chunks.
    """
    student = _linear_of("student", student_input, student_weight, student_bias)
    teacher, classes = _teacher(student_input, teacher_input, teacher_weight, teacher_bias), student_weight.shape[0]
    if teacher_weight.shape[0] < classes:
        raise ValueError(f"teacher_weight must have {classes} rows or more, not {teacher_weight.shape[0]}")
    for name, value in ("weight_hard_loss", weight_hard_loss), ("weight_soft_loss", weight_soft_loss), ("beta", beta):
        check_number(name, value)
    hard_loss = bool(weight_hard_loss != 0 or return_soft_hard_loss)
    kind = "cosine" if cosine else _jsd_kind("beta", beta)
    options = DivergenceOptions(kind, beta=float(beta), eps=1e-8, scale=_scale(temperature), hard_loss=hard_loss)
    memory = checked_memory(student, max_bytes)
    if hard_loss:
        labels, kept = renamed(
            {"target": "true_labels"},
            checked_labels,
            true_labels,
            student_input,
            vocabulary=classes,
            ignore_index=ignore_index,
            skip_ignored=True,
        )
    else:
        labels, kept = _marks("true_labels", true_labels, student_input, ignore_index, skip_ignored=True)
    share = _share(labels, student_input)
    factors = torch.cat((share * weight_soft_loss, share * weight_hard_loss)) if hard_loss else share * weight_soft_loss
    loss, sums = linear_divergence(Head(student, labels, WHOLE, kept), teacher, factors, options, memory)
    return (loss, *(sums * share).unbind()) if return_soft_hard_loss else loss
