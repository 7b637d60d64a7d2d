"""Divergences: of distributions in device time, and fused with the head in wall time and memory."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels.nn import distillation, divergences

from .case import LIGER, Case, Result, Settings, contenders, peer
from .losses import bare_matmuls, head, race_losses
from .step_ops import race_training

TOKENS, WIDTH, VOCABULARY = 8192, 4096, 128256


def _kl(x: Tensor, y: Tensor) -> Tensor:
    return F.kl_div(x, y, reduction="batchmean")


def _jsd(x: Tensor, y: Tensor) -> Tensor:
    q, p = x.exp(), y.exp()
    mixed = torch.lerp(q, p, 0.5).log()
    return (q * (x - mixed) + p * (y - mixed)).sum() / (2 * len(x))


def _tvd(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).abs().sum() / (2 * len(x))


def _cosine(x: Tensor, y: Tensor) -> Tensor:
    return (1 - F.cosine_similarity(x, y)).mean() / 2


def _softmax_jsd(x: Tensor, y: Tensor) -> Tensor:
    return _jsd(x.log_softmax(-1), y.log_softmax(-1))


def _modules(s: Settings, name: str, eager: Any, chunked: bool = False, **options: Any) -> dict[str, Any]:
    liger = peer("liger_kernel.chunked_loss" if chunked else "liger_kernel.transformers", s)
    ours = getattr(distillation if chunked else divergences, name)(**options)
    return contenders(s, ours, eager, **{LIGER: liger and getattr(liger, name)(**options)})


def plain(name: str, eager: Any, logs: tuple[bool, bool], s: Settings, **options: Any) -> Result:
    x, y = ((F.log_softmax if log else F.softmax)(s.randn(TOKENS // 2, VOCABULARY, grad=False), -1) for log in logs)
    return race_training(s, _modules(s, name, eager, **options), [x.requires_grad_(), y], 3 * x.nbytes)


def fused_kl(s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return _kl(F.linear(x, weight).float().log_softmax(-1), target)

    inputs = [*head(s, (TOKENS, WIDTH), VOCABULARY), s.randn(TOKENS, VOCABULARY, grad=False).softmax(-1)]
    return race_losses(s, _modules(s, "LigerFusedLinearKLDivLoss", eager), inputs, bare_matmuls(inputs[0], inputs[1]))


def with_teacher(name: str, soft: Any, chunked: bool, s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, y: Tensor, y_weight: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, weight).float()
        loss = soft(logits, F.linear(y, y_weight).float())
        return (loss + F.cross_entropy(logits, labels)) / 2 if chunked else loss

    (x, weight), teacher = head(s, (TOKENS, WIDTH), VOCABULARY), head(s, (TOKENS, WIDTH), VOCABULARY, grad=False)
    labels = torch.randint(len(weight), (len(x),), device=s.device)
    return race_losses(s, _modules(s, name, eager, chunked), [x, weight, *teacher, labels], bare_matmuls(x, weight, 2))


ROWS, HEAD = f"{TOKENS // 2} x {VOCABULARY}", f"{TOKENS} x {WIDTH} x {VOCABULARY}"
CASES = [
    Case("ops", f"KL {ROWS}", partial(plain, "LigerKLDIVLoss", _kl, (True, False), reduction="batchmean")),
    Case("ops", f"JSD {ROWS}", partial(plain, "LigerJSD", _jsd, (True, True))),
    Case("ops", f"Total variation {ROWS}", partial(plain, "LigerTVDLoss", _tvd, (False, False))),
    Case("post", f"Fused KL {HEAD}", fused_kl),
    Case("post", f"Fused JSD {HEAD}", partial(with_teacher, "LigerFusedLinearJSD", _softmax_jsd, False)),
    Case("post", f"JSD distillation {HEAD}", partial(with_teacher, "LigerFusedLinearJSDLoss", _softmax_jsd, True)),
    Case(
        "post",
        f"Cosine distillation {HEAD}",
        partial(with_teacher, "LigerFusedLinearCosineSimilarityLoss", _cosine, True),
    ),
]
