"""By a config's model type, the settings that the rules of configs.py cannot find.

Some make sizes fit each other, some fill in what a default config leaves empty, and some switch on a feature that the
released models have and the default config lacks.
"""


def _sections(*counts, **rest):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(counts), **rest}}


def _each(model_types, settings):
    return dict.fromkeys(model_types.split(), settings)


_HEAD = {"head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
_SHARED_CACHE = {"num_hidden_layers": 4, "layer_types": _SLIDING_AND_FULL * 2, "num_kv_shared_layers": 2}
_GEMMA4 = {"global_head_dim": 32, "final_logit_softcapping": 2.0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_IMAGE_WORDS = {"<image>": 90, "<|extra_200|>": 91, "IMGIMGAZ": 92, "IMGIMGBZ": 93, "<|visual token 000000|>": 94}
_SMALL_CODEC = {"channel_multiplier": [1, 1], "num_res_blocks": 1}

SPECIAL = {
    **_each("hunyuan_v1_dense ministral", _HEAD),
    **_each("gemma2 vaultgemma", {"final_logit_softcapping": 2.0}),
    **_each("gemma4_text gemma4_unified_text", _GEMMA4),
    **_each("chameleon emu3", {"vocabulary_map": _IMAGE_WORDS}),
    **_each("chameleon_vqgan emu3_vqgan janus_vqgan", _SMALL_CODEC),
    **_each("glm4v_text glm4v_moe_text", _sections(2, 1, 1, partial_rotary_factor=0.5)),
    **_each("qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text paddleocr_vl_text glm_ocr_text", _sections(4, 2, 2)),
    **_each("cosmos3_edge_text qwen3_vl_text qwen3_vl_moe_text", _sections(4, 2, 2)),
    **_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 90}),
    **_each("blip-2 instructblip instructblipvideo", {"image_token_index": 90, "video_token_index": 90}),
    **_each("llava_next llava_next_video llava_onevision", {"image_grid_pinpoints": [[16, 16]]}),
    **_each("muse_glimmer muse_spark", {"out_hidden_size": 128}),
    **_each("molmo2 molmo3", {"adapter_config": {"vision_feature_layer": [1, 0]}}),
    **_each("granite granitemoe granitemoeshared granite4_vision_text", {"logits_scaling": 4.0}),
    "apertus1p5": {"image_token_offset": 32, "audio_token_offset": 64, "vision_config": _SMALL_CODEC},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "cohere_compass_text": {
        "layer_types": _SLIDING_AND_FULL,
        "logit_scale": 0.5,
        "rope_parameters": {"sliding_attention": _sections(3, 3, 2)["rope_parameters"], "full_attention": None},
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _ROUTED | {"first_k_dense_replace": 1},
    "diffusion_gemma_text": _GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "dots1": _ROUTED | {"first_k_dense_replace": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32},
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": {"per_layer_config": {}},
    "ernie4_5_vl_moe_text": _sections(3, 3, 2) | {"moe_intermediate_size": [8, 8]},
    "falcon_h1": {"mamba_d_ssm": 16, "lm_head_multiplier": 0.5},
    "gemma3n_text": _SHARED_CACHE
    | {"intermediate_size": [24] * 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4": {"vision_config": {"pooling_kernel_size": 2}},
    "gemma4_unified": {"vision_config": {}},
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "vision_config": {"hidden_size": 64},
    },
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "logits_scaling": 4.0},
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": _HEAD | _sections(2, 2, 2, 2),
    "hy_v4_vl_text": _sections(2, 1, 1),
    "inkling_text": {"unpadded_vocab_size": 90},
    "inkling_vision": {"n_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 128},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mllama_vision_model": {
        "vision_output_dim": 64,
        "intermediate_layers_indices": [0],
        "max_num_tiles": 1,
        "supported_aspect_ratios": [[1, 1]],
    },
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_shape": [3, 4], "axial_pos_embds_dim": [16, 16]},
    "step3p5": {"sliding_window": 6},
    "udop": {"decoder_start_token_id": 0},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}
