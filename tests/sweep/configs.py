"""A tiny config of any model type: the default one with small widths, and one layer of each kind that it has."""

import copy
import dataclasses
import re

import transformers

from .special import SPECIAL

VOCABULARY, WIDTH, HEAD, INNER = 96, 32, 16, 24
#: Text is made of the ids from FIRST_WORD up to FIRST_MARK. Those of images and other marks follow.
FIRST_WORD, FIRST_MARK = 5, 60
#: The first pattern that matches a setting's whole name gives its largest value.
LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r"(qk_rope|qk_nope|linear_key|linear_value|linear|mamba)_head_dim|mamba_d_head|mamba_headdim|rotary_dim": 8,
    r"(.*_)?(head_dim|dim_head|head_size)|d_head|d_kv|kv_channels|query_pre_attn_scalar": HEAD,
    r".*(_rank|_lowrank)|d_rel|hidden_size_per_layer_input|router_hidden_size": 8,
    r"(.*_)?(state_size|d_state)|(mamba_)?chunk_size": 4,
    r"(moe|shared|expert|share)_.*(size|dim)": 8,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": INNER,
    r".*(hidden_size.*|hidden_dim|embed_dim|embedding_size|embedding_dim|_(in|out|input|output)_dim)": WIDTH,
    r"d_model|n_embd|emb_dim|projection_dim|output_dim|lru_width|word_embed_proj_dim|input_size": WIDTH,
    r"(.*_)?(latent|base|output)_channels|codebook_(dim|size)|num_embeddings": WIDTH,
    r"linear_num_key_heads|n_groups?|topk_group|num_expert_group|mamba_n_groups": 1,
    r"(.*_)?heads|n_head|o_groups|hc_mult|num_query_groups|heads_per_ngram": 2,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num|hc_sinkhorn_iters": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|index_topk|keep_window_size": 6,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|original_max_position_embeddings": 128,
    r"patch_size": 4,
    r"(max_)?(image|img)_size": 16,
    r"num_position_embeddings": 16,
    r"pos_emb_(height|width)|position_embedding_size|mm_tokens_per_image|num_query_tokens|.*_latents": 4,
    # Where a rule places the kinds of layer, two layers must show both.
    r"first_k_dense_replace|num_dense_(layers|blocks)|(attn|expert)_layer_offset|moe_layer_start_index": 1,
    r"(attn|expert)_layer_period|n_layers_per_attn_res_block": 2,
    r"(num|n)_(decoder_|encoder_|global_)?layers?|(en|de)coder_(num_)?layers|resampler_depth|num_blocks": 2,
}
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "n_layer", "n_layers", "layers")
#: Lists of the numbers of those layers that differ from the others.
LAYER_NUMBERS = re.compile(
    r"cross_attention_layers|(full|global).*_(indexes|idxs)|deepstack_visual_indexes|.*_layer_ids|.*_layers?_indices"
    r"|(mlp_only|moe|index|rope_scaling)_layers"
)
_TOKEN = re.compile(r".*(token_id|token_index|_(start|end|newline|patch|res|loc|subpatch|mask)_id)")


def _settings(config):
    """What a config holds under the names of its class's fields."""
    return {field.name: vars(config)[field.name] for field in dataclasses.fields(config) if field.name in vars(config)}


def _is_number(value):
    return isinstance(value, int) and not isinstance(value, bool)


def _limited(name, value):
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit is not None and isinstance(value, list | tuple) and all(map(_is_number, value)):
        return [min(item, limit) for item in value]
    return min(value, limit) if limit is not None and _is_number(value) else value


def _fewer_layers(full):
    """The settings that keep the first layer of each kind, and at least two."""
    name = next((name for name in DEPTHS if _is_number(full.get(name))), None)
    if name is None:
        return {}
    depth, lists = full[name], {key: value for key, value in full.items() if isinstance(value, list | tuple)}
    numbers = {key: value for key, value in lists.items() if LAYER_NUMBERS.fullmatch(key)}
    for_each = {key: value for key, value in lists.items() if len(value) == depth > 3 and key not in numbers}
    first_of_kind = {}
    for layer in range(depth):
        kind = [value[layer] for value in for_each.values()] + [layer in value for value in numbers.values()]
        first_of_kind.setdefault(repr(kind), layer)
    kept = list(first_of_kind.values())[:5]
    kept = kept if len(kept) > 1 else list(range(min(depth, 2)))
    return {
        name: len(kept),
        **{key: _limited(key, [value[layer] for layer in kept]) for key, value in for_each.items()},
        **{key: [kept.index(layer) for layer in value if layer in kept] for key, value in numbers.items()},
    }


def _small_id(token, marks):
    if isinstance(token, list):
        return [_small_id(item, marks) for item in token]
    return marks.setdefault(token, FIRST_MARK + len(marks)) if _is_number(token) and token >= FIRST_WORD else token


def _shrunk(cls, given, special, marks):
    """`given` are the arguments of the large config. A setting that it derives is left for the small one to derive."""
    full = _settings(cls(**copy.deepcopy(given)))
    stated = {field.name for field in dataclasses.fields(cls) if field.default is not None} | given.keys()
    small, special = dict(given), SPECIAL.get(cls.model_type, {}) | special
    for name, value in full.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrunk(type(value), _differences(value), special.pop(name, {}), marks)
        elif name in cls.sub_configs and name in special:  # a part that the default config lacks
            small[name] = _shrunk(cls.sub_configs[name], {}, special.pop(name), marks)
        elif _TOKEN.fullmatch(name):
            small[name] = _small_id(value, marks)
        elif re.search("drop(out|_path|_rate)?$|dropout_|jitter", name) and isinstance(value, float):
            small[name] = 0.0
        elif name in stated and _limited(name, value) != value:
            small[name] = _limited(name, value)
    heads, shared = full.get("num_attention_heads"), full.get("num_key_value_heads")
    if _is_number(heads) and _is_number(shared):
        small["num_key_value_heads"] = 1 if shared < heads else min(heads, 2)
    if "output_router_logits" in full and "router_aux_loss_coef" in full:
        small |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return cls(**copy.deepcopy(small | _fewer_layers(full) | special))


def _differences(config):
    """The arguments with which a whole model's config has made this part."""
    default = _settings(type(config)())
    return {name: value for name, value in _settings(config).items() if value != default.get(name)}


def tiny_config(model_type, **changes):
    """A change of a part is a dict, as in `text_config={"num_hidden_layers": 1}`."""
    cls = transformers.CONFIG_MAPPING[model_type]
    as_decoder = (
        {"is_decoder": True} if hasattr(cls, "is_decoder") and not getattr(cls, "is_encoder_decoder", 0) else {}
    )
    return _shrunk(cls, {}, as_decoder | changes, {})
