"""Score centring, without an importance weight, whose edges would turn a rounding into a jump.

The centred loss is near 0, where no relative error is small, so the result is its sum with the mean entropy.
"""

import math

import torch
from torch import Tensor

from ...losses.score_centering import fused_linear_score_centering
from ..inputs import Inputs
from ..op_spec import LLAMA_VOCABULARY, OpSpec, wide

_TOP_Q = 0.125  # the sampler's probability of each of its top words


def _top_words(ids: Tensor, weight: Tensor) -> Tensor:
    """They begin with the sampled one, and leave the policy a tail."""
    count = min(4, weight.shape[0] // 8)
    return (ids.clamp(min=0)[..., None] + torch.arange(count, device=ids.device)) % weight.shape[0]


def _advantages(ids: Tensor) -> Tensor:
    return torch.arange(1.0, ids.shape[0] + 1, device=ids.device)


def _ours(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    top = _top_words(ids, weight)
    log_q = torch.full(top.shape, math.log(_TOP_Q), device=x.device)
    sampled = torch.full(ids.shape, math.log(_TOP_Q), device=x.device)
    loss, metrics = fused_linear_score_centering(x, weight, ids, ids >= 0, _advantages(ids), sampled, top, log_q)
    return loss + metrics["entropy"]


def _eager(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    log_p, top, live = wide(x @ weight.T).log_softmax(-1), _top_words(ids, weight), ids >= 0
    tail = log_p.detach().exp().scatter(-1, top, 0.0)
    q = (tail / tail.sum(-1, keepdim=True) * (1 - top.shape[-1] * _TOP_Q)).scatter(-1, top, _TOP_Q)
    scores = log_p.gather(-1, ids.clamp(min=0)[..., None])[..., 0] - (q * log_p).sum(-1)
    entropy = -(log_p.exp() * log_p).sum(-1).detach()
    return ((entropy - scores * _advantages(ids)[:, None]) * live).sum() / live.sum()


SPECS = [OpSpec("fused_linear_score_centering", Inputs.head, _ours, _eager, sweep=LLAMA_VOCABULARY, benchmarks=())]
