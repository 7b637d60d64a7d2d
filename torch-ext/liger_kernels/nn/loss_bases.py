"""Liger-Kernel's base classes for a loss of one's own.

A subclass gives the formula, and its `forward` calls the base's with `cls` first. The gradients are computed in that
call. Where the formula reads log-probabilities, it gets the whole batch's at once, from the kernels, so the hints
`chunk_size` and `compiled` are not read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_count, check_number, first_order_only, wants_grad
from ..losses.grpo import MASKED, count_over_ranks
from ..losses.log_probs import linear_log_probs
from ..losses.sequences import Model, own_logit_sums
from ..ops._shared.outputs import at_least_fp32
from ..ops.lm_head.chunks import parts
from .passes._autograd import differentiated

__all__ = [
    "LigerFusedLinearDistillationBase",
    "LigerFusedLinearPPOBase",
    "LigerFusedLinearPreferenceBase",
    "LigerFusedLinearUnpairedPreferenceBase",
]
LossAndMetrics = tuple[Tensor, tuple[Any, ...]]
Grads = tuple[Tensor | None, ...]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _with_saved_grads(ctx: Any, model: Model, formula: Callable[[Model], tuple[Any, ...]]) -> LossAndMetrics:
    """`formula` gives the loss, then the metrics."""
    tensors = model.input, model.weight, model.bias
    wanted = [wants_grad(tensor) for tensor in tensors]
    (loss, *metrics), grads = differentiated(lambda *leaves: formula(Model(*leaves)), tensors, wanted=wanted)
    ctx.save_for_backward(*grads)
    return loss, tuple(metrics)


def _saved_grads(ctx: Any, grad_output: Any) -> Grads:
    """Of the input, the weight and the bias. A subclass may hand on its own `*grad_output` as one tuple."""
    first_order_only("a fused loss")
    factor = _as_tuple(grad_output)[0]
    return tuple(None if grad is None else grad * factor for grad in ctx.saved_tensors)


def _log_probs(model: Model, ids: Tensor, ignore_index: int, temperature: float = 1.0) -> Tensor:
    found = linear_log_probs(
        model.input, model.weight, ids, model.bias, temperature=temperature, ignore_index=ignore_index
    )
    return found.log_probs


class _SequenceLogProbs(NamedTuple):
    sums: Tensor
    counts: Tensor  #: of the labels

    def scores(self, *, average: bool) -> Tensor:
        return self.sums / self.counts.clamp(min=1) if average else self.sums

    def nll(self, first: int) -> Tensor:
        """The mean over the labels of the `first` sequences."""
        return -self.sums[:first].sum() / self.counts[:first].sum().clamp(min=1)


def _sequence_log_probs(model: Model, target: Tensor, ignore_index: int) -> _SequenceLogProbs:
    return _SequenceLogProbs(_log_probs(model, target, ignore_index).sum(-1), (target != ignore_index).sum(-1))


def _reference(input: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Model:
    if input is None or weight is None:
        raise ValueError("ref_input and ref_weight must be given with use_ref_model=True")
    return Model(input.detach(), weight.detach(), None if bias is None else bias.detach())


class LigerFusedLinearPreferenceBase(torch.autograd.Function):
    """For a batch whose first half is chosen and whose second is rejected."""

    @staticmethod
    def preference_loss_fn(*args: Any, **kwargs: Any) -> Any:
        """From the two halves' log-probabilities, the target and `beta`: the loss, and then any metrics."""
        raise NotImplementedError("a subclass defines preference_loss_fn")

    @staticmethod
    def forward(
        cls: Any,
        ctx: Any,
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        chunk_size: int = 1,
        ignore_index: int = -100,
        alpha: float = 1.0,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        nll_target: Tensor | None = None,
        compiled: bool = True,
        use_ref_model: bool = False,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        average_log_prob: bool = True,
        **loss_kwargs: Any,
    ) -> LossAndMetrics:
        """The metrics begin with both halves' log-probabilities, their mean logits, and the chosen half's NLL."""
        pairs, is_odd = divmod(len(target), 2)
        if is_odd:
            raise ValueError(f"target must hold pairs of sequences, not {len(target)}")
        if use_ref_model:
            ref_model = _reference(ref_input, ref_weight, ref_bias)
            ref = _sequence_log_probs(ref_model, target, ignore_index).scores(average=average_log_prob)
            loss_kwargs |= {"ref_chosen_logps": ref[:pairs], "ref_rejected_logps": ref[pairs:]}

        def formula(model: Model) -> tuple[Any, ...]:
            sequences = _sequence_log_probs(model, target, ignore_index)
            scores = sequences.scores(average=average_log_prob)
            if not compute_nll_loss:
                nll = scores.new_zeros(())
            elif nll_target is None:
                nll = sequences.nll(pairs)
            else:
                chosen = model._replace(input=model.input[:pairs])
                nll = _sequence_log_probs(chosen, nll_target[:pairs], ignore_index).nll(pairs)
            halves = scores[:pairs], scores[pairs:]
            loss, *more = _as_tuple(cls.preference_loss_fn(*halves, target, beta=beta, **loss_kwargs))
            mean_logits = own_logit_sums(model).view(2, pairs).mean(1) / (target.shape[1] * len(model.weight))
            return loss + alpha * nll, *halves, *mean_logits, nll, *more

        return _with_saved_grads(ctx, Model(_input, weight, bias), formula)

    @staticmethod
    def backward(ctx: Any, *grad_output: Any) -> Grads:
        d_input, d_weight, d_bias = _saved_grads(ctx, grad_output[0])
        return d_input, d_weight, None, d_bias, *[None] * 4


class LigerFusedLinearUnpairedPreferenceBase(torch.autograd.Function):
    """For sequences that are each liked or not."""

    @staticmethod
    def preference_loss_fn(*args: Any, **kwargs: Any) -> Any:
        """From the log-probabilities, the preference labels and the target: the loss, and then any metrics."""
        raise NotImplementedError("a subclass defines preference_loss_fn")

    @staticmethod
    def forward(
        cls: Any,
        ctx: Any,
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        preference_labels: Tensor,
        bias: Tensor | None = None,
        chunk_size: int = 1,
        ignore_index: int = -100,
        compiled: bool = True,
        use_ref_model: bool = False,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        average_log_prob: bool = False,
        **loss_kwargs: Any,
    ) -> LossAndMetrics:
        """The metrics begin with the sums of the liked and the other log-probabilities, and of their logits."""
        if use_ref_model:
            ref_model = _reference(ref_input, ref_weight, ref_bias)
            ref = _sequence_log_probs(ref_model, target, ignore_index).scores(average=average_log_prob)
            loss_kwargs["ref_log_prob_chunk"] = ref

        def formula(model: Model) -> tuple[Any, ...]:
            scores = _sequence_log_probs(model, target, ignore_index).scores(average=average_log_prob)
            loss, *more = _as_tuple(cls.preference_loss_fn(scores, preference_labels, target, **loss_kwargs))
            sides = preference_labels.bool(), ~preference_labels.bool()
            return loss, *[(values * side).sum() for values in (scores, own_logit_sums(model)) for side in sides], *more

        return _with_saved_grads(ctx, Model(_input, weight, bias), formula)

    @staticmethod
    def backward(ctx: Any, *grad_output: Any) -> Grads:
        d_input, d_weight, d_bias = _saved_grads(ctx, grad_output[0])
        return d_input, d_weight, None, None, d_bias


class LigerFusedLinearPPOBase(torch.autograd.Function):
    """For a policy loss over each sampled token's log-probability. A masked token's is 0."""

    @staticmethod
    def ppo_loss_fn(*args: Any, **kwargs: Any) -> Any:
        """From `per_token_logps`, the rollout and the options, all by name: the loss and a list of metrics."""
        raise NotImplementedError("a subclass defines ppo_loss_fn")

    @staticmethod
    def chunk_forward(
        input_chunk: Tensor,
        weight: Tensor,
        selected_token_ids: Tensor,
        bias: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        return _log_probs(Model(input_chunk, weight, bias), selected_token_ids, MASKED, temperature)

    @staticmethod
    def _compute_dapo_normalizer(attention_mask: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        total, ranks = count_over_ranks(attention_mask.float(), num_items_in_batch)
        return (total / ranks).clamp(min=1)

    @staticmethod
    def forward(
        cls: Any,
        ctx: Any,
        _input: Tensor,
        weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        beta: float = 0.04,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        temperature: float = 1.0,
        compiled: bool = True,
        use_ref_model: bool = False,
        chunk_size: int = 1,
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        vllm_is_ratio: Tensor | None = None,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        num_items_in_batch: Tensor | int | None = None,
    ) -> LossAndMetrics:
        given = locals()
        ids, ref = selected_token_ids.long().masked_fill(attention_mask == 0, MASKED), None
        if use_ref_model and ref_per_token_logps is None:
            ref = _log_probs(_reference(ref_input, ref_weight, ref_bias), ids, MASKED, temperature)
        elif use_ref_model and ref_per_token_logps is not None:
            ref = ref_per_token_logps.float()
        is_flat = vllm_is_ratio is not None and vllm_is_ratio.dim() == 1
        arguments = {name: given[name] for name in _FOR_PPO_LOSS} | {
            "full_attention_mask": attention_mask,
            "ref_per_token_logps": ref,
            "old_per_token_logps": None if old_per_token_logps is None else old_per_token_logps.float(),
            "vllm_is_ratio": given["vllm_is_ratio"][:, None] if is_flat else vllm_is_ratio,
        }

        def formula(model: Model) -> tuple[Any, ...]:
            loss, metrics = cls.ppo_loss_fn(per_token_logps=_log_probs(model, ids, MASKED, temperature), **arguments)
            return loss, *metrics

        return _with_saved_grads(ctx, Model(_input, weight, bias), formula)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, *grad_metrics: Any) -> Grads:
        d_input, d_weight, d_bias = _saved_grads(ctx, grad_output)
        return d_input, d_weight, None, None, None, d_bias, *[None] * 21


#: The forward's arguments that `ppo_loss_fn` gets as they are.
_FOR_PPO_LOSS = """
    attention_mask advantages epsilon_low epsilon_high beta loss_type max_completion_length importance_sampling_level
    sapo_temperature_pos sapo_temperature_neg delta use_bias_correction_kl vespo_k_pos vespo_lambda_pos vespo_k_neg
    vespo_lambda_neg num_items_in_batch
""".split()


class _Logits(NamedTuple):
    student: Tensor
    teacher: Tensor
    hard_loss: Tensor | float  #: the student's cross entropy, summed


class LigerFusedLinearDistillationBase(torch.autograd.Function):
    """For a formula over both models' logits. PyTorch computes it for `chunk_size` tokens at a time."""

    @staticmethod
    def distillation_loss_fn(
        student_logits: Tensor, teacher_logits: Tensor, target: Tensor | None = None, ignore_index: int | None = None
    ) -> Tensor:
        """The sum over these tokens. A subclass's also gets `beta`, and any further keywords of the forward."""
        raise NotImplementedError("a subclass defines distillation_loss_fn")

    @staticmethod
    def chunk_forward(
        student_input_chunk: Tensor,
        student_weight: Tensor,
        teacher_input_chunk: Tensor,
        teacher_weight: Tensor,
        target_chunk: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        ignore_index: int = -100,
        compute_ce_loss: bool = True,
    ) -> _Logits:
        student = F.linear(student_input_chunk, student_weight, student_bias)
        with torch.no_grad():
            teacher = F.linear(teacher_input_chunk, teacher_weight, teacher_bias)
        if not compute_ce_loss:
            return _Logits(student, teacher, hard_loss=0.0)
        rows, labels = student.flatten(0, -2).to(at_least_fp32(student.dtype)), target_chunk.flatten()
        return _Logits(student, teacher, F.cross_entropy(rows, labels, ignore_index=ignore_index, reduction="sum"))

    @staticmethod
    def forward(
        cls: Any,
        ctx: Any,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        target: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        chunk_size: int = 1024,
        ignore_index: int = -100,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        compute_ce_loss: bool = True,
        temperature: float = 1.0,
        compiled: bool = True,
        return_soft_hard_loss: bool = False,
        **loss_kwargs: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        """The weighted mean loss over the labelled tokens; on request also its soft and hard parts."""
        check_number("temperature", temperature, 0, closed=False)
        count, missing = (target != ignore_index).sum().clamp(min=1), max(0, len(teacher_weight) - len(student_weight))

        def losses_of(part: slice, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
            labels, teacher_head = target[part], (teacher_input[part], teacher_weight)
            student, teacher, hard = LigerFusedLinearDistillationBase.chunk_forward(
                hidden, weight, *teacher_head, labels, bias, teacher_bias, ignore_index, compute_ce_loss
            )
            logits = F.pad(student / temperature, (0, missing)), teacher / temperature
            soft = cls.distillation_loss_fn(*logits, target=labels, ignore_index=ignore_index, beta=beta, **loss_kwargs)
            return (weight_hard_loss * hard + weight_soft_loss * soft) / count, soft / count, hard / count

        tensors = student_input, student_weight, student_bias
        wanted = [wants_grad(tensor) for tensor in tensors]
        d_input, *d_head = (torch.zeros_like(x) if x is not None and x.requires_grad else None for x in tensors)
        losses = [student_input.new_zeros((), dtype=at_least_fp32(student_input.dtype)) for _ in range(3)]
        for part in parts(len(student_input), check_count("chunk_size", chunk_size)):
            chunk = student_input[part], student_weight, student_bias
            results, grads = differentiated(partial(losses_of, part), chunk, wanted=wanted)
            totals = *losses, None if d_input is None else d_input[part], *d_head
            for total, term in zip(totals, results + grads, strict=True):
                if total is not None:
                    total.add_(term)
        ctx.save_for_backward(d_input, *d_head)
        loss, soft_loss, hard_loss = losses
        ctx.mark_non_differentiable(soft_loss, hard_loss)
        return (loss, soft_loss, hard_loss) if return_soft_hard_loss else loss

    @staticmethod
    def backward(ctx: Any, grad_output: Any, *args: Any) -> Grads:
        d_input, d_weight, d_bias = _saved_grads(ctx, grad_output)
        return d_input, d_weight, None, None, None, d_bias
