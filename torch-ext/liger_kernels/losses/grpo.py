"""GRPO and its variants, fused with the head or from logits. Tokens whose mask is 0 are not computed."""

import math
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number
from ..ops.lm_head.objective import MAX_BYTES, Groups, LossAndMetrics, linear_objective
from ..ops.token_stats.op import token_stats
from ..ops.token_stats.reference import LOG_PROB, StatsOptions
from .arguments import renamed
from .labels import checked_labels
from .sequences import Targets, constant, policy_model, reference_log_probs, reference_model, sequence_head
from .shards import Shards

_CLIPPED, _SOFT = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo"), ("cispo", "sapo", "vespo")
MASKED = -(2**62)  # stands for a masked token's id, so that -100 under a mask of 1 is still refused


class GrpoOptions(NamedTuple):
    """Which GRPO."""

    loss_type: str
    importance_sampling_level: str
    beta: float
    epsilon_low: float
    epsilon_high: float
    delta: float | None
    max_completion_length: int | None
    use_bias_correction_kl: bool
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    def check(self, *, fused: bool = False) -> None:
        check_choice(_CLIPPED + _SOFT, loss_type=self.loss_type)
        check_choice(("token", "sequence"), importance_sampling_level=self.importance_sampling_level)
        if self.loss_type in _SOFT and self.importance_sampling_level == "sequence":
            raise ValueError(f"importance_sampling_level must be 'token' for {self.loss_type!r}, not 'sequence'")
        for name in "beta epsilon_low epsilon_high vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg".split():
            check_number(name, getattr(self, name), 0)
        for name in ("sapo_temperature_pos", "sapo_temperature_neg"):
            check_number(name, getattr(self, name), 0, closed=self.loss_type != "sapo")
        if self.delta is not None:
            check_number("delta", self.delta, 0, closed=False)
            if self.loss_type in _SOFT:
                raise ValueError(f"delta must be None for {self.loss_type!r}, which has no two-sided clipping")
        if self.loss_type == "dr_grpo" and (self.max_completion_length is not None or fused):
            check_number("max_completion_length", self.max_completion_length, 1)


def _either(positive: Tensor, first: float, second: float, like: Tensor) -> Tensor:
    return torch.full_like(like, first).where(positive, second)


def k3(gap: Tensor) -> Tensor:
    """exp(gap) - gap - 1."""
    series = gap.square() * (1 / 2 + gap * (1 / 6 + gap / 24))  # training starts near 0, where the other cancels
    return series.where(gap.abs() < 0.01, gap.expm1() - gap)


class VespoShape(NamedTuple):
    """For an advantage of 0 or more, and for a negative one."""

    k_pos: float
    lambda_pos: float
    k_neg: float
    lambda_neg: float


def vespo_weights(
    advantages: Tensor, log_ratio: Tensor, mask: Tensor, correction: Tensor | None, shape: VespoShape
) -> Tensor:
    """w^k exp(lambda (1 - w)) of each sequence's importance weight w. That and `advantages` are columns."""
    floor, positive = math.log(1e-8), advantages >= 0
    log_w = (log_ratio.clamp(-20, 20) * mask).sum(-1, keepdim=True)
    if correction is not None:
        log_w = log_w + correction.log().clamp(floor, 20).sum(-1, keepdim=True)
    log_w = log_w.clamp(floor, 20)
    rate = _either(positive, shape.lambda_pos, shape.lambda_neg, log_w).clamp(min=1e-4)
    return (_either(positive, shape.k_pos, shape.k_neg, log_w) * log_w - rate * log_w.expm1()).exp()


class Rollout(NamedTuple):
    """What is known of the sampled completions."""

    ids: Tensor
    mask: Tensor | None
    advantages: Tensor
    old_log_probs: Tensor | None
    ref_log_probs: Tensor | None
    vllm_is_ratio: Tensor | None
    phi_seq: Tensor | None = None  #: VESPO's weight for each sequence


class Terms(NamedTuple):
    """For each token, or reduced."""

    loss: Tensor
    kl: Tensor | None  #: unless beta is 0
    clipped: Tensor


class _Completions(NamedTuple):
    ids: Tensor  #: with the masked ones marked
    mask: Tensor  #: as numbers


def count_over_ranks(mask: Tensor, num_items_in_batch: Tensor | int | None) -> tuple[Tensor, int]:
    """The tokens of all ranks, and the number of ranks, over which the gradients will be averaged."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if num_items_in_batch is None:
        total = mask.sum()
        if ranks > 1:
            dist.all_reduce(total)
    elif isinstance(num_items_in_batch, Tensor):
        total = constant("num_items_in_batch", num_items_in_batch, mask, (), (1,))
    else:
        count = num_items_in_batch.item() if hasattr(num_items_in_batch, "item") else num_items_in_batch  # NumPy's
        check_number("num_items_in_batch", count, 0)
        total = mask.new_full((), count)
    return total, ranks


class _Batch:
    """The loss's constants, checked. What belongs to a whole sequence is a column."""

    def __init__(self, options: GrpoOptions, rollout: Rollout, *, like: Tensor) -> None:
        """The rollout's mask and log-probabilities have been checked."""
        mask, old, ref = rollout.mask, rollout.old_log_probs, rollout.ref_log_probs
        assert mask is not None
        batch, length = mask.shape
        self.options, self.mask, self.live = options, mask, mask != 0
        self.lengths, self.count = mask.sum(1, keepdim=True).clamp(min=1), mask.sum().clamp(min=1)
        self.advantages = constant("advantages", rollout.advantages, like, (batch,))[:, None]
        self.old, self.ref = (None if t is None else t.where(self.live, 0) for t in (old, ref))
        self.correction = self.phi = None
        if rollout.vllm_is_ratio is not None:
            ratio = constant("vllm_is_ratio", rollout.vllm_is_ratio, like, (batch,), (batch, 1), (batch, length))
            self.correction = ratio[:, None] if ratio.dim() == 1 else ratio
        if rollout.phi_seq is not None:
            self.phi = constant("phi_seq", rollout.phi_seq, like, (batch,), (batch, 1)).reshape(batch, 1)

    def shares(self, num_items_in_batch: Tensor | int | None) -> Tensor:
        """Each token's weight in the loss."""
        kind, mask, batch = self.options.loss_type, self.mask, max(1, self.mask.shape[0])
        if kind in ("grpo", "sapo"):
            return mask / (self.lengths * batch)
        if kind == "bnpo":
            return mask / self.count
        if kind == "dr_grpo":
            return mask / (batch * (self.options.max_completion_length or mask.shape[1]))
        if kind == "luspo":
            return mask / batch
        total, ranks = count_over_ranks(mask, num_items_in_batch)
        return mask / (total / ranks).clamp(min=1)

    def _vespo_weights(self, log_ratio: Tensor) -> Tensor:
        options, ratios = self.options, self.correction
        if ratios is not None and ratios.shape[1] > 1:
            ratios = ratios.where(self.live, 1)
        shape = VespoShape(options.vespo_k_pos, options.vespo_lambda_pos, options.vespo_k_neg, options.vespo_lambda_neg)
        return vespo_weights(self.advantages, log_ratio.detach(), self.mask, ratios, shape)

    def terms(self, log_probs: Tensor) -> Terms:
        """For each token. The mask is yet to be applied."""
        options, advantages = self.options, self.advantages
        log_ratio = log_probs - (log_probs.detach() if self.old is None else self.old)
        if options.importance_sampling_level == "sequence":
            log_ratio = (log_ratio * self.mask).sum(1, keepdim=True) / self.lengths
        ratio, clipped = log_ratio.exp(), torch.zeros_like(self.live)
        if options.loss_type == "cispo":
            loss = -advantages * ratio.detach().clamp(max=options.epsilon_high) * log_probs
            clipped = (ratio > options.epsilon_high) & (advantages > 0)
        elif options.loss_type == "sapo":
            temperature = _either(
                advantages > 0, options.sapo_temperature_pos, options.sapo_temperature_neg, advantages
            )
            loss = -4 * advantages / temperature * torch.sigmoid(temperature * (ratio - 1))
        elif options.loss_type == "vespo":
            loss = -advantages * (self._vespo_weights(log_ratio) if self.phi is None else self.phi) * log_probs
        else:
            low, high, capped = (
                1 - options.epsilon_low,
                1 + options.epsilon_high,
                ratio.clamp(max=options.delta) if options.delta else ratio,
            )
            loss = -torch.minimum(advantages * capped, advantages * ratio.clamp(low, high))
            clipped = (ratio < low) & (advantages < 0) | (ratio > high) & (advantages > 0)
        if self.correction is not None and options.loss_type != "vespo":
            loss = loss * self.correction.where(self.live, 0)
        if not options.beta:
            return Terms(loss, None, clipped)
        kl = k3((log_probs.detach() if self.ref is None else self.ref) - log_probs)
        if options.use_bias_correction_kl:
            kl = kl * ratio
        return Terms(loss + options.beta * kl, kl.detach(), clipped)

    def _mean(self, values: Tensor) -> Tensor:
        return (values * self.mask).sum() / self.count

    def reduced(self, log_probs: Tensor, shares: Tensor) -> Terms:
        loss, kl, clipped = self.terms(log_probs.view(self.mask.shape))
        return Terms((loss * shares).sum(), None if kl is None else self._mean(kl), self._mean(clipped))


def _scaled(temperature: float) -> StatsOptions:
    check_number("temperature", temperature, 0, closed=False)
    return StatsOptions(scale=1 / temperature)


def checked_completions(like: Tensor, ids: Tensor, mask: Tensor | None, *, spare_positions: int) -> _Completions:
    """`like` has that many more positions than the ids. Callers put their own names into the errors."""
    check_floats(like=like)
    if like.dim() != 3 or like.shape[1] < spare_positions:
        raise ValueError(f"like must have three axes, batch and tokens first, not shape {tuple(like.shape)}")
    shape = like.shape[0], like.shape[1] - spare_positions
    numbers = constant("ids", ids, like, shape)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be a tensor of integers, not {ids.dtype}")
    mask = torch.ones_like(numbers) if mask is None else constant("mask", mask, like, shape)
    return _Completions(ids.long().masked_fill(mask == 0, MASKED), mask)


def liger_fused_linear_grpo(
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
    beta: float = 0.04,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    temperature: float = 1.0,
    compiled: bool = True,
    use_ref_model: bool = True,
    chunk_size: int = 1,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    num_items_in_batch: Tensor | int | None = None,
    *,
    max_bytes: int = MAX_BYTES,
    shards: Shards = None,
) -> LossAndMetrics:
    """The loss from (batch, tokens, width) hidden states; as metrics, the KL unless beta is 0, and the share clipped.

    The reference is `ref_per_token_logps`, or else `ref_input` and its head. `num_items_in_batch` counts the tokens of
    all ranks. `max_bytes` bounds the working memory, and takes the place of the hints `compiled` and `chunk_size`.
    `shards` is that of `liger_fused_linear_cross_entropy`, for both heads.
    """
    options = GrpoOptions(
        loss_type=loss_type,
        importance_sampling_level=importance_sampling_level,
        beta=beta,
        epsilon_low=epsilon_low,
        epsilon_high=epsilon_high,
        delta=delta,
        max_completion_length=max_completion_length,
        use_bias_correction_kl=use_bias_correction_kl,
        sapo_temperature_pos=sapo_temperature_pos,
        sapo_temperature_neg=sapo_temperature_neg,
        vespo_k_pos=vespo_k_pos,
        vespo_lambda_pos=vespo_lambda_pos,
        vespo_k_neg=vespo_k_neg,
        vespo_lambda_neg=vespo_lambda_neg,
    )
    options.check(fused=True)
    if use_ref_model and ref_per_token_logps is not None and ref_input is not None:
        warnings.warn("Using ref_per_token_logps as the reference, so ref_input is not read.", stacklevel=2)
    names = {"like": "_input", "ids": "selected_token_ids", "mask": "attention_mask"}
    ids, mask = renamed(names, checked_completions, _input, selected_token_ids, attention_mask, spare_positions=0)
    targets, scaled, shape = Targets(ids, ignore_index=MASKED), _scaled(temperature), tuple(ids.shape)
    model = policy_model(_input, weight, bias, shards)
    head = sequence_head(model, targets, max_bytes, target="selected_token_ids", ignore_index="masked")
    old = None if old_per_token_logps is None else constant("old_per_token_logps", old_per_token_logps, _input, shape)
    ref = None
    if use_ref_model and beta and ref_per_token_logps is None and ref_input is not None:
        reference = reference_model(ref_input, ref_weight, ref_bias, shards, model)
        ref = reference_log_probs(reference, targets, scaled, max_bytes)
    elif use_ref_model and beta:
        ref = constant("ref_per_token_logps", ref_per_token_logps, _input, shape)
    batch = _Batch(options, Rollout(ids, mask, advantages, old, ref, vllm_is_ratio), like=_input)
    shares = batch.shares(num_items_in_batch)
    # A sequence's ratio couples its tokens, unless it is known to be 1 and multiplies no KL.
    by_sequence = importance_sampling_level == "sequence" or loss_type == "vespo"
    coupled = by_sequence and (old is not None or (use_bias_correction_kl and ref is not None))
    groups = Groups(members=1, n_groups=ids.shape[0], length=ids.shape[1]) if coupled else None

    def objective(log_probs: Tensor) -> LossAndMetrics:
        loss, kl, clipped = batch.reduced(log_probs, shares)
        return loss, (clipped,) if kl is None else (kl, clipped)

    return linear_objective(head, objective, groups, scaled, max_bytes)


def _log_probs(logits: Tensor, name: str, ids: Tensor, temperature: float) -> Tensor:
    """The last position gets a masked label, since cutting it off would copy the logits and their gradient."""
    batch, length, vocabulary = logits.shape
    names = {"input": "logits", "target": name, "ignore_index": "masked"}
    padded = F.pad(ids, (0, 1), value=MASKED)
    labels = renamed(names, checked_labels, padded, logits, vocabulary=vocabulary, ignore_index=MASKED).labels
    stats = token_stats(logits.flatten(0, 1), labels, _scaled(temperature))
    return stats[:, LOG_PROB].view(batch, length)[:, :-1]


def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """The log-probabilities of the last n ids from n + 1 positions of logits, without a gradient. Masked ones are 0."""
    check_floats(logits=logits)

    def predicted_part(values: Tensor) -> Tensor:
        if not (isinstance(values, Tensor) and values.dim() == 2 < logits.dim()):
            return values  # `checked_completions` names what is wrong
        return values[:, max(0, values.shape[1] + 1 - logits.shape[1]) :]

    ids, mask = predicted_part(input_ids), None if mask is None else predicted_part(mask)
    completions = renamed(
        {"like": "logits", "ids": "input_ids"}, checked_completions, logits, ids, mask, spare_positions=1
    )
    return _log_probs(logits.detach(), "input_ids", completions.ids, temperature).contiguous()


def loss_from_logits(
    logits: Tensor,
    rollout: Rollout,
    options: GrpoOptions,
    *,
    temperature: float,
    reduce: bool,
    num_items_in_batch: Tensor | int | None,
) -> Terms:
    renamed({"epsilon_low": "eps_low", "epsilon_high": "eps_high"}, options.check)
    names = {"like": "logits", "ids": "completion_ids", "mask": "completion_mask"}
    ids, mask = renamed(names, checked_completions, logits, rollout.ids, rollout.mask, spare_positions=1)
    old, shape = rollout.old_log_probs, tuple(ids.shape)
    old = None if old is None else constant("old_logp", old, logits, shape)
    ref = constant("ref_logp", rollout.ref_log_probs, logits, shape) if options.beta else None
    checked = Rollout(ids, mask, rollout.advantages, old, ref, rollout.vllm_is_ratio, rollout.phi_seq)
    batch = _Batch(options, checked, like=logits)
    log_probs = _log_probs(logits, "completion_ids", ids, temperature)
    if not reduce:
        loss, kl, clipped = batch.terms(log_probs)
        return Terms(loss * mask, None if kl is None else kl * mask, clipped * mask)
    return batch.reduced(log_probs, batch.shares(num_items_in_batch))
