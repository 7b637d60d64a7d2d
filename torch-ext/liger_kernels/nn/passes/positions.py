"""The separate passes of the rotary variants and of neighbourhood attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import check_choice
from ...ops.rope.op import liger_llama4_text_rotary_pos_emb, liger_multimodal_rotary_pos_emb
from ..attention import liger_fused_neighborhood_attention
from ..rotary import Pair

__all__ = [
    "fused_neighborhood_attention_forward",
    "llama4_rope_forward",
    "qwen2vl_mrope_backward",
    "qwen2vl_mrope_forward",
]


@torch.no_grad()
def qwen2vl_mrope_forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *liger_multimodal_rotary_pos_emb(q, k, cos, sin, mrope_section), cos, sin


@torch.no_grad()
def qwen2vl_mrope_backward(dq: Tensor, dk: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> Pair:
    """The transposed rotation, in which each channel takes minus its partner's sine."""
    return liger_multimodal_rotary_pos_emb(dq, dk, cos, -sin.roll(sin.shape[-1] // 2, -1), mrope_section)


@torch.no_grad()
def llama4_rope_forward(
    q: Tensor, k: Tensor, freqs_cis: Tensor, BLOCK_SIZE: int | None = None, imag_sign: float = 1.0
) -> Pair:
    """An `imag_sign` of -1 turns the other way, which is the backward."""
    check_choice((1.0, -1.0), imag_sign=imag_sign)
    if imag_sign < 0 and freqs_cis.is_complex():
        freqs_cis = freqs_cis.conj_physical()
    elif imag_sign < 0:  # its `view_as_real`
        freqs_cis = freqs_cis.clone()
        freqs_cis[..., 1].neg_()
    return liger_llama4_text_rotary_pos_emb(q, k, freqs_cis)


@torch.no_grad()
def fused_neighborhood_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor, tuple[int, int, bool]]:
    """The output, the weights as (batch, heads, tokens, tokens), which the op itself never forms, and tile sizes."""
    check_choice((False,), return_lse=return_lse)
    output = liger_fused_neighborhood_attention(query, key, value, kernel_size, dilation, scale)
    places = torch.arange(query.shape[2], device=query.device)
    distance = (places[:, None] - places).abs()
    is_near = (distance <= kernel_size // 2 * dilation) & (distance % dilation == 0)
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    return output, scores.masked_fill(~is_near, -torch.inf).softmax(-1), (0, 0, False)
