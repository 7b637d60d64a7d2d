"""RoPE with Liger-Kernel's arguments. The results are new tensors, in the dtypes of q and k."""

from torch import Tensor

from .._runtime import check_choice, check_floats, check_shape, require
from ..ops.rope.op import (
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    rope,
)
from ..ops.rope.reference import Pair

__all__ = [
    "LigerStridedRopeFunction",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_qwen2vl_mrope",
    "liger_rope",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
]


def tables(
    q: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, unsqueeze_dim: int, rotary_dim: int | None
) -> tuple[Tensor, Tensor, int | None]:
    """cos, sin and `rotary_dim` as `rope` takes them. Liger also takes an axis for the heads, and spare columns."""
    if position_ids is not None and not isinstance(position_ids, Tensor):
        raise TypeError(f"position_ids must be a tensor or None, not {position_ids!r}; pass unsqueeze_dim by name")
    if not (isinstance(q, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.dim()):
        return cos, sin, rotary_dim  # `rope` names the bad one
    if cos.dim() == 4:
        cos, sin = cos.squeeze(unsqueeze_dim), sin.squeeze(unsqueeze_dim)
    width = cos.shape[-1]
    if rotary_dim is None:
        rotary_dim = min(width, q.shape[-1])
    if width != rotary_dim and 2 * width > rotary_dim:
        cos, sin = cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]
    return cos, sin, rotary_dim


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> Pair:
    """`rope`. cos and sin already have a row for each token, so `position_ids` is not read, as in transformers 4."""
    cos, sin, rotary_dim = tables(q, cos, sin, position_ids, unsqueeze_dim, rotary_dim)
    return rope(q, k, cos, sin, unsqueeze_dim, rotary_dim=rotary_dim)


liger_rope, liger_qwen2vl_mrope = liger_rotary_pos_emb, liger_multimodal_rotary_pos_emb


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """For tables with one value for each pair of channels."""
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """For a vision tower: q and k are (tokens, heads, size), and the tables (tokens, size)."""
    return rope(q, k, cos, sin, 1)


class LigerStridedRopeFunction:
    @staticmethod
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, seq_dim: int = 0) -> Pair:
        """q and k are (tokens, batch, heads, size), or with `seq_dim=1` (batch, tokens, heads, size).

        The tables are (tokens, width), with a value for each pair of channels first.
        """
        check_choice((0, 1), seq_dim=seq_dim)
        require(k=k, cos=cos, sin=sin)
        check_floats(q=q, k=k, cos=cos, sin=sin)
        if q.dim() != 4:
            raise ValueError(f"q must have 4 axes, not shape {tuple(q.shape)}")
        check_shape((q.shape[seq_dim], cos.shape[-1]), cos=cos, sin=sin)
        if rotary_dim is None:
            rotary_dim = min(2 * cos.shape[-1], q.shape[-1])
        if not isinstance(rotary_dim, int) or not 0 < rotary_dim <= 2 * cos.shape[-1]:
            raise ValueError(f"rotary_dim must be an int from 2 to twice the width of cos, not {rotary_dim!r}")
        cos, sin = (table[:, : rotary_dim // 2].unsqueeze(1 - seq_dim) for table in (cos, sin))
        return rope(q, k, cos, sin, 2, rotary_dim=rotary_dim)
