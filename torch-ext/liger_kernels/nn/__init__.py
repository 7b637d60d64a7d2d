"""Modules, functions and autograd Functions with the arguments, dtypes and `state_dict` keys of Liger-Kernel 0.8.7."""

# ruff: noqa: F401
from ..losses.cross_entropy import CrossEntropyOutput, liger_cross_entropy, liger_fused_linear_cross_entropy
from ..ops.rope import (
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
)
from .causal_lm import LigerForCausalLMLoss, unpack_cross_entropy_result
from .functional import liger_fused_add_rms_norm, liger_geglu, liger_layer_norm, liger_rms_norm, liger_swiglu
from .functions import (
    LigerCrossEntropyFunction,
    LigerFusedAddRMSNormFunction,
    LigerFusedGateUpSiLUMulFunction,
    LigerFusedLinearCrossEntropyFunction,
    LigerFusedLinearScaledCrossEntropyFunction,
    LigerGELUMulFunction,
    LigerLayerNormFunction,
    LigerLlama4RopeFunction,
    LigerQwen2VLMRopeFunction,
    LigerRMSNormFunction,
    LigerRopeFunction,
    LigerSiLUMulFunction,
)
from .losses import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from .mlps import (
    LigerBlockSparseTop2MLP,
    LigerExperts,
    LigerFalconH1MLP,
    LigerFalconH1SwiGLUMLP,
    LigerGEGLUMLP,
    LigerGEGLUMLPForGemma4,
    LigerHunyuanV1SwiGLUMLP,
    LigerMLP,
    LigerMLPFunction,
    LigerPhi3SwiGLUMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSwiGLUMLP,
    LigerSwiGLUMLPForMuseGlimmer,
)
from .norms import (
    LigerFusedAddRMSNorm,
    LigerLayerNorm,
    LigerRMSNorm,
    LigerRMSNormForGemma,
    LigerRMSNormForGemma2,
    LigerRMSNormForGemma3,
    LigerRMSNormForGemma4,
    LigerRMSNormForGlm4,
    LigerRMSNormForMuseGlimmer,
    LigerRMSNormForMuseGlimmerTextCentered,
    LigerRMSNormForOlmo2,
    LigerRMSNormForQwen3Next,
)
from .passes import rms_norm_backward, rms_norm_forward, rope_backward, rope_forward
from .rotary import (
    LigerStridedRopeFunction,
    liger_rotary_pos_emb,
    liger_rotary_pos_emb_gpt_oss,
    liger_rotary_pos_emb_vision,
)
from .tiled import LigerTiledGEGLUMLP, LigerTiledMLPFunction, LigerTiledSwiGLUMLP, apply_tiled_mlp

liger_rope = liger_rotary_pos_emb
liger_qwen2vl_mrope = liger_multimodal_rotary_pos_emb

__all__ = [name for name, value in globals().items() if name[0] != "_" and callable(value)]
