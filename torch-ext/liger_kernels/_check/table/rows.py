"""Softmax, its kin and the attention built on them."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...nn.attention import liger_fused_neighborhood_attention, liger_multi_token_attention
from ...nn.rows import LigerEmbeddingFunction, liger_softmax, liger_sparsemax
from ...ops import neighborhood, softmax
from ..inputs import Inputs
from .op import Op


def _coarse(new: Inputs) -> tuple[Tensor]:
    """Values that add up exactly. Sparsemax's gradient jumps where rounding moves an entry across the threshold."""
    return ((new.rows(new.hidden).detach() * 32).round().div(32).requires_grad_(),)


def _lookup(new: Inputs) -> tuple[Tensor, Tensor]:
    """Index 0 is frequent, as padding is."""
    return new(new.vocabulary, new.hidden), new.labels().clamp(min=0)


def _multi_token(name: str, stride: int) -> Op:
    return Op(
        name,
        lambda new: (new(new.batch, new.kv_heads, new.tokens, new.tokens), new(new.kv_heads, 1, 3, 3)),
        lambda scores, weight: liger_multi_token_attention(scores, weight, None, stride, 1, groups=len(weight)),
        lambda x, weight: F.conv2d(softmax.formula(x, False, 2), weight, None, stride, (0, 1), 1, len(weight)).tril(),
    )


OPS = [
    Op(
        "LigerEmbeddingFunction",
        _lookup,
        LigerEmbeddingFunction.apply,
        lambda w, ids: F.embedding(ids, w),
        forward_kernel=False,
    ),
    Op("liger_softmax", lambda new: (new.rows(new.hidden),), liger_softmax, lambda x: x.softmax(-1)),
    Op("liger_sparsemax", _coarse, liger_sparsemax, partial(softmax.formula, sparse=True, above=None)),
    _multi_token("liger_multi_token_attention", 1),
    _multi_token("liger_multi_token_attention[strided]", 2),  # here the convolution is torch's
    Op(
        "liger_fused_neighborhood_attention",
        lambda new: tuple(new.rows(new.heads, new.head_size).transpose(1, 2) for _ in "qkv"),
        lambda q, k, v: liger_fused_neighborhood_attention(q, k, v, 5, 2, 0.1),
        partial(neighborhood.formula, taps=5, step=2, scale=0.1),
    ),
]
