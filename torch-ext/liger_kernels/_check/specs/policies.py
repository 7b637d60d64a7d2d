"""The preference and reinforcement losses. Those that have no spec differ from DPO in plain PyTorch alone."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.grpo import liger_fused_linear_grpo, triton_grpo_loss
from ...nn.preference import liger_fused_linear_dpo
from ..inputs import Inputs
from ..op_spec import LLAMA_VOCABULARY, OpSpec, wide

_spec = partial(OpSpec, sweep=LLAMA_VOCABULARY, benchmarks=())


def _log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(wide(logits).flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)


def _our_dpo(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return liger_fused_linear_dpo(x, weight, labels, ref_input=-x, ref_weight=weight, average_log_prob=True)[0]


def _dpo(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = x @ weight.T
    ratios = _log_probs(logits, labels) - _log_probs(-logits.detach(), labels)
    chosen, rejected = (ratios.sum(1) / (labels >= 0).sum(1)).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _advantages(labels: Tensor) -> Tensor:
    return torch.arange(1.0, labels.shape[0] + 1, device=labels.device)


def _grpo(logits: Tensor, labels: Tensor) -> Tensor:
    log_probs, live = _log_probs(wide(logits) / 0.9, labels), labels >= 0
    return -((log_probs - log_probs.detach()).exp() * _advantages(labels)[:, None] * live).sum() / live.sum()


def _our_grpo_of_logits(logits: Tensor, ids: Tensor) -> Tensor:
    loss, *_ = triton_grpo_loss(logits, None, None, ids, _advantages(ids), ids >= 0, beta=0.0, reduce=True)
    assert loss is not None
    return loss


SPECS = [
    _spec("liger_fused_linear_dpo", Inputs.head, _our_dpo, _dpo),
    _spec(
        "liger_fused_linear_grpo",
        Inputs.head,
        lambda x, w, ids: liger_fused_linear_grpo(x, w, ids, ids >= 0, _advantages(ids), beta=0.0, temperature=0.9)[0],
        lambda x, w, ids: _grpo(x @ w.T, ids),
    ),
    _spec(
        "triton_grpo_loss",
        lambda new: (new(new.batch, new.tokens + 1, new.vocabulary), new.labels()),
        _our_grpo_of_logits,
        lambda z, ids: _grpo(z[:, :-1], ids),
    ),
]
