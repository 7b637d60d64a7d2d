"""The sizes of the models whose steps are timed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .case import Settings

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"


class Architecture(NamedTuple):
    model_type: str
    sizes: Mapping[str, Any]  # where they are not transformers' defaults
    attention: str = "sdpa"
    fusions: tuple[str, ...] = ("residual + norm + MLP",)  # that a step of ours has to show

    @property
    def is_dense(self) -> bool:
        """Whether its layers are Llama's, near enough."""
        return self.model_type in ("llama", "qwen3")


def _text(*sizes: int, tied: bool = False, **rest: Any) -> dict[str, Any]:
    return dict(zip(_SIZES.split(), sizes, strict=True), tie_word_embeddings=tied, **rest)


MODELS = {
    "Qwen3-0.6B": Architecture("qwen3", _text(151936, 1024, 3072, 28, 16, 8, 128, tied=True)),
    "Llama-3.2-1B": Architecture(
        "llama", _text(128256, 2048, 8192, 16, 32, 8, 64, tied=True, max_position_embeddings=131072)
    ),
    "Qwen3-8B, 10 layers": Architecture("qwen3", _text(151936, 4096, 12288, 10, 32, 8, 128)),
    "Llama-3-8B, 8 layers": Architecture("llama", _text(128256, 4096, 14336, 8, 32, 8, 128)),
    "Llama-3-8B": Architecture("llama", _text(128256, 4096, 14336, 32, 32, 8, 128)),
    "Qwen3-30B-A3B, 4 layers": Architecture(
        "qwen3_moe",
        _text(151936, 2048, 6144, 4, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        fusions=("routing",),
    ),
    "gpt-oss-20b, 2 layers": Architecture(
        "gpt_oss",
        _text(201088, 2880, 2880, 2, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4),
        attention="flex_attention",  # SDPA has no sinks
        fusions=("routing",),
    ),
    "Qwen3.5-2B, 12 layers": Architecture(
        "qwen3_5_text",
        _text(248320, 2048, 6144, 12, 8, 2, 256, tied=True, linear_num_key_heads=16, linear_num_value_heads=16),
        fusions=("causal_conv", "gate + projection", "residual + norm + MLP"),
    ),
    "Gemma 4, 12 layers": Architecture(
        "gemma4_text",
        _text(262144, 2304, 9216, 12, 8, 4, 256, tied=True, final_logit_softcapping=30.0)
        | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
        fusions=("q and k norms + rope", "norm + MLP", "sliding window"),
    ),
    "DeepSeek-V3, 2 layers, 16 experts": Architecture(
        "deepseek_v3",
        _text(129280, 7168, 18432, 2, 128, 128, 64, n_routed_experts=16, first_k_dense_replace=1)
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 2048},
        fusions=("routing", "latent norm + projection"),
    ),
    "Qwen2.5-VL-3B, 8 + 8 layers": Architecture("qwen2_5_vl", _text(151936, 2048, 11008, 8, 16, 2, 128, tied=True)),
}
_TOY = _text(64, 32, 16, 1, 2, 1, 16, num_experts=4, num_local_experts=4, num_experts_per_tok=2) | {
    "moe_intermediate_size": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
    "first_k_dense_replace": 0,
}


def _with_tower(model_type: str, sizes: Mapping[str, Any], s: Settings) -> Any:
    from transformers import AutoConfig

    eighth = sizes["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [eighth, 3 * eighth // 2, 3 * eighth // 2]}
    tower = {"depth": 8, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "fullatt_block_indexes": [7]}
    if s.small:
        tower |= {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    return AutoConfig.for_model(
        model_type,
        text_config={**sizes, "rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": sizes["hidden_size"]},
        image_token_id=3,
        tie_word_embeddings=True,
    )


def config_of(model: str, s: Settings) -> Any:
    from transformers import AutoConfig

    model_type, sizes, attention, _ = MODELS[model]
    if s.small:
        sizes = {name: _TOY.get(name, size) for name, size in sizes.items()}
    if model_type == "qwen2_5_vl":
        return _with_tower(model_type, sizes, s)
    if s.small and model_type == "deepseek_v3":  # latent attention has as many heads of keys as of queries
        sizes = {**sizes, "num_key_value_heads": sizes["num_attention_heads"], "head_dim": 64}
    if attention == "flex_attention" and s.device.type != "cuda":
        attention = "eager"
    return AutoConfig.for_model(model_type, attn_implementation=attention, **sizes)
