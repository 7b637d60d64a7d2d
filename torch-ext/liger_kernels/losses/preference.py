"""DPO, CPO, SimPO, ORPO and KTO, fused with the head.

`_input` is (batch, tokens, width) and `target` is (batch, tokens). For pairs, the chosen sequences are the first half
of the batch. Each returns the loss and a tuple of metrics. `max_bytes` bounds the working memory, and takes the place
of the hints `compiled` and `chunk_size`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from .._runtime import check_choice, check_number, may_wait
from ..ops._tiles import Maybe
from ..ops.linear_objective import MAX_BYTES, linear_objective
from ._inputs import checked_labels, renamed
from ._sequences import Model, constant, reference_log_probs, sequence_head

Result = tuple[Tensor, tuple[Tensor, ...]]
_PLAIN = (1.0, 0.0, False, False, False)


def _smoothed(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _exo(margin: Tensor, prior: float) -> Tensor:
    return sigmoid(margin) * (logsigmoid(margin) - math.log(prior))


def dpo_formula(loss_type: str, beta: float, smoothing: float, tau: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Each pair's loss, from the rewards of the winner and the loser."""
    formulas = {
        "sigmoid": lambda w, v: -logsigmoid(w - v),
        "hinge": lambda w, v: (1 - (w - v)).relu(),
        "exo_pair": lambda w, v: _exo(w - v, 1 - smoothing) + _exo(v - w, smoothing),
        "nca_pair": lambda w, v: -logsigmoid(w) - (logsigmoid(-w) + logsigmoid(-v)) / 2,
        "robust": lambda w, v: _smoothed(w - v, -smoothing / (1 - 2 * smoothing)),
        "bco_pair": lambda w, v: -logsigmoid(w) - logsigmoid(-v),
        "sppo_hard": lambda w, v: ((w - 0.5).square() + (v + 0.5).square()) / beta**2,
        "apo_zero": lambda w, v: sigmoid(-w) + sigmoid(v),
        "apo_down": lambda w, v: sigmoid(w) + sigmoid(v - w),
        "discopop": lambda w, v: (
            (logsigmoid((w - v) / tau) + (v - w)).exp() - logsigmoid(w - v) * sigmoid((v - w) / tau)
        ),
    }
    check_choice(tuple(formulas), loss_type=loss_type)
    check_number("beta", beta, 0, closed=loss_type != "sppo_hard")
    check_number("discopop_tau", tau, 0, closed=False)
    check_number("label_smoothing", smoothing, 0, closed=loss_type != "exo_pair")
    if smoothing and smoothing >= (limit := {"robust": 0.5, "exo_pair": 1}.get(loss_type, 0)):
        raise ValueError(
            f"label_smoothing must be {f'below {limit}' if limit else 0} for {loss_type!r}, not {smoothing}"
        )
    return formulas[loss_type]


def _sequences(
    model: Model, reference: Model | None, target: Tensor, ignore_index: int, average: bool, max_bytes: int
) -> tuple[Any, ...]:
    """The head, each token's share in its sequence, the reference's log-probabilities, and the sums of logits."""
    head, (input, weight, bias) = sequence_head(model, target, ignore_index, max_bytes), model
    dtype = torch.promote_types(input.dtype, torch.float32)
    shares = (head.labels >= 0).view(target.shape).to(dtype)
    if average:
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    base = 0 if reference is None else reference_log_probs(reference, target, ignore_index, max_bytes, _PLAIN)
    with torch.no_grad():  # the sum takes in the ignored tokens, whose logits are never computed
        logits = (input.sum(1, dtype=dtype) * weight.sum(0, dtype=dtype)).sum(1)
        return head, shares, base, logits if bias is None else logits + input.shape[1] * bias.sum(dtype=dtype)


def _paired(
    formula: Callable[[Tensor, Tensor], tuple[Tensor, ...]], model: Model, reference: Model | None, target: Tensor,
    ignore_index: int, beta: float, alpha: float, with_nll: bool, average: bool, max_bytes: int,
    nll_target: Maybe = None,
) -> Result:  # fmt: skip
    """`formula` takes the chosen and the rejected log-ratios. It gives each pair's loss, then any further metrics."""
    check_number("beta", beta, 0)
    check_number("alpha", alpha)
    head, shares, base, logits = _sequences(model, reference, target, ignore_index, average, max_bytes)
    (input, weight, bias), (batch, length), pairs = model, target.shape, target.shape[0] // 2
    if batch % 2:
        raise ValueError(f"_input must hold the chosen sequences and as many rejected ones, not {batch} in all")
    labels, members = head.labels.view(batch, length), 2
    taught, clash = labels[:pairs], None
    if with_nll and nll_target is not None:
        names = {"input": "_input", "target": "nll_target"}
        taught = renamed(names, checked_labels, nll_target, input, weight.shape[0], ignore_index, False)[0]
        taught = taught.view(batch, length)[:pairs]
        rows = [labels[:pairs].where(labels[:pairs] >= 0, taught), labels[pairs:]]
        differs = (taught >= 0) & (taught != rows[0])
        if not may_wait(input.device) or differs.any():  # a token with two labels takes part twice
            input, clash, members = torch.cat((input, input[:pairs])), differs, 3
            rows.append(taught.where(clash, -1))
        head = sequence_head((input, weight, bias), torch.cat(rows), -1, max_bytes)
    counted, logits = taught >= 0, logits.view(2, pairs).sum(1) / max(1, pairs * length * weight.shape[0])
    # A side with no label has no mean. Without a reference, the 0 that stands for it would pass for certainty.
    judged = (labels >= 0).any(1).view(2, pairs).all(0) | (not average or reference is not None)
    shares, base = shares.view(2, pairs, length), 0 if reference is None else base.view(2, pairs, length)

    def objective(log_probs: Tensor) -> Result:
        # Every part has the same symbolic size: torch 2.11 cannot compile a guard that a GPU's backward thread makes.
        rows = log_probs.view(members, pairs, length)
        chosen, rejected = ((rows[:2] - base) * shares).sum(2)
        loss, *more = (values.where(judged, 0).sum() / max(1, pairs) for values in formula(chosen, rejected))
        nll = torch.zeros_like(loss)
        if with_nll:
            own = rows[0] if clash is None else rows[2].where(clash, rows[0])
            nll = -own.where(counted, 0).sum() / counted.sum().clamp(min=1)
        sums = (rows[:2] * shares).sum(2)
        return loss + alpha * nll, (sums[0], sums[1], logits[0], logits[1], nll, beta * chosen, beta * rejected, *more)

    return linear_objective(head, objective, (members, pairs, length), max_bytes, _PLAIN)


def liger_fused_linear_dpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Maybe = None, ref_input: Maybe = None,
    ref_weight: Maybe = None, ref_bias: Maybe = None, ignore_index: int = -100, beta: float = 0.1,
    compute_nll_loss: bool = False, compiled: bool = True, use_ref_model: bool = True, average_log_prob: bool = False,
    chunk_size: int = 1, loss_type: str = "sigmoid", label_smoothing: float = 0.0, discopop_tau: float = 0.05,
    alpha: float = 1.0, *, max_bytes: int = MAX_BYTES,
) -> Result:  # fmt: skip
    """Metrics: chosen and rejected log-probabilities, their mean logits, the NLL, and chosen and rejected rewards."""
    formula = dpo_formula(loss_type, beta, label_smoothing, discopop_tau)
    reference = (ref_input, ref_weight, ref_bias) if use_ref_model else None
    return _paired(
        lambda chosen, rejected: (formula(beta * chosen, beta * rejected),), (_input, weight, bias), reference, target,
        ignore_index, beta, alpha, compute_nll_loss, average_log_prob, max_bytes,
    )  # fmt: skip


def liger_fused_linear_cpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Maybe = None, ignore_index: int = -100, beta: float = 0.1,
    alpha: float = 1.0, label_smoothing: float = 0.0, compute_nll_loss: bool = True, compiled: bool = True,
    average_log_prob: bool = False, chunk_size: int = 1, *, max_bytes: int = MAX_BYTES,
) -> Result:  # fmt: skip
    """DPO's sigmoid loss without a reference, plus `alpha` times the chosen tokens' NLL. The metrics are DPO's."""
    check_number("label_smoothing", label_smoothing, 0, 1)
    return _paired(
        lambda chosen, rejected: (_smoothed(beta * (chosen - rejected), label_smoothing),), (_input, weight, bias),
        None, target, ignore_index, beta, alpha, compute_nll_loss, average_log_prob, max_bytes,
    )  # fmt: skip


def liger_fused_linear_simpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Maybe = None, ignore_index: int = -100, beta: float = 0.1,
    alpha: float = 1.0, label_smoothing: float = 0.0, compute_nll_loss: bool = False, compiled: bool = True,
    gamma: float = 0.5, chunk_size: int = 1, *, max_bytes: int = MAX_BYTES,
) -> Result:  # fmt: skip
    """CPO on mean log-probabilities, which asks for a margin of `gamma`."""
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("gamma", gamma)
    return _paired(
        lambda chosen, rejected: (_smoothed(beta * (chosen - rejected) - gamma, label_smoothing),),
        (_input, weight, bias), None, target, ignore_index, beta, alpha, compute_nll_loss, True, max_bytes,
    )  # fmt: skip


def liger_fused_linear_orpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Maybe = None, ignore_index: int = -100, beta: float = 0.1,
    compute_nll_loss: bool = True, nll_target: Maybe = None, compiled: bool = True, chunk_size: int = 1,
    *, max_bytes: int = MAX_BYTES,
) -> Result:  # fmt: skip
    """`nll_target` gives the NLL its own labels. After DPO's metrics: the log odds ratio's log-sigmoid, and itself."""

    def formula(chosen: Tensor, rejected: Tensor) -> tuple[Tensor, ...]:
        # The bound keeps the odds finite for a sequence that is certain, or has no label.
        first, second = (mean - (-mean.clamp(max=-1e-30).expm1()).log() for mean in (chosen, rejected))
        fit = logsigmoid(first - second)
        return -beta * fit, fit, first - second

    model = _input, weight, bias
    return _paired(formula, model, None, target, ignore_index, beta, 1.0, compute_nll_loss, True, max_bytes, nll_target)


def liger_fused_linear_kto(
    _input: Tensor, weight: Tensor, target: Tensor, preference_labels: Maybe, bias: Maybe = None,
    ref_input: Maybe = None, ref_weight: Maybe = None, ref_bias: Maybe = None, kl: Maybe = None,
    ignore_index: int = -100, beta: float = 0.1, compiled: bool = True, use_ref_model: bool = True,
    average_log_prob: bool = False, chunk_size: int = 1, *, max_bytes: int = MAX_BYTES,
) -> Result:  # fmt: skip
    """`preference_labels` marks the chosen. Metrics: chosen and rejected sums of log-probabilities, logits, rewards."""
    check_number("beta", beta, 0)
    model, reference = (_input, weight, bias), (ref_input, ref_weight, ref_bias) if use_ref_model else None
    head, shares, base, logits = _sequences(model, reference, target, ignore_index, average_log_prob, max_bytes)
    batch, length = target.shape
    chosen = constant("preference_labels", preference_labels, _input, (batch,)) > 0
    offset = 0 if kl is None else constant("kl", kl, _input, (), (1,), (batch,))

    def objective(log_probs: Tensor) -> Result:
        rows = log_probs.view(batch, length)
        ratios = ((rows - base) * shares).sum(1)
        gain = beta * (ratios - offset)
        metrics = (rows * shares).sum(1), logits, beta * ratios
        sums = tuple(values.where(side, 0).sum() for values in metrics for side in (chosen, ~chosen))
        return sigmoid(gain.where(~chosen, -gain)).sum() / max(1, batch), sums

    return linear_objective(head, objective, (1, batch, length), max_bytes, _PLAIN)
