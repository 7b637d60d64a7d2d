"""Triton kernels for training and running language models, with one source for Ascend NPUs and GPUs."""

from . import _compatibility, _format_1, layers, nn, patching, saving, vendor  # noqa: F401
from ._register import register_layers
from .layers import liger_rotary_pos_emb
from .losses.causal_lm import LigerForCausalLMLoss
from .losses.cross_entropy import CrossEntropyOutput, liger_cross_entropy, liger_fused_linear_cross_entropy
from .losses.log_probs import DetailedLogProbs, LogProbs, linear_log_probs
from .losses.shards import VocabShards
from .nn import (
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerGEGLUMLP,
    LigerLayerNorm,
    LigerRMSNorm,
    LigerSiLUMulFunction,
    LigerSwiGLUMLP,
)
from .ops.causal_conv.op import causal_conv1d, causal_conv1d_update
from .ops.glu.op import geglu, glu, swiglu
from .ops.norm.op import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from .ops.norm_rope.op import rms_norm_rope
from .ops.rope.op import (
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    rope,
)
from .patching import last_step, patch, unpatch

__version__ = "0.1.0"

saving.register_modules("layers", layers)
saving.register_modules("nn", nn)
saving.register_modules("nn.chunked_loss", nn.chunked_loss)
_format_1.install()
vendor.install()

__all__ = [
    "CrossEntropyOutput",
    "DetailedLogProbs",
    "LigerCrossEntropyLoss",
    "LigerForCausalLMLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerGEGLUMLP",
    "LigerLayerNorm",
    "LigerRMSNorm",
    "LigerSiLUMulFunction",
    "LigerSwiGLUMLP",
    "LogProbs",
    "VocabShards",
    "add_rms_norm",
    "causal_conv1d",
    "causal_conv1d_update",
    "gated_rms_norm",
    "geglu",
    "glu",
    "last_step",
    "layer_norm",
    "layers",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_rotary_pos_emb",
    "linear_log_probs",
    "nn",
    "patch",
    "patching",
    "register_layers",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "saving",
    "swiglu",
    "unpatch",
]
