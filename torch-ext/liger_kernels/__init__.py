"""Triton kernels for training and running language models, with one source for Ascend NPUs and GPUs."""

from . import layers
from ._register import register_layers
from .ops.glu import geglu, glu, swiglu
from .ops.norm import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from .ops.rope import (
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    rope,
)

__version__ = "0.1.0"

__all__ = [
    "add_rms_norm",
    "gated_rms_norm",
    "geglu",
    "glu",
    "layer_norm",
    "layers",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "register_layers",
    "rms_norm",
    "rope",
    "swiglu",
]
