"""The losses' separate passes. A forward gives the gradients too, which its backward multiplies by the loss's own."""

from typing import Any

import torch
from torch import Tensor

from ... import _runtime as rt
from ...losses.ce_tvd import checked_pair, fused_ce_tvd
from ...losses.divergences import liger_fused_linear_jsd, liger_fused_linear_kl_div, liger_jsd, liger_kl_div, liger_tvd
from ...losses.score_centering import CenteringOptions, ISCorrection, Sampler, centered_terms
from ...losses.sequences import Model
from ...ops._shared.outputs import at_least_fp32
from ...ops.ce_tvd import op as ce_tvd
from ...ops.ce_tvd import passes as ce_tvd_passes
from ...ops.lm_head.objective import MAX_BYTES
from ...ops.token_stats.reference import LSE
from ..autograd_functions import LigerCrossEntropyFunction, LigerFusedLinearCrossEntropyFunction
from ..functional import refuse_backends
from ._autograd import differentiated, gradients

__all__ = [
    "check_loss_dtype",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "fused_ce_tvd_backward",
    "fused_ce_tvd_forward",
    "fused_linear_cross_entropy_backward",
    "fused_linear_cross_entropy_forward",
    "fused_linear_jsd_backward",
    "fused_linear_jsd_forward",
    "fused_linear_kl_div_backward",
    "fused_linear_kl_div_forward",
    "fused_linear_score_centering_forward",
    "jsd_backward",
    "jsd_forward",
    "kldiv_backward_triton",
    "kldiv_forward_triton",
    "tv_distance_forward_triton",
    "tvd_backward_triton",
]
#: Tensors, with None for each that was not asked for.
Values = tuple[Any, ...]


@torch.no_grad()
def _scaled(factor: Tensor, *grads: Tensor | None) -> Values:
    return tuple(None if grad is None else (grad * factor).to(grad.dtype) for grad in grads)


def _scaled_sums(grad_output: Tensor, *grads: Tensor | None) -> Values:
    if grad_output.numel() != 1:
        raise ValueError("grad_output must be one number: the forward has summed the gradients over the tokens")
    return _scaled(grad_output.reshape(()), *grads)


def check_loss_dtype(loss_dtype: torch.dtype | None) -> None:
    rt.check_choice((None, torch.float32), loss_dtype=loss_dtype)


def cross_entropy_forward(
    _input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    lse_square_scale: float,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    return_z_loss: bool,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
) -> Values:
    """The loss, z-loss, accuracy and predictions; then the gradient, or the logits if they want none."""
    formula = weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap
    reports = return_z_loss, return_token_accuracy, return_predicted_tokens

    def loss(logits: Tensor) -> Values:
        return LigerCrossEntropyFunction.apply(logits, target, *formula, *reports, loss_dtype)

    results, (grad,) = differentiated(loss, (_input,), wanted=(_input.requires_grad,))
    return *results, _input if grad is None else grad


def cross_entropy_backward(_input: Tensor, grad_output: Tensor, in_place: bool = False) -> Tensor:
    """`_input` is the forward's last result."""
    (grad,) = _scaled(grad_output[:, None] if grad_output.dim() else grad_output, _input)
    return grad


def fused_linear_cross_entropy_forward(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    ce_weight: Tensor | None = None,
    bias: Tensor | None = None,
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
    ce_impl: None = None,
    ce_mode: None = None,
    token_grad_output: Tensor | None = None,
    compute_gradients: bool | None = None,
    weight_requires_grad: bool | None = None,
    chunk_mem_const: int | None = None,
) -> Values:
    """The loss, z-loss, accuracy and predictions, then the gradients of the input, the weight and the bias.

    With `reduction="none"`, `token_grad_output` is each token's incoming gradient.
    """
    if token_grad_output is not None and reduction != "none":
        raise ValueError(f"token_grad_output needs reduction='none', not {reduction!r}")
    formula = ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap
    reports = return_z_loss, accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Values:
        return LigerFusedLinearCrossEntropyFunction.apply(
            hidden, weight, target, bias, *formula, *reports, ce_impl, ce_mode, chunk_mem_const
        )

    of_weight = weight.requires_grad if weight_requires_grad is None else weight_requires_grad
    if compute_gradients is None:
        compute_gradients = _input.requires_grad or of_weight or rt.wants_grad(bias)
    wanted = compute_gradients, compute_gradients and of_weight, compute_gradients
    results, (d_input, d_weight, d_bias) = differentiated(
        loss, (_input, weight, bias), token_grad_output, wanted=wanted
    )
    return *results, torch.zeros_like(_input) if d_input is None else d_input, d_weight, d_bias


def fused_linear_cross_entropy_backward(
    grad_output: Tensor, grad_input: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> Values:
    return _scaled_sums(grad_output, grad_input, grad_weight, grad_bias)


def jsd_forward(
    _input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None,
    beta: float,
    ignore_index: int,
    has_label: bool,
    jsd_impl: None = None,
    jsd_mode: None = None,
) -> Values:
    refuse_backends(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
    labels = shift_labels if has_label else None
    results, grads = differentiated(lambda x: liger_jsd(x, target.detach(), labels, beta, ignore_index), (_input,))
    return results + grads


def jsd_backward(dX: Tensor, grad_output: Tensor) -> Tensor:
    (grad,) = _scaled(grad_output, dX)
    return grad


@torch.no_grad()
def kldiv_forward_triton(y_pred: Tensor, y_true: Tensor, log_target: bool, reduction: str, eps: float) -> Tensor:
    return liger_kl_div(y_pred, y_true, reduction=reduction, log_target=log_target, eps=eps)


@torch.no_grad()
def kldiv_backward_triton(target: Tensor, grad_output: Tensor, new_grads: Tensor, log_target: bool) -> Tensor:
    """The gradient of the terms or of their sum, in `new_grads`. The caller divides it for a mean."""
    rt.check_shape(target.shape, new_grads=new_grads)
    return new_grads.copy_((target.exp() if log_target else target) * -grad_output)


def tv_distance_forward_triton(
    p: Tensor, q: Tensor, shift_labels: Tensor | None, reduction: str, ignore_index: int, has_label: bool
) -> Values:
    labels = shift_labels if has_label else None
    results, grads = differentiated(lambda p: liger_tvd(p, q.detach(), labels, reduction, ignore_index), (p,))
    return results + grads


def tvd_backward_triton(grad_output: Tensor, grads: Tensor) -> Tensor:
    return jsd_backward(grads, grad_output)


def fused_linear_jsd_forward(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None,
    jsd_beta: float,
    ignore_index: int,
    has_label: bool,
    temperature: float,
    accum_dtype: torch.dtype | None = None,
) -> Values:
    """The loss, and the gradients of the student's input and weight."""
    teacher, labels = (teacher_input.detach(), teacher_weight.detach()), shift_labels if has_label else None

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        return liger_fused_linear_jsd(
            hidden, weight, *teacher, labels, jsd_beta, ignore_index, temperature, accum_dtype
        )

    results, grads = differentiated(loss, (student_input, student_weight), wanted=(True, student_weight.requires_grad))
    return results + grads


def fused_linear_jsd_backward(grad_output: Tensor, grad_input: Tensor, grad_weight: Tensor | None) -> Values:
    return _scaled_sums(grad_output, grad_input, grad_weight)


def fused_linear_kl_div_forward(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None,
    reduction: str,
    ignore_index: int,
    has_label: bool,
    temperature: float,
    eps: float,
    accum_dtype: torch.dtype | None = None,
) -> Values:
    """The loss, and the gradients of the student's input and weight."""
    labels = shift_labels if has_label else None

    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        return liger_fused_linear_kl_div(
            hidden, weight, target.detach(), labels, reduction, ignore_index, temperature, eps, accum_dtype
        )

    results, grads = differentiated(loss, (student_input, student_weight), wanted=(True, student_weight.requires_grad))
    return results + grads


def fused_linear_kl_div_backward(grad_output: Tensor, grad_input: Tensor, grad_weight: Tensor | None) -> Values:
    return _scaled_sums(grad_output, grad_input, grad_weight)


@torch.no_grad()
def fused_ce_tvd_forward(student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int) -> Values:
    """The two losses, the two log-sum-exps, and the mean under the student of the sign of its excess."""
    labels, wait = checked_pair(student_logits, teacher_logits, target, ignore_index)
    wait()
    student_logits, teacher_logits = rt.waited((student_logits, teacher_logits))
    if rt.route(student_logits, teacher_logits) != rt.REFERENCE:
        found = ce_tvd_passes.forward(student_logits, teacher_logits, labels)
        return *ce_tvd.losses_of(found), found.student_stats[:, LSE], found.teacher_stats[:, LSE], found.mean_signs
    x, y = (logits.to(at_least_fp32(logits.dtype)) for logits in (student_logits, teacher_logits))
    stats = x.logsumexp(-1), y.logsumexp(-1), (x.softmax(-1) * (x.softmax(-1) - y.softmax(-1)).sign()).sum(-1)
    return *ce_tvd.ce_tvd(x, y, labels), *[values.where(labels >= 0, 0) for values in stats]


def fused_ce_tvd_backward(
    grad_ce: Tensor,
    grad_tvd: Tensor,
    student_logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor,
    ce: Tensor,
    student_lse: Tensor,
    teacher_lse: Tensor,
    sigma: Tensor,
    ignore_index: int,
) -> Tensor:
    def losses(logits: Tensor) -> Values:
        return fused_ce_tvd(logits, teacher_logits, target, ignore_index)

    (grad,) = gradients(losses, (student_logits,), grad_ce, grad_tvd)
    return grad


def fused_linear_score_centering_forward(
    _input: Tensor,
    weight: Tensor,
    ids: Tensor,
    advantages: Tensor,
    sampler_token_logps: Tensor,
    sampler_topk_logps: Tensor,
    bias: Tensor | None,
    normalizer: float,
    score_center: bool,
    correction: ISCorrection | None,
    temperature: float,
    eps: float,
    compute_grad_input: bool,
    compute_grad_weight: bool,
    compute_grad_bias: bool,
    chunk_size: int | None = None,
) -> Values:
    """For flat tokens, whose `ids` are the sampled word and then the top words.

    Gives each token's loss, entropy, KL and whether it was dropped, then the gradients of the sum over `normalizer`.
    """
    options = CenteringOptions(score_center, correction, temperature, eps, chunk_size)
    options.check()
    rt.check_number("normalizer", normalizer, 0, closed=False)
    per_token = ids[:, 0], advantages, sampler_token_logps, ids[:, 1:], sampler_topk_logps
    sampler = Sampler(*[values[None] for values in per_token])

    def terms(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Values:
        return centered_terms(Model(hidden[None], weight, bias), sampler, options, normalizer, MAX_BYTES)

    wanted = compute_grad_input, compute_grad_weight, compute_grad_bias
    (_, *each_token), grads = differentiated(terms, (_input, weight, bias), wanted=wanted)
    return *each_token, *grads
