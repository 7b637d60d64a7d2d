"""What each module below `liger_kernel` offers. A name may be a pattern, such as `LigerRMSNormFor*`."""

#: For each module of liger_kernels, the paths that take names from it.
OFFERED = {
    "liger_kernels.nn": {
        "ops.cross_entropy": "LigerCrossEntropyFunction",
        "ops.fused_add_rms_norm": "LigerFusedAddRMSNormFunction",
        "ops.fused_linear_cross_entropy": "LigerFusedLinearCrossEntropyFunction",
        "ops.fused_linear_scaled_cross_entropy": "LigerFusedLinearScaledCrossEntropyFunction",
        "ops.geglu": "LigerGELUMulFunction",
        "ops.layer_norm": "LigerLayerNormFunction",
        "ops.llama4_rope": "LigerLlama4RopeFunction",
        "ops.qwen2vl_mrope": "LigerQwen2VLMRopeFunction",
        "ops.rms_norm": "LigerRMSNormFunction rms_norm_forward rms_norm_backward",
        "ops.rope": "LigerRopeFunction rope_forward rope_backward",
        "ops.swiglu": "LigerSiLUMulFunction LigerFusedGateUpSiLUMulFunction",
        "transformers.cross_entropy": "LigerCrossEntropyLoss",
        "transformers.functional": "CrossEntropyOutput liger_cross_entropy liger_fused_linear_cross_entropy"
        " liger_fused_add_rms_norm liger_geglu liger_layer_norm liger_qwen2vl_mrope liger_rms_norm liger_rope"
        " liger_swiglu",
        "transformers.fused_add_rms_norm": "LigerFusedAddRMSNorm",
        "transformers.fused_linear_cross_entropy": "LigerFusedLinearCrossEntropyLoss",
        "transformers.geglu": "LigerGEGLUMLP LigerGEGLUMLPForGemma4 LigerGELUMulFunction",
        "transformers.layer_norm": "LigerLayerNorm",
        "transformers.llama4_rope": "liger_llama4_text_rotary_pos_emb liger_llama4_vision_rotary_pos_emb",
        "transformers.model.loss_utils": "LigerForCausalLMLoss unpack_cross_entropy_result",
        "transformers.qwen2vl_mrope": "liger_multimodal_rotary_pos_emb",
        "transformers.rms_norm": "LigerRMSNorm LigerRMSNormFor* LigerRMSNormFunction",
        "transformers.rope": "liger_rotary_pos_emb*",
        "transformers.swiglu": "Liger*SwiGLUMLP* LigerBlockSparseTop2MLP LigerExperts LigerSiLUMulFunction",
    },
    "liger_kernels.nn.preference": {
        "chunked_loss.cpo_loss": "LigerFusedLinearCPO*",
        "chunked_loss.dpo_loss": "LigerFusedLinearDPO*",
        "chunked_loss.functional": "liger_fused_linear_*",
        "chunked_loss.kto_loss": "LigerFusedLinearKTO*",
        "chunked_loss.orpo_loss": "LigerFusedLinearORPO*",
        "chunked_loss.simpo_loss": "LigerFusedLinearSimPO*",
    },
    "liger_kernels.nn.grpo": {
        "chunked_loss.functional": "liger_fused_linear_grpo",
        "chunked_loss.grpo_loss": "LigerFusedLinearGRPO*",
        "ops.grpo_loss": "GrpoLossFunction fused_selective_log_softmax",
        "transformers.grpo_loss": "triton_grpo_loss GrpoLossFunction fused_selective_log_softmax",
    },
    "liger_kernels.patching": {
        "transformers.auto_model": "AutoLigerKernelForCausalLM",
        "transformers.monkey_patch": "apply_liger_kernel_to_* _apply_liger_kernel _apply_liger_kernel_to_instance"
        " MODEL_TYPE_TO_APPLY_LIGER_FN",
        "transformers.trainer_integration": "_apply_liger_kernel",
    },
}

#: Not offered, but trainers import them whether or not a run uses them. So they import, and raise when used.
STAND_INS = {
    "chunked_loss.cosine_similarity_loss": "LigerFusedLinearCosineSimilarityLoss",
    "chunked_loss.jsd_loss": "LigerFusedLinearJSDLoss",
}

#: Liger's other names and modules, by their last part. Importing one raises, and says that it is not offered.
ABSENT = """
    Liger* liger_* apply_liger_* *_forward *_backward get_impl set_impl get_backend set_backend available_*
    attn_res backends cute* cutile dyt experimental fsdp functional fused_* group_norm jsd kl_div megatron mhc
    mlp modulated_rms_norm moe multi_token_attention poly_norm relu_squared softmax sparsemax tiled_mlp trainer triton
    tvd vocab_parallel_cross_entropy env_report fixed_fused_linear_cross_entropy
"""
