"""Multi-token and neighbourhood attention."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.attention import liger_fused_neighborhood_attention, liger_multi_token_attention
from ..op_spec import LLAMA_HEAD_SIZE, OpSpec, wide

_WINDOW, _DILATION, _SCALE = 5, 2, 0.1


def _eager_multi_token(scores: Tensor, weight: Tensor, *, stride: int) -> Tensor:
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    probabilities = F.pad(scores.masked_fill(future, -torch.inf).softmax(-1), (1, 1, 2, 0))
    return F.conv2d(probabilities, weight, stride=stride, groups=len(weight)).tril()


def _multi_token(name: str, *, stride: int) -> OpSpec:
    return OpSpec(
        name,
        inputs=lambda new: (new(new.batch, new.kv_heads, new.tokens, new.tokens), new(new.kv_heads, 1, 3, 3)),
        ours=lambda scores, weight: liger_multi_token_attention(
            scores, weight, stride=stride, padding=1, groups=len(weight)
        ),
        eager=partial(_eager_multi_token, stride=stride),
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(),
    )


def _eager_neighborhood(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Whole attention, with a mask."""
    positions = torch.arange(q.shape[2], device=q.device)
    distance = (positions[:, None] - positions).abs()
    is_far = (distance > _WINDOW // 2 * _DILATION) | (distance % _DILATION != 0)
    scores = (wide(q) @ wide(k).mT * _SCALE).masked_fill(is_far, -torch.inf)
    return (scores.softmax(-1) @ wide(v)).to(q.dtype)


SPECS = [
    _multi_token("liger_multi_token_attention", stride=1),
    _multi_token("liger_multi_token_attention[strided]", stride=2),  # here the convolution is torch's
    OpSpec(
        "liger_fused_neighborhood_attention",
        inputs=lambda new: tuple(new.rows(new.heads, new.head_size).transpose(1, 2) for _ in "qkv"),
        ours=partial(liger_fused_neighborhood_attention, kernel_size=_WINDOW, dilation=_DILATION, scale=_SCALE),
        eager=_eager_neighborhood,
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(),
    ),
]
