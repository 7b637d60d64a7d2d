"""Multi-token and neighbourhood attention, sparsemax and the embedding."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels.nn import LigerEmbeddingFunction, attention, liger_sparsemax

from .case import LIGER, Case, Result, Settings, contenders, peer
from .step_ops import LIGER_FUNCTIONS, race_training


def eager_sparsemax(x: Tensor) -> Tensor:
    sums = x.float().sort(descending=True).values.cumsum(-1)
    threshold = ((sums - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)).amax(-1, keepdim=True)
    return (x - threshold).relu().to(x.dtype)


def eager_multi_token(scores: Tensor, weight: Tensor) -> Tensor:
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    p = F.pad(scores.masked_fill(future, -math.inf).softmax(-1), (1, 1, 2, 0))
    return F.conv2d(p, weight, groups=len(weight)).masked_fill(future, 0)


def eager_neighborhood(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    near = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(-3).tril(3)
    return F.scaled_dot_product_attention(q, k, v, near)


def sparsemax(s: Settings) -> Result:
    x, liger = s.randn(16384, 4096), peer(LIGER_FUNCTIONS, s)
    functions = contenders(s, liger_sparsemax, eager_sparsemax, **{LIGER: liger and liger.liger_sparsemax})
    return race_training(s, functions, [x], 5 * x.nbytes)


def embedding(s: Settings) -> Result:
    """The floor reads and writes the chosen rows, reads their gradients, and writes the table's."""
    weight, liger = s.randn(128256, 4096), peer("liger_kernel.ops", s)
    indices = torch.randint(len(weight), (s.size(8192),), device=s.device)
    peers = {LIGER: liger and liger.LigerEmbeddingFunction.apply}
    functions = contenders(s, LigerEmbeddingFunction.apply, lambda w, i: F.embedding(i, w), **peers)
    return race_training(s, functions, [weight, indices], weight.nbytes + 3 * len(indices) * weight[0].nbytes)


def multi_token(s: Settings) -> Result:
    """The floor reads half of the scores twice and half of the incoming gradient, and writes two whole tensors."""
    scores, weight, liger = s.randn(2, 16, 2048, 2048), s.randn(16, 1, 3, 3), peer(LIGER_FUNCTIONS, s)
    options: dict[str, Any] = {"padding": 1, "groups": len(weight)}
    peers = {LIGER: liger and partial(liger.liger_multi_token_attention, **options)}
    ours = partial(attention.liger_multi_token_attention, **options)
    return race_training(s, contenders(s, ours, eager_multi_token, **peers), [scores, weight], 7 * scores.nbytes // 2)


def neighborhood(s: Settings) -> Result:
    inputs, liger = [s.randn(2, 4096, 32, 128).transpose(1, 2) for _ in range(3)], peer(LIGER_FUNCTIONS, s)
    peers = {LIGER: liger and liger.liger_fused_neighborhood_attention}
    functions = contenders(s, attention.liger_fused_neighborhood_attention, eager_neighborhood, **peers)
    return race_training(s, functions, inputs, 11 * inputs[0].nbytes)


CASES = [
    Case("ops", "Sparsemax 16384 x 4096", sparsemax),
    Case("ops", "Embedding 8192 of 128256 x 4096", embedding),
    Case("ops", "Multi-token attention 2 x 16 heads x 2048 x 2048", multi_token),
    Case("ops", "Neighbourhood attention 2 x 4096, 32 heads x 128, window 7", neighborhood),
]
