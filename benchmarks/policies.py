"""The preference and reinforcement losses: forward + backward in wall time, and the memory beyond the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels.nn import grpo, preference

from .case import LIGER, Case, Result, Settings, contenders, peer
from .losses import bare_matmuls, head, race_losses
from .timing import bytes_per_us, wall_us

WIDTH, VOCABULARY = 4096, 128256


def _log_probs(logits: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float().flatten(0, 1), target.flatten(), reduction="none").view(target.shape)


def _eager_preference(name: str, x: Tensor, weight: Tensor, target: Tensor, *reference: Tensor) -> Tensor:
    """Each loss with its default options."""
    sums, counts = _log_probs(x @ weight.T, target).sum(1), (target >= 0).sum(1)
    if reference:
        sums = sums - _log_probs(reference[0] @ reference[1].T, target).sum(1)
    if name == "kto":
        return torch.sigmoid(-0.1 * sums.where(_liked(x), -sums)).mean()
    scores = sums if name in ("dpo", "cpo") else sums / counts
    chosen, rejected = (scores - torch.log1p(-scores.exp()) if name == "orpo" else scores).chunk(2)
    nll = -sums.chunk(2)[0].sum() / counts.chunk(2)[0].sum() if name in ("cpo", "orpo") else 0
    if name == "orpo":
        return nll - 0.1 * F.logsigmoid(chosen - rejected).mean()
    return nll - F.logsigmoid(0.1 * (chosen - rejected) - 0.5 * (name == "simpo")).mean()


def _liked(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device) % 2 == 0


def _eager_grpo(logits: Tensor, ids: Tensor, mask: Tensor, advantages: Tensor, ref: Tensor, old: Tensor) -> Tensor:
    log_probs, gains = _log_probs(logits, ids), advantages[:, None]
    ratio, gap = (log_probs - old).exp(), ref - log_probs
    loss = 0.04 * (gap.exp() - gap - 1) - torch.minimum(gains * ratio, gains * ratio.clamp(0.8, 1.2))
    return (loss * mask).sum() / mask.sum()


def _rollout(batch: int, length: int, vocabulary: int, s: Settings) -> list[Tensor]:
    ids = torch.randint(vocabulary, (batch, length), device=s.device)
    ref, old = 0.1 * torch.randn(2, batch, length, device=s.device) - torch.tensor(vocabulary).log().item()
    return [ids, torch.ones_like(ids), torch.randn(batch, device=s.device), ref, old]


def _race(s: Settings, through: Callable[..., Any], modules: Any, eager: Any, inputs: Any, floor: Any) -> Result:
    """`through(module, *inputs)` is the loss of our module or of Liger's. `floor` is a step, or microseconds."""
    liger = peer(modules[1], s)
    functions = contenders(s, partial(through, modules[0]), eager, **{LIGER: liger and partial(through, liger)})
    return race_losses(s, functions, inputs, floor)


def fused_preference(name: str, batch: int, length: int, prompt: float, s: Settings) -> Result:
    x, weight = head(s, (batch, length, WIDTH), VOCABULARY)
    reference = head(s, (batch, length, WIDTH), VOCABULARY, grad=False) if name in ("dpo", "kto") else ()
    target = torch.randint(len(weight), x.shape[:2], device=s.device)
    target[:, : int(prompt * x.shape[1])] = -100

    def through(module: Any, x: Tensor, weight: Tensor, target: Tensor, *reference: Tensor) -> Tensor:
        labels = [_liked(x)] if name == "kto" else []
        return getattr(module, f"liger_fused_linear_{name}")(x, weight, target, *labels, None, *reference)[0]

    modules = preference, "liger_kernel.chunked_loss.functional"
    floor = bare_matmuls(x[target >= 0], weight, 1 + bool(reference))
    return _race(s, through, modules, partial(_eager_preference, name), [x, weight, target, *reference], floor)


def fused_grpo(batch: int, length: int, s: Settings) -> Result:
    x, weight = head(s, (batch, length, WIDTH), VOCABULARY)

    def through(module: Any, *inputs: Tensor) -> Tensor:
        return module.liger_fused_linear_grpo(*inputs[:5], None, *inputs[5:])[0]

    def eager(x: Tensor, weight: Tensor, *rollout: Tensor) -> Tensor:
        return _eager_grpo(x @ weight.T, *rollout)

    inputs = [x, weight, *_rollout(len(x), x.shape[1], len(weight), s)]
    return _race(s, through, (grpo, "liger_kernel.chunked_loss.functional"), eager, inputs, bare_matmuls(x, weight))


def grpo_from_logits(batch: int, length: int, s: Settings) -> Result:
    """Liger keeps the logits too, with `inplace=False`. The floor reads them twice and writes their gradient."""
    logits = s.randn(batch, length + 1, VOCABULARY)

    def through(module: Any, logits: Tensor, ids: Tensor, mask: Tensor, gains: Tensor, ref: Tensor, old: Tensor) -> Any:
        return module.triton_grpo_loss(logits, old, ref, ids, gains, mask, 1.0, 0.04, 0.2, 0.2, False, reduce=True)[0]

    def eager(logits: Tensor, *rollout: Tensor) -> Tensor:
        return _eager_grpo(logits[:, :-1], *rollout)

    inputs = [logits, *_rollout(len(logits), logits.shape[1] - 1, logits.shape[2], s)]
    floor = 3 * logits.nbytes / bytes_per_us(s.device, wall_us)  # the profiler would slow every later launch
    return _race(s, through, (grpo, "liger_kernel.transformers.grpo_loss"), eager, inputs, floor)


CASES = [
    Case("post", "DPO, 8 x 1024", partial(fused_preference, "dpo", 8, 1024, 0)),
    Case("post", "DPO, 8 x 1024, half prompt", partial(fused_preference, "dpo", 8, 1024, 0.5)),
    Case("post", "DPO, 2 x 4096", partial(fused_preference, "dpo", 2, 4096, 0)),
    *(
        Case("post", f"{name}, 8 x 1024", partial(fused_preference, name.lower(), 8, 1024, 0))
        for name in ("ORPO", "CPO", "SimPO", "KTO")
    ),
    Case("post", "GRPO, 8 x 1024", partial(fused_grpo, 8, 1024)),
    Case("post", "GRPO from logits, 8 x 1024", partial(grpo_from_logits, 8, 1024)),
]
