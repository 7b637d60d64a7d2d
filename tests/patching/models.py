"""A tiny random model of each family, a batch for it, and how two models are compared."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import liger_kernels

IMAGE, START, END, VIDEO = 60, 61, 62, 63
TEXT = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
QWEN_MOE = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 8, "router_aux_loss_coef": 0.5}
LOCAL_MOE = ROUTED | {"num_local_experts": 4, "router_aux_loss_coef": 0.5}
SHARED_MOE = ROUTED | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
SHARED_MOE |= {"first_k_dense_replace": 0, "output_router_logits": False}
LATENT = SHARED_MOE | {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
HYBRID = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
}  # fmt: skip
CAPPED = {"final_logit_softcapping": 2.0}
GEMMA4 = CAPPED | {"global_head_dim": 16, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
LLAMA4 = {"intermediate_size_mlp": 24, "num_local_experts": 2}
VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 8, "patch_size": 4}
GRID = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
GRID |= {"spatial_merge_size": 2, "temporal_patch_size": 1}
GRID3 = GRID | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}


def sections(*counts, **rest):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(counts), **rest}}


HALF = sections(2, 1, 1, partial_rotary_factor=0.5)
TEXT_MODELS = {
    **{name: {} for name in "exaone4 gemma glm4 hunyuan_v1_dense llama mistral nemotron olmo2 olmo3 qwen2".split()},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT | {"rope_interleave": False},
    "deepseek_v4": LOCAL_MOE | {
        "n_routed_experts": 4, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "qk_rope_head_dim": 8,
        "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "hc_mult": 2,
    },
    "falcon_h1": {
        "mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4,
        "lm_head_multiplier": 0.5,
    },
    "gemma2": CAPPED,
    "gemma3_text": CAPPED,
    "gemma4_text": GEMMA4,
    "gpt_oss": LOCAL_MOE,
    "granite": {"logits_scaling": 4.0},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "llama4_text": LLAMA4,
    "ministral": {},
    "mixtral": LOCAL_MOE,
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen3": {},
    "qwen3_5_moe_text": HYBRID | QWEN_MOE,
    "qwen3_5_text": HYBRID,
    "qwen3_moe": QWEN_MOE,
    "qwen3_next": HYBRID | QWEN_MOE,
    "smollm3": {},
}  # fmt: skip
# The text model's settings, the tower's, the whole model's, and the number of tokens that the image becomes.
VISION_MODELS = {
    "gemma3": ({}, VIT, {"mm_tokens_per_image": 4}, 4),
    "gemma4": (
        GEMMA4,
        VIT | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 4},
        {},
        4,
    ),
    "glm4v": (HALF, GRID | {"image_size": 8}, {}, 4),
    "glm4v_moe": (HALF | SHARED_MOE, GRID | {"image_size": 8}, {}, 4),
    "internvl": (
        {"model_type": "qwen2"},
        VIT | {"image_size": [8, 8], "patch_size": [4, 4], "use_qk_norm": True},
        {},
        1,
    ),
    "llama4": (
        LLAMA4,
        VIT | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
        1,
    ),
    "llava": ({"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}, {"vision_feature_layer": -1}, 4),
    "mllama": (
        {
            "num_hidden_layers": 2,
            "cross_attention_layers": [1],
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        },
        VIT
        | {
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 32,
            "max_num_tiles": 1,
            "supported_aspect_ratios": [[1, 1]],
        },
        {},
        1,
    ),
    "muse_glimmer": (
        CAPPED | {"output_multiplier": 0.5, "layer_rope_theta": [10000.0]},
        VIT | {"patch_size": 2, "patch_temporal": 1, "pos_emb_height": 4, "pos_emb_width": 4},
        {"out_hidden_size": 64, "projector_hidden_size": 16},
        4,
    ),
    "paligemma": (
        {"model_type": "gemma"},
        VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        {"projection_dim": 32, "hidden_size": 32},
        4,
    ),
    "pixtral": (
        {"model_type": "mistral"},
        VIT | {"model_type": "pixtral", "head_dim": 8},
        {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        4,
    ),
    "qwen2_5_vl": (sections(4, 2, 2), GRID | {"fullatt_block_indexes": [0], "window_size": 8}, {}, 4),
    "qwen2_vl": (sections(4, 2, 2), GRID | {"embed_dim": 16, "hidden_size": 32}, {}, 4),
    "qwen3_5": (HYBRID | HALF, GRID3, {}, 4),
    "qwen3_5_moe": (HYBRID | HALF | QWEN_MOE, GRID3, {}, 4),
    "qwen3_vl": (sections(4, 2, 2), GRID3, {}, 4),
    "qwen3_vl_moe": (sections(4, 2, 2) | QWEN_MOE, GRID3, {}, 4),
    "smolvlm": ({"model_type": "llama"}, VIT, {"scale_factor": 1, "pad_token_id": 0}, 4),
}
MODELS = sorted(TEXT_MODELS | VISION_MODELS)


def config_of(name, **changes):
    model_type = "llava" if name == "pixtral" else name  # Pixtral is only a tower
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    if name in TEXT_MODELS:
        return transformers.AutoConfig.for_model(name, **copy.deepcopy(TEXT | TEXT_MODELS[name] | changes))
    text, tower, whole, _ = copy.deepcopy(VISION_MODELS[name])
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    ids |= {"image_start_token_id": START, "image_end_token_id": END}
    if hasattr(transformers.CONFIG_MAPPING[model_type], "image_token_index"):
        ids = {"image_token_index": IMAGE}
    return transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text | changes, vision_config=tower, **whole, **ids
    )


def build(name, device="cpu", experts="eager", **changes):
    """In training mode. Every parameter is random, so that no norm's weight or gate hides behind a 1 or a 0."""
    auto = modeling_auto.AutoModelForCausalLM if name in TEXT_MODELS else modeling_auto.AutoModelForImageTextToText
    model = auto.from_config(config_of(name, **changes), experts_implementation=experts)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(device).train()


def pair(name, device="cpu", **changes):
    plain = build(name, device, **changes)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)
    return plain, ours


def _image(name, ids):
    tower = VISION_MODELS[name][1]
    marks = (ids == IMAGE).long()
    if "depth" in tower or name == "muse_glimmer":
        grid = {"pixel_values": torch.randn(32, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        return grid | ({} if name == "muse_glimmer" else {"mm_token_type_ids": marks})
    if name == "gemma4":
        places = torch.tensor([[[x, y] for y in range(4) for x in range(4)]] * 2)
        return {"pixel_values": torch.rand(2, 16, 48), "image_position_ids": places, "mm_token_type_ids": marks}
    pixels = torch.randn(2, 3, 8, 8)
    if name == "mllama":
        return {
            "pixel_values": pixels[:, None, None],
            "aspect_ratio_ids": torch.ones(2, 1).long(),
            "aspect_ratio_mask": torch.ones(2, 1, 1).long(),
            "cross_attention_mask": torch.ones(*ids.shape, 1, 1).long(),
        }
    extra = {"gemma3": {"token_type_ids": marks}, "paligemma": {"token_type_ids": 1 - marks}}
    extra["pixtral"] = {"image_sizes": torch.tensor([[8, 8]] * 2)}
    return {"pixel_values": pixels[:, None] if name == "smolvlm" else pixels} | extra.get(name, {})


def batch(name="llama", device="cpu"):
    """Two rows, one of them padded, with some labels ignored."""
    n_image = VISION_MODELS[name][3] if name in VISION_MODELS else 0
    ids = torch.randint(3, IMAGE, (2, n_image + 6))
    if n_image:
        ids[:, : n_image + 2] = torch.tensor([START, *[IMAGE] * n_image, END])
    mask, labels = torch.ones_like(ids), ids.clone()
    mask[1, -1], labels[1, -1], labels[0, : n_image + 2] = 0, -100, -100
    tensors = {"input_ids": ids, "attention_mask": mask, "labels": labels} | (_image(name, ids) if n_image else {})
    return {key: value.to(device) for key, value in tensors.items()} | {"use_cache": False}


def need_to_pickle(plain):
    try:
        pickle.dumps(plain)
    except AttributeError as error:  # some modules hold local classes on transformers 5.17
        pytest.skip(f"the plain model cannot be pickled: {error}")


def step(model, inputs):
    """The output, and the gradients by name."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(got, want, tolerance=1e-4):
    """Relative to each gradient's size. The floor is for those that are zero but for rounding, as a key's bias is."""
    assert got.keys() == want.keys() and want
    floor = 1e-2 * max(gradient.float().norm() for gradient in want.values())
    for name, gradient in want.items():
        error = (got[name].float() - gradient.float()).norm()
        assert error <= tolerance * max(gradient.float().norm(), floor), f"{name}: {error} of {gradient.norm()}"


def assert_same_step(ours, plain, inputs, tolerance=1e-4):
    (got, got_gradients), (want, want_gradients) = step(ours, inputs), step(plain, inputs)
    torch.testing.assert_close(got.loss, want.loss, rtol=tolerance / 10, atol=0)
    assert_same_gradients(got_gradients, want_gradients, tolerance)
    return got


def batch_of(*rows, device="cpu"):
    """From a string for each row: `x` is a real token, `.` is padding, and capital `X` and `:` have labels too."""
    mask = torch.tensor([[mark in "xX" for mark in row] for row in rows]).long()
    has_label = torch.tensor([[mark in "X:" for mark in row] for row in rows])
    ids = torch.randint(3, IMAGE, mask.shape)
    tensors = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~has_label, -100)}
    return {key: value.to(device) for key, value in tensors.items()}


def with_lora(model, **settings):
    """The same random adapters at each call, on every linear layer unless the settings say otherwise."""
    import peft

    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **defaults | settings)).train()


def lora_pair(name, device="cpu", **settings):
    return tuple(with_lora(model, **settings) for model in pair(name, device))


def outcome(model, kernel):
    """Of the last step: "ran", the reason why not, or None if the report has nothing on it. All modules must agree."""
    report = liger_kernels.last_step(model)
    found = {part.reason or "ran" for part in (*report.ran, *report.not_run) if part.kernel == kernel}
    assert len(found) <= 1, found
    return next(iter(found), None)


def hook_on(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


def checkpointed(model, *, reentrant=False, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # its new name is in transformers 5.27 alone
        model.gradient_checkpointing_enable({"use_reentrant": reentrant, **settings})
    return model
