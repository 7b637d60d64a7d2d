"""TRL's ORPO trainer without the logits.

The model is called as TRL calls it, through all its wrappers, and only its head is detoured: in the place of the logits
it gives a few numbers for each token, which the forward hands on.
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...losses.log_probs import linear_log_probs
from ..head.weight import head_of, linear_of, with_detour
from ..switches import model_in
from .parallel_head import parallel_head

_IGNORED = -100
#: One of those numbers. It is exact in 16 bits, and no scale or cap of the logits leaves it as it is.
_WITNESS = 1024.0


def _next(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=_IGNORED)


def _mean_where(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    return (values * mask).sum(dim) / mask.sum(dim)


class _TokenNumbers:
    """Stands in for the head's forward: each label's log-probability, the mean logit, and the witness."""

    def __init__(self, linear: nn.Linear, labels: Tensor) -> None:
        self.linear, self.labels = linear, labels
        self.exact: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self.linear.weight, self.linear.bias
        log_probs = linear_log_probs(hidden, weight, self.labels.to(hidden.device), bias).log_probs
        with torch.no_grad():
            mean_logits = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1) + (0 if bias is None else bias.mean())
        numbers = torch.stack((log_probs, mean_logits, torch.full_like(log_probs, _WITNESS)), -1)
        self.exact = numbers.detach().clone()
        return numbers

    def read(self, logits: Tensor) -> Tensor | None:
        """What the model returned, without a wrapper's rounding; None if the model has changed it."""
        if self.exact is None or logits.shape != self.exact.shape or (logits[..., -1] != _WITNESS).any():
            return None
        return self.exact.to(logits.device) + (logits - logits.detach())


class FusedORPO:
    """Goes before `ORPOTrainer` among a class's bases."""

    #: Why this trainer computes all the logits, once it has found that it must.
    unfused_because: str | None = None

    def concatenated_forward(self: Any, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, ...]:
        if self.unfused_because is None:
            results = _fused_forward(self, model, batch)
            if not isinstance(results, str):
                return results
            self.unfused_because = results
            warnings.warn(f"The ORPO loss is computed from all the logits, without fusing: {results}.", stacklevel=1)
        return super().concatenated_forward(model, batch)  # type: ignore[misc]


def _fused_forward(trainer: Any, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, ...] | str:
    """The results of TRL's method, with each position's mean in the place of its logits; or why they cannot be had."""
    head = head_of(model_in(model))
    if trainer.is_encoder_decoder or head is None or isinstance(model, nn.DataParallel):
        return "the model is no decoder with a head on one device"
    linear = linear_of(head)
    if isinstance(linear, str):
        return linear
    if parallel_head(linear):
        return "the head is tensor-parallel"
    pairs, device = len(batch["chosen_labels"]), trainer.accelerator.device
    inputs = trainer.concatenated_inputs(batch, padding_value=trainer.padding_value, device=device)
    ids, mask = inputs["concatenated_input_ids"], inputs["concatenated_attention_mask"]
    # The NLL covers the chosen sequences with their prompts, and the odds only the completions.
    completions, whole = _next(inputs["concatenated_labels"]), _next(ids.where(mask == 1, _IGNORED))[:pairs]
    stand_in = _TokenNumbers(linear, labels=torch.cat((whole, completions[pairs:])))
    more = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
    outputs = with_detour(partial(model, attention_mask=mask, use_cache=False, **more), ids, linear, stand_in)
    numbers = stand_in.read(outputs.logits)
    if numbers is None:
        return "the model scales or caps them"
    log_probs, mean_logits, _ = numbers.unbind(-1)
    chosen, rejected = _mean_where(log_probs, completions != _IGNORED, 1).split(pairs)
    nll = -_mean_where(log_probs[:pairs], whole != _IGNORED)
    results = chosen, rejected, *mean_logits[:, :-1].split(pairs), nll
    return (*results, outputs.aux_loss) if trainer.aux_loss_enabled else results
