"""Divergences and distillation."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...losses import divergences as ours
from ..inputs import Inputs
from .op import Op, wide


def _distributions(new: Inputs, *logs: bool) -> tuple[Tensor, Tensor]:
    """An eighth of the tokens, since the reference holds many fp32 copies."""
    rows = (wide(new(max(6, new.batch * new.tokens // 8), new.vocabulary).detach()).log_softmax(-1) for _ in logs)
    x, y = (new.constant(z if log else z.exp()) for z, log in zip(rows, logs, strict=True))
    return x.requires_grad_(), y


def _heads(new: Inputs) -> tuple[Tensor, ...]:
    (x, weight, labels), (y, y_weight, _), few = new.head(), new.head(), max(3, new.tokens // 8)
    return x[:, :few].detach().requires_grad_(), weight, y[:, :few].detach(), y_weight.detach(), labels[:, :few]


def _head_and_target(new: Inputs) -> tuple[Tensor, ...]:
    x, weight, y, y_weight, _ = _heads(new)
    return x, weight, F.linear(y, y_weight).flatten(0, 1).softmax(-1)


def _jsd(x: Tensor, y: Tensor) -> Tensor:
    mixed = ((x.exp() + y.exp()) / 2).log()
    return (x.exp() * (x - mixed) + y.exp() * (y - mixed)).sum(-1) / 2


def _kl(x: Tensor, y: Tensor) -> Tensor:
    return F.kl_div(wide(x), wide(y), reduction="sum")


def _distillation(cosine: bool, hard: float, x: Tensor, weight: Tensor, y: Tensor, y_weight: Any, labels: Any) -> Any:
    x, y, live = wide(F.linear(x, weight)), wide(F.linear(y, y_weight)), labels >= 0
    soft = (1 - F.cosine_similarity(x, y, -1)) / 2 if cosine else _jsd(x.log_softmax(-1), y.log_softmax(-1))
    return (1 - hard) * (soft * live).sum() / live.sum() + hard * F.cross_entropy(x.flatten(0, 1), labels.flatten())


OPS = [
    Op("liger_kl_div", lambda new: _distributions(new, True, False), partial(ours.liger_kl_div, reduction="sum"), _kl),
    Op(
        "liger_jsd",
        lambda new: _distributions(new, True, True),
        ours.liger_jsd,
        lambda x, y: _jsd(wide(x), wide(y)).mean().to(x.dtype),
    ),
    Op(
        "liger_tvd",
        lambda new: _distributions(new, False, False),
        partial(ours.liger_tvd, reduction="none"),
        lambda x, y: (wide(x) - wide(y)).abs() / 2,
    ),
    Op(
        "liger_fused_linear_kl_div",
        _head_and_target,
        partial(ours.liger_fused_linear_kl_div, reduction="sum"),
        lambda x, weight, y: _kl(wide(F.linear(x, weight)).flatten(0, 1).log_softmax(-1), y),
    ),
    Op("liger_fused_linear_jsd", _heads, ours.liger_fused_linear_jsd, partial(_distillation, False, 0.0)),
    Op(
        "LigerFusedLinearCosineSimilarityLoss",
        _heads,
        partial(ours.distillation_loss, True, student_bias=None, teacher_bias=None),
        partial(_distillation, True, 0.5),
    ),
]
