"""The pieces of GRPO's formula that Liger-Kernel offers by name, for a loss of one's own."""

import torch
from torch import Tensor

from .._runtime import check_number
from ..losses.grpo import VespoShape, k3, vespo_weights

__all__ = ["clip_coef_fn", "get_gamma_weights", "k3_loss_fn", "sapo_loss_fn"]


def k3_loss_fn(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The k3 estimate of KL(q, p), for samples of q."""
    return k3(log_p - log_q)


def sapo_loss_fn(importance_ratio: Tensor, temperature: float) -> Tensor:
    """SAPO's soft gate, whose slope is 1 at a ratio of 1."""
    check_number("temperature", temperature, 0, closed=False)
    return 4 / temperature * torch.sigmoid(temperature * (importance_ratio - 1))


@torch.no_grad()
def get_gamma_weights(
    advantages: Tensor,
    log_ratio_per_token: Tensor,
    mask: Tensor,
    importance_sampling_ratio: Tensor | None = None,
    k_pos: float = 2.0,
    lambda_pos: float = 3.0,
    k_neg: float = 3.0,
    lambda_neg: float = 2.0,
) -> Tensor:
    """VESPO's weight for each sequence, as a column."""
    shape = VespoShape(k_pos, lambda_pos, k_neg, lambda_neg)
    return vespo_weights(advantages[..., None], log_ratio_per_token, mask, importance_sampling_ratio, shape)


def clip_coef_fn(
    coef: Tensor, epsilon_low: float, epsilon_high: float, loss_type: str
) -> tuple[Tensor | None, Tensor | bool, Tensor]:
    """The clipped ratio, or None for a loss that does not clip; and where it was below and above its bounds."""
    if loss_type == "cispo":
        return coef.detach().clamp(max=epsilon_high), False, coef > epsilon_high
    if loss_type in ("sapo", "vespo"):
        return None, torch.zeros_like(coef, dtype=torch.bool), torch.zeros_like(coef, dtype=torch.bool)
    low, high = 1 - epsilon_low, 1 + epsilon_high
    return coef.clamp(low, high), coef < low, coef > high
