"""Cross entropy, plain and fused, and log-probabilities."""

import torch.nn.functional as F
from torch import Tensor

from ...losses.causal_lm import LigerForCausalLMLoss
from ...losses.cross_entropy import liger_cross_entropy, liger_fused_linear_cross_entropy
from ...losses.log_probs import linear_log_probs
from ..inputs import Inputs
from ..op_spec import LLAMA_VOCABULARY, VOCABULARY, OpSpec, Sweep, wide


def _head_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(wide(F.linear(x, weight)).flatten(0, 1), labels.flatten())


def _log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    z = wide(F.linear(x, weight)) / 0.7
    log_p = z.log_softmax(-1)
    chosen, entropy = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return [values * (labels >= 0) for values in (chosen, z.logsumexp(-1), entropy)]


def _our_log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor | None]:
    found = linear_log_probs(x, weight, labels, temperature=0.7, return_entropy=True)
    return [found.log_probs, found.logsumexp, found.entropy]


SPECS = [
    OpSpec(
        "liger_cross_entropy",
        inputs=lambda new: (new(new.batch * new.tokens, new.vocabulary), new.labels().flatten()),
        ours=liger_cross_entropy,
        eager=F.cross_entropy,
        sweep=VOCABULARY,
        benchmarks=(),
        on_npu=lambda npu, logits, labels: npu.npu_cross_entropy_loss(logits, labels)[0].reshape(()),
    ),
    OpSpec(
        "liger_fused_linear_cross_entropy",
        inputs=Inputs.head,
        ours=liger_fused_linear_cross_entropy,
        eager=_head_loss,
        sweep=VOCABULARY,
        benchmarks=(),
    ),
    OpSpec(
        "LigerForCausalLMLoss",
        inputs=Inputs.head,
        ours=lambda x, weight, labels: LigerForCausalLMLoss(
            None, labels, len(weight), hidden_states=x, lm_head_weight=weight
        ),
        eager=lambda x, weight, labels: _head_loss(x[:, :-1], weight, labels[:, 1:]),
        sweep=LLAMA_VOCABULARY,
        benchmarks=(),
    ),
    OpSpec(
        "linear_log_probs",
        inputs=Inputs.head,
        ours=_our_log_probs,
        eager=_log_probs,
        sweep=Sweep("vocabulary", (151936,)),
        benchmarks=(),
    ),
]
