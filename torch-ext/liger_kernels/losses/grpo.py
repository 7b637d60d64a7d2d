"""GRPO and its variants, fused with the head or from logits. Tokens whose mask is 0 are not computed."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_choice, check_floats, check_number
from ..ops._tiles import Maybe
from ..ops.linear_objective import MAX_BYTES, linear_objective
from ..ops.token_stats import LOG_PROB, Options, token_stats
from ._inputs import checked_labels, renamed
from ._sequences import constant, reference_log_probs, sequence_head

_CLIPPED, _SOFT = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo"), ("cispo", "sapo", "vespo")
_MASKED = -(2**62)  # stands for a masked token's id, so that -100 under a mask of 1 is still refused


class Recipe(NamedTuple):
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

    def check(self, fused: bool = False) -> None:
        check_choice(_CLIPPED + _SOFT, loss_type=self.loss_type)
        levels = ("token",) if self.loss_type in _SOFT else ("token", "sequence")
        check_choice(levels, importance_sampling_level=self.importance_sampling_level)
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


class _Batch:
    """The loss's constants, checked. What belongs to a whole sequence is a column."""

    def __init__(
        self, recipe: Recipe, like: Tensor, mask: Tensor, advantages: Tensor, old: Maybe, ref: Maybe,
        vllm_is_ratio: Maybe, phi_seq: Maybe = None,
    ) -> None:  # fmt: skip
        (batch, length), self.recipe, self.mask, self.live = mask.shape, recipe, mask, mask != 0
        self.lengths, self.count = mask.sum(1, keepdim=True).clamp(min=1), mask.sum().clamp(min=1)
        self.advantages = constant("advantages", advantages, like, (batch,))[:, None]
        self.old, self.ref = (None if t is None else t.where(self.live, 0) for t in (old, ref))
        self.correction = self.phi = None
        if vllm_is_ratio is not None:
            ratio = constant("vllm_is_ratio", vllm_is_ratio, like, (batch,), (batch, 1), (batch, length))
            self.correction = ratio[:, None] if ratio.dim() == 1 else ratio
        if phi_seq is not None:
            self.phi = constant("phi_seq", phi_seq, like, (batch,), (batch, 1)).reshape(batch, 1)

    def shares(self, num_items_in_batch: Any) -> Tensor:
        """Each token's weight in the loss."""
        kind, mask, batch = self.recipe.loss_type, self.mask, max(1, self.mask.shape[0])
        if kind in ("grpo", "sapo"):
            return mask / (self.lengths * batch)
        if kind == "bnpo":
            return mask / self.count
        if kind == "dr_grpo":
            return mask / (batch * (self.recipe.max_completion_length or mask.shape[1]))
        if kind == "luspo":
            return mask / batch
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
        return mask / (total / ranks).clamp(min=1)

    def _vespo_weights(self, log_ratio: Tensor) -> Tensor:
        """w^k exp(lambda (1 - w)) of each sequence's importance weight w."""
        r, floor, positive = self.recipe, math.log(1e-8), self.advantages >= 0
        log_w = (log_ratio.detach().clamp(-20, 20) * self.mask).sum(1, keepdim=True)
        if self.correction is not None:
            ratios = self.correction if self.correction.shape[1] == 1 else self.correction.where(self.live, 1)
            log_w = log_w + ratios.log().clamp(floor, 20).sum(1, keepdim=True)
        log_w = log_w.clamp(floor, 20)
        rate = _either(positive, r.vespo_lambda_pos, r.vespo_lambda_neg, log_w).clamp(min=1e-4)
        return (_either(positive, r.vespo_k_pos, r.vespo_k_neg, log_w) * log_w - rate * log_w.expm1()).exp()

    def terms(self, log_probs: Tensor) -> tuple[Tensor, Maybe, Tensor]:
        """Each token's loss, its KL if beta is not 0, and whether it is clipped. The mask is yet to be applied."""
        r, advantages = self.recipe, self.advantages
        log_ratio = log_probs - (log_probs.detach() if self.old is None else self.old)
        if r.importance_sampling_level == "sequence":
            log_ratio = (log_ratio * self.mask).sum(1, keepdim=True) / self.lengths
        ratio, clipped = log_ratio.exp(), torch.zeros_like(self.live)
        if r.loss_type == "cispo":
            loss = -advantages * ratio.detach().clamp(max=r.epsilon_high) * log_probs
            clipped = (ratio > r.epsilon_high) & (advantages > 0)
        elif r.loss_type == "sapo":
            temperature = _either(advantages > 0, r.sapo_temperature_pos, r.sapo_temperature_neg, advantages)
            loss = -4 * advantages / temperature * torch.sigmoid(temperature * (ratio - 1))
        elif r.loss_type == "vespo":
            loss = -advantages * (self._vespo_weights(log_ratio) if self.phi is None else self.phi) * log_probs
        else:
            low, high, capped = 1 - r.epsilon_low, 1 + r.epsilon_high, ratio.clamp(max=r.delta) if r.delta else ratio
            loss = -torch.minimum(advantages * capped, advantages * ratio.clamp(low, high))
            clipped = (ratio < low) & (advantages < 0) | (ratio > high) & (advantages > 0)
        if self.correction is not None and r.loss_type != "vespo":
            loss = loss * self.correction.where(self.live, 0)
        if not r.beta:
            return loss, None, clipped
        gap = (log_probs.detach() if self.ref is None else self.ref) - log_probs
        series = gap.square() * (1 / 2 + gap * (1 / 6 + gap / 24))  # training starts near 0, where the other cancels
        kl = series.where(gap.abs() < 0.01, gap.expm1() - gap)
        if r.use_bias_correction_kl:
            kl = kl * ratio
        return loss + r.beta * kl, kl.detach(), clipped

    def reduced(self, log_probs: Tensor, shares: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        loss, kl, clipped = self.terms(log_probs.view(self.mask.shape))
        return (loss * shares).sum(), tuple((t * self.mask).sum() / self.count for t in (kl, clipped) if t is not None)


def _scaled(temperature: float) -> Options:
    check_number("temperature", temperature, 0, closed=False)
    return 1 / temperature, 0.0, False, False, False


def _masked(
    name: str, like: Any, ids_name: str, ids: Any, mask_name: str, mask: Maybe, extra: int
) -> tuple[Tensor, Tensor]:
    """The ids with the masked ones marked, and the mask as numbers. `like` has `extra` more positions than they."""
    check_floats(**{name: like})
    if like.dim() != 3 or like.shape[1] < extra:
        raise ValueError(f"{name} must have three axes, batch and tokens first, not shape {tuple(like.shape)}")
    shape = like.shape[0], like.shape[1] - extra
    numbers = constant(ids_name, ids, like, shape)
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{ids_name} must be a tensor of integers, not {ids.dtype}")
    mask = torch.ones_like(numbers) if mask is None else constant(mask_name, mask, like, shape)
    return ids.long().masked_fill(mask == 0, _MASKED), mask


def liger_fused_linear_grpo(
    _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor, advantages: Tensor,
    bias: Maybe = None, ref_per_token_logps: Maybe = None, old_per_token_logps: Maybe = None, ref_input: Maybe = None,
    ref_weight: Maybe = None, ref_bias: Maybe = None, beta: float = 0.04, epsilon_low: float = 0.2,
    epsilon_high: float = 0.2, loss_type: str = "dapo", max_completion_length: int | None = None,
    importance_sampling_level: str = "token", sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05,
    temperature: float = 1.0, compiled: bool = True, use_ref_model: bool = True, chunk_size: int = 1,
    vllm_is_ratio: Maybe = None, delta: float | None = None, use_bias_correction_kl: bool = False,
    vespo_k_pos: float = 2.0, vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
    num_items_in_batch: Tensor | int | None = None, *, max_bytes: int = MAX_BYTES,
) -> tuple[Tensor, tuple[Tensor, ...]]:  # fmt: skip
    """The loss from (batch, tokens, width) hidden states; as metrics, the KL unless beta is 0, and the share clipped.

    The reference is `ref_per_token_logps`, or else `ref_input` and its head. `num_items_in_batch` counts the tokens of
    all ranks. `max_bytes` bounds the working memory, and takes the place of the hints `compiled` and `chunk_size`.
    """
    recipe = Recipe(
        loss_type, importance_sampling_level, beta, epsilon_low, epsilon_high, delta, max_completion_length,
        use_bias_correction_kl, sapo_temperature_pos, sapo_temperature_neg,
        vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg,
    )  # fmt: skip
    recipe.check(fused=True)
    ids, mask = _masked("_input", _input, "selected_token_ids", selected_token_ids, "attention_mask", attention_mask, 0)
    head = sequence_head(
        (_input, weight, bias), ids, _MASKED, max_bytes, target="selected_token_ids", ignore_index="masked"
    )
    options, shape, old, ref = _scaled(temperature), tuple(ids.shape), old_per_token_logps, None
    if old is not None:
        old = constant("old_per_token_logps", old, _input, shape)
    if use_ref_model and beta and ref_per_token_logps is None and ref_input is not None:
        ref = reference_log_probs((ref_input, ref_weight, ref_bias), ids, _MASKED, max_bytes, options)
    elif use_ref_model and beta:
        ref = constant("ref_per_token_logps", ref_per_token_logps, _input, shape)
    batch = _Batch(recipe, _input, mask, advantages, old, ref, vllm_is_ratio)
    shares = batch.shares(num_items_in_batch)
    # A sequence's ratio couples its tokens, unless it is known to be 1 and multiplies no KL.
    by_sequence = importance_sampling_level == "sequence" or loss_type == "vespo"
    coupled = by_sequence and (old is not None or (use_bias_correction_kl and ref is not None))
    groups = (1, shape[0], shape[1]) if coupled else None
    return linear_objective(head, lambda log_probs: batch.reduced(log_probs, shares), groups, max_bytes, options)


def _log_probs(logits: Tensor, name: str, ids: Tensor, temperature: float) -> Tensor:
    """The last position gets a masked label, since cutting it off would copy the logits and their gradient."""
    ids, (batch, length, vocabulary) = F.pad(ids, (0, 1), value=_MASKED), logits.shape
    labels, _ = renamed(
        {"input": "logits", "target": name, "ignore_index": "masked"},
        checked_labels,
        ids,
        logits,
        vocabulary,
        _MASKED,
        False,
    )
    stats = token_stats(logits.flatten(0, 1), labels, None, _scaled(temperature))
    return stats[:, LOG_PROB].view(batch, length)[:, :-1]


def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Maybe = None
) -> Tensor:
    """The log-probabilities of the last n ids from n + 1 positions of logits, without a gradient. Masked ones are 0."""
    check_floats(logits=logits)
    last, kept = (
        t[:, max(0, t.shape[1] + 1 - logits.shape[1]) :] if isinstance(t, Tensor) and t.dim() == 2 < logits.dim() else t
        for t in (input_ids, mask)
    )
    ids, _ = _masked("logits", logits, "input_ids", last, "mask", kept, 1)
    return _log_probs(logits.detach(), "input_ids", ids, temperature).contiguous()


def logits_loss(
    recipe: Recipe, logits: Tensor, old: Maybe, ref: Maybe, ids: Tensor, advantages: Tensor, mask: Maybe,
    temperature: float, reduce: bool, vllm_is_ratio: Maybe, num_items_in_batch: Any, phi_seq: Maybe = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The loss, the KL or None, and what is clipped: for each token, or reduced."""
    renamed({"epsilon_low": "eps_low", "epsilon_high": "eps_high"}, recipe.check)
    ids, mask = _masked("logits", logits, "completion_ids", ids, "completion_mask", mask, 1)
    old = None if old is None else constant("old_logp", old, logits, tuple(ids.shape))
    ref = constant("ref_logp", ref, logits, tuple(ids.shape)) if recipe.beta else None
    batch = _Batch(recipe, logits, mask, advantages, old, ref, vllm_is_ratio, phi_seq)
    log_probs = _log_probs(logits, "completion_ids", ids, temperature)
    if not reduce:
        return tuple(None if t is None else t * mask for t in batch.terms(log_probs))
    loss, metrics = batch.reduced(log_probs, batch.shares(num_items_in_batch))
    return loss, metrics[0] if recipe.beta else None, metrics[-1]
