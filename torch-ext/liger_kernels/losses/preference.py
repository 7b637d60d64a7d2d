"""DPO, CPO, SimPO, ORPO and KTO, fused with the head.

`_input` is (batch, tokens, width) and `target` is (batch, tokens). For pairs, the chosen sequences are the first half
of the batch. Each returns the loss and a tuple of metrics. `max_bytes` bounds the working memory, and takes the place
of the hints `compiled` and `chunk_size`. `shards` is that of `liger_fused_linear_cross_entropy`, for both heads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from .._runtime import check_choice, check_number, may_wait
from ..ops._shared.outputs import at_least_fp32
from ..ops.lm_head.objective import MAX_BYTES, Groups, LossAndMetrics, linear_objective
from ..ops.lm_head.reference import Head
from ..ops.token_stats.reference import StatsOptions
from ..ops.token_stats.shards import summed
from .arguments import renamed
from .labels import checked_labels
from .sequences import (
    Targets,
    constant,
    own_logit_sums,
    policy_model,
    reference_log_probs,
    reference_model,
    sequence_head,
)
from .shards import Model, Shards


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


class _Sequences(NamedTuple):
    head: Head
    shares: Tensor  #: (batch, tokens): each token's share in its sequence's log-probability
    reference: Tensor | None  #: (batch, tokens) log-probabilities
    logit_sums: Tensor  #: (batch,)


def _sequences(model: Model, reference: Model | None, targets: Targets, max_bytes: int, *, average: bool) -> _Sequences:
    head = sequence_head(model, targets, max_bytes)
    shares = (head.labels >= 0).view(targets.ids.shape).to(at_least_fp32(model.input.dtype))
    if average:
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    log_probs = None if reference is None else reference_log_probs(reference, targets, StatsOptions(), max_bytes)
    return _Sequences(head, shares, log_probs, summed(own_logit_sums(model).detach(), model.shard))


class _PairOptions(NamedTuple):
    beta: float
    alpha: float  #: the weight of the chosen tokens' NLL
    with_nll: bool
    average: bool  #: whether a sequence's log-probability is the mean over its tokens, not the sum
    max_bytes: int


class _NllTokens(NamedTuple):
    head: Head  #: of the chosen and the rejected sequences, and of the chosen again if `twice` is given
    counted: Tensor  #: (pairs, tokens): which have a label for the NLL
    twice: Tensor | None  #: which of these have another label there than in the preference


def _with_own_nll_labels(head: Head, model: Model, targets: Targets, nll_target: Tensor, max_bytes: int) -> _NllTokens:
    input, pairs = model.input, targets.ids.shape[0] // 2
    names = {"input": "_input", "target": "nll_target"}
    checked = renamed(
        names,
        checked_labels,
        nll_target,
        input,
        vocabulary=model.count_words(),
        ignore_index=targets.ignore_index,
        shard=model.shard,
    )
    labels, nll_labels = head.labels.view(targets.ids.shape), checked.labels.view(targets.ids.shape)[:pairs]
    chosen, rejected = labels[:pairs].where(labels[:pairs] >= 0, nll_labels), labels[pairs:]
    differs = (nll_labels >= 0) & (nll_labels != chosen)
    rows, twice = [chosen, rejected], None
    if not may_wait(input.device) or differs.any():
        input, twice = torch.cat((input, input[:pairs])), differs
        rows.append(nll_labels.where(differs, -1))
    head = sequence_head(model._replace(input=input), Targets(torch.cat(rows), ignore_index=-1), max_bytes)
    return _NllTokens(head, counted=nll_labels >= 0, twice=twice)


def _paired(
    formula: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    model: Model,
    targets: Targets,
    options: _PairOptions,
    *,
    reference: Model | None = None,
    nll_target: Tensor | None = None,
) -> LossAndMetrics:
    """`formula` takes the chosen and the rejected log-ratios. It gives each pair's loss, then any further metrics."""
    check_number("beta", options.beta, 0)
    check_number("alpha", options.alpha)
    sequences = _sequences(model, reference, targets, options.max_bytes, average=options.average)
    batch, length = targets.ids.shape
    if batch % 2:
        raise ValueError(f"_input must hold the chosen sequences and as many rejected ones, not {batch} in all")
    pairs, has_label = batch // 2, sequences.head.labels.view(batch, length) >= 0
    if options.with_nll and nll_target is not None:
        tokens = _with_own_nll_labels(sequences.head, model, targets, nll_target, options.max_bytes)
        # Lets go of the first head, whose hidden states may be a cast copy.
        sequences = _Sequences(tokens.head, sequences.shares, sequences.reference, sequences.logit_sums)
    else:
        tokens = _NllTokens(sequences.head, counted=has_label[:pairs], twice=None)
    groups = Groups(members=2 if tokens.twice is None else 3, n_groups=pairs, length=length)
    mean_logits = sequences.logit_sums.view(2, pairs).sum(1) / max(1, pairs * length * model.count_words())
    # A side with no label has no mean. Without a reference, the 0 that stands for it would pass for certainty.
    judged = has_label.any(1).view(2, pairs).all(0)
    if not options.average or reference is not None:
        judged = torch.ones_like(judged)
    shares = sequences.shares.view(2, pairs, length)
    baseline = 0 if sequences.reference is None else sequences.reference.view(2, pairs, length)

    def objective(log_probs: Tensor) -> LossAndMetrics:
        # Every part has the same symbolic size: torch 2.11 cannot compile a guard that a GPU's backward thread makes.
        rows = log_probs.view(groups.members, pairs, length)
        chosen, rejected = ((rows[:2] - baseline) * shares).sum(2)
        loss, *more = (values.where(judged, 0).sum() / max(1, pairs) for values in formula(chosen, rejected))
        nll = torch.zeros_like(loss)
        if options.with_nll:
            of_chosen = rows[0] if tokens.twice is None else rows[2].where(tokens.twice, rows[0])
            nll = -of_chosen.where(tokens.counted, 0).sum() / tokens.counted.sum().clamp(min=1)
        log_prob_sums = (rows[:2] * shares).sum(2)
        rewards = options.beta * chosen, options.beta * rejected
        return loss + options.alpha * nll, (*log_prob_sums.unbind(), *mean_logits.unbind(), nll, *rewards, *more)

    return linear_objective(tokens.head, objective, groups, StatsOptions(), options.max_bytes)


def liger_fused_linear_dpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    discopop_tau: float = 0.05,
    alpha: float = 1.0,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """Metrics: chosen and rejected log-probabilities, their mean logits, the NLL, and chosen and rejected rewards."""
    formula = dpo_formula(loss_type, beta, label_smoothing, discopop_tau)
    model = policy_model(_input, weight, bias, shards)
    reference = reference_model(ref_input, ref_weight, ref_bias, shards, model) if use_ref_model else None
    options = _PairOptions(beta, alpha, with_nll=compute_nll_loss, average=average_log_prob, max_bytes=max_bytes)
    return _paired(
        lambda chosen, rejected: (formula(beta * chosen, beta * rejected),),
        model,
        Targets(target, ignore_index),
        options,
        reference=reference,
    )


def liger_fused_linear_cpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    compute_nll_loss: bool = True,
    compiled: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """DPO's sigmoid loss without a reference, plus `alpha` times the chosen tokens' NLL. The metrics are DPO's."""
    check_number("label_smoothing", label_smoothing, 0, 1)
    options = _PairOptions(beta, alpha, with_nll=compute_nll_loss, average=average_log_prob, max_bytes=max_bytes)
    return _paired(
        lambda chosen, rejected: (_smoothed(beta * (chosen - rejected), label_smoothing),),
        policy_model(_input, weight, bias, shards),
        Targets(target, ignore_index),
        options,
    )


def liger_fused_linear_simpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    alpha: float = 1.0,
    label_smoothing: float = 0.0,
    compute_nll_loss: bool = False,
    compiled: bool = True,
    gamma: float = 0.5,
    chunk_size: int = 1,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """CPO on mean log-probabilities, which asks for a margin of `gamma`."""
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("gamma", gamma)
    options = _PairOptions(beta, alpha, with_nll=compute_nll_loss, average=True, max_bytes=max_bytes)
    return _paired(
        lambda chosen, rejected: (_smoothed(beta * (chosen - rejected) - gamma, label_smoothing),),
        policy_model(_input, weight, bias, shards),
        Targets(target, ignore_index),
        options,
    )


def liger_fused_linear_orpo(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compute_nll_loss: bool = True,
    nll_target: Tensor | None = None,
    compiled: bool = True,
    chunk_size: int = 1,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """`nll_target` gives the NLL its own labels. After DPO's metrics: the log odds ratio's log-sigmoid, and itself."""

    def formula(chosen: Tensor, rejected: Tensor) -> tuple[Tensor, ...]:
        # The bound keeps the odds finite for a sequence that is certain, or has no label.
        first, second = (mean - (-mean.clamp(max=-1e-30).expm1()).log() for mean in (chosen, rejected))
        fit = logsigmoid(first - second)
        return -beta * fit, fit, first - second

    options = _PairOptions(beta, alpha=1.0, with_nll=compute_nll_loss, average=True, max_bytes=max_bytes)
    return _paired(
        formula,
        policy_model(_input, weight, bias, shards),
        Targets(target, ignore_index),
        options,
        nll_target=nll_target,
    )


def liger_fused_linear_kto(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    preference_labels: Tensor | None,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    kl: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """`preference_labels` marks the chosen. Metrics: chosen and rejected sums of log-probabilities, logits, rewards."""
    check_number("beta", beta, 0)
    model, targets = policy_model(_input, weight, bias, shards), Targets(target, ignore_index)
    reference = reference_model(ref_input, ref_weight, ref_bias, shards, model) if use_ref_model else None
    sequences = _sequences(model, reference, targets, max_bytes, average=average_log_prob)
    baseline = 0 if sequences.reference is None else sequences.reference
    batch, length = target.shape
    chosen = constant("preference_labels", preference_labels, _input, (batch,)) > 0
    offset = 0 if kl is None else constant("kl", kl, _input, (), (1,), (batch,))

    def objective(log_probs: Tensor) -> LossAndMetrics:
        rows = log_probs.view(batch, length)
        ratios = ((rows - baseline) * sequences.shares).sum(1)
        gain = beta * (ratios - offset)
        metrics = (rows * sequences.shares).sum(1), sequences.logit_sums, beta * ratios
        sums = tuple(values.where(side, 0).sum() for values in metrics for side in (chosen, ~chosen))
        return sigmoid(gain.where(~chosen, -gain)).sum() / max(1, batch), sums

    return linear_objective(
        sequences.head, objective, Groups(members=1, n_groups=batch, length=length), StatsOptions(), max_bytes
    )
