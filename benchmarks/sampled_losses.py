"""Score centring in wall time and memory, and cross entropy with total variation in device time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels import nn

from .case import LIGER, Case, Result, Settings, contenders, peer
from .losses import bare_matmuls, head, race_losses
from .step_ops import race_training

WIDTH, VOCABULARY, TOP_WORDS = 4096, 128256, 128


def _eager_centering(
    x: Tensor, weight: Tensor, ids: Tensor, mask: Tensor, gains: Tensor, log_q: Tensor, top: Tensor, top_log_q: Tensor
) -> Tensor:
    """With the default options. The entropy is part of the loss's value."""
    log_p = (x @ weight.T).float().log_softmax(-1)
    chosen = log_p.gather(2, torch.cat((ids[..., None], top), 2))
    top_p, top_q = chosen[..., 1:].detach().exp(), top_log_q.exp()
    tail_ratio = (1 - top_q.sum(2)).clamp(min=0) / (1 - top_p.sum(2)).clamp(min=1e-6)
    entropy = -(log_p.detach().exp() * log_p.detach()).sum(2)
    expected = ((top_q - tail_ratio[..., None] * top_p) * chosen[..., 1:]).sum(2) - tail_ratio * entropy
    return (gains[:, None] * (expected - chosen[..., 0]) * mask).sum() / mask.sum()


def score_centering(s: Settings) -> Result:
    x, weight = head(s, (8, 1024, WIDTH), VOCABULARY)
    with torch.no_grad():
        top_log_q, top = (1.1 * x @ weight.T).float().log_softmax(-1).topk(min(TOP_WORDS, len(weight) // 2))
    ids, log_q, gains = top[..., 0].clone(), top_log_q[..., 0].clone(), torch.randn(len(x), device=s.device)

    def loss_of(module: Any) -> Any:
        return module and (lambda *inputs: module.LigerFusedLinearScoreCenteringLoss()(*inputs)[0])

    functions = contenders(s, loss_of(nn), _eager_centering, **{LIGER: loss_of(peer("liger_kernel.transformers", s))})
    inputs = [x, weight, ids, torch.ones_like(ids), gains, log_q, top, top_log_q]
    return race_losses(s, functions, inputs, bare_matmuls(x, weight))


def _eager_ce_tvd(student: Tensor, teacher: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = student.float().log_softmax(-1)
    return F.nll_loss(log_p, target, reduction="none"), (log_p.exp() - teacher.float().softmax(-1)).abs().sum(-1) / 2


def ce_tvd(s: Settings) -> Result:
    """The floor reads both models' logits in each pass, and writes one gradient."""
    student, teacher = s.randn(4096, VOCABULARY), s.randn(4096, VOCABULARY, grad=False)
    target = torch.randint(student.shape[1], student.shape[:1], device=s.device)
    liger = peer("liger_kernel.transformers", s)
    functions = contenders(s, nn.LigerFusedCETVDLoss(), _eager_ce_tvd, **{LIGER: liger and liger.LigerFusedCETVDLoss()})
    return race_training(s, functions, [student, teacher, target], 5 * student.nbytes)


CASES = [
    Case("ops", f"CE + TVD 4096 x {VOCABULARY}", ce_tvd),
    Case("post", f"Score centring, 8 x 1024, top {TOP_WORDS}", score_centering),
]
