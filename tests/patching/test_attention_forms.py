"""Gated and latent attention, Gemma 4's, and mixers, each against its plain model."""

import copy
import pickle

import pytest
import torch
import transformers

import liger_kernels
from liger_kernels.fused.norm_qkv import norm_qkv
from liger_kernels.patching.modules.attention import Projected, fusable_qkv
from liger_kernels.patching.modules.norms import fusable_norm

from ..oracle import assert_accurate
from ..sweep import tiny
from ..sweep.batches import batch, text_batch
from .models import assert_same_step, checkpointed, need_to_pickle, outcome, step, with_lora

slow = pytest.mark.slow
FIRST_NORM, HEAD_NORMS, GATE = "norm + projections", "q and k norms + rope", "gate + projection"
LATENT = ("rope", "latent norm + projection", "latent keys and values")
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
#: The model type, changes to its configuration, and what must run.
FORMS = {
    "gated": ("qwen3_5_text", {}, (HEAD_NORMS, GATE)),
    "gate of its own": ("afmoe", {}, (FIRST_NORM, HEAD_NORMS, GATE)),
    "latent": ("deepseek_v3", {"rope_interleave": True}, (FIRST_NORM, *LATENT)),
    "latent, halves": ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}, (FIRST_NORM, *LATENT)),
    "latent, complex": ("deepseek_v2", {}, (FIRST_NORM, *LATENT)),
    "latent, indexer": ("deepseek_v32", {}, (FIRST_NORM, *LATENT)),
    "one tensor": ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, (HEAD_NORMS,)),
    "shared keys": ("gemma4_text", SHARED_KV, (HEAD_NORMS,)),
    "trailing": ("deepseek_v4", {}, (HEAD_NORMS,)),
    "norms in a branch": ("glm4_moe", {"use_qk_norm": True}, (FIRST_NORM, HEAD_NORMS)),
    "optional k": ("qwen4_text", {}, (GATE,)),
}
MAIN_FORMS = ["gated", "latent", "shared keys"]


def pair_of(model_type, device, kind=None, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    plain = tiny.build(model_type, kind, device=device, **changes)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)
    return plain, ours


def pair(form, device):
    model_type, changes, _ = FORMS[form]
    return pair_of(model_type, device, **changes)


def assert_ran(model, form):
    has_keys_method = any(hasattr(module, "expand_kv") for module in model.modules())  # older releases have none
    for kernel in FORMS[form][2]:
        assert outcome(model, kernel) == "ran" or (kernel in LATENT[1:] and not has_keys_method), kernel


@slow
@pytest.mark.parametrize("form", FORMS)
def test_loss_and_every_gradient(device, launches, form):
    plain, ours = pair(form, device)
    assert_same_step(ours, plain, text_batch(device))
    assert_ran(ours, form)
    assert ("norm_rope_kernel" if HEAD_NORMS in FORMS[form][2] else "rope_kernel") in launches
    assert ("latent_keys_kernel" in launches) == (outcome(ours, LATENT[-1]) == "ran")


@slow
@pytest.mark.parametrize("form", [*MAIN_FORMS, "latent, indexer"])
def test_lora(device, form):
    plain, ours = (with_lora(model, target_modules=r".*attn\.\w*proj\w*") for model in pair(form, device))
    for model in plain, ours:
        model.enable_input_require_grads()
    assert_same_step(ours, plain, text_batch(device))
    assert_ran(ours, form)
    assert outcome(ours, "lora") == "ran"


@slow
@pytest.mark.parametrize("form", ["gated", "latent"])
def test_qlora(device, tmp_path, form):
    model_type, changes, _ = FORMS[form]
    pair_of(model_type, "cpu", **changes)[0].save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    options = {"quantization_config": settings, "dtype": torch.float32, "device_map": {"": device}}
    targets = ["q_proj", "o_proj", "in_proj_z", "q_b_proj", "kv_b_proj", "kv_a_proj_with_mqa"]
    plain, ours = (
        with_lora(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager", **options),
            target_modules=targets,
        )
        for _ in range(2)
    )
    liger_kernels.patch(ours)
    for model in plain, ours:
        model.enable_input_require_grads()
    assert_same_step(ours, plain, text_batch(device))
    assert_ran(ours, form)


@slow
@pytest.mark.parametrize("form", [*MAIN_FORMS, "trailing"])
def test_generation_with_a_cache(device, launches, form):
    ids = text_batch(device)["input_ids"][:1, :4]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    models = [model.eval() for model in pair(form, device)]
    for model in models:
        model.config.output_router_logits = False
    want, got = (model.generate(ids, **options, use_cache=True, return_dict_in_generate=True) for model in models)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert {"rope_kernel", "norm_rope_kernel"} & set(launches)


@slow
@pytest.mark.parametrize("form", ["gated", "latent"])
def test_training_with_a_cache_or_a_checkpoint(device, form):
    plain, ours = pair(form, device)
    assert_same_step(ours, plain, text_batch(device) | {"use_cache": True})
    assert_same_step(checkpointed(ours), plain, text_batch(device))
    assert_ran(ours, form)


@slow
@pytest.mark.parametrize("form", ["gated", "latent"])
def test_autocast(device, form):
    (plain, ours), inputs = pair(form, device), text_batch(device)
    exact = step(plain, inputs)[1]
    with torch.autocast(device.type, torch.bfloat16):
        got, want = step(ours, inputs)[1], step(copy.deepcopy(plain), inputs)[1]
    joined = [torch.cat([each[name].flatten() for name in exact if "attn" in name]) for each in (got, want, exact)]
    assert_accurate(*joined, precision=torch.finfo(torch.bfloat16).eps)
    assert_ran(ours, form)


@slow
@pytest.mark.parametrize(
    ("form", "part"),
    [("gated", "o_proj"), ("latent", "q_b_proj"), ("latent", "kv_b_proj"), ("latent", "kv_a_layernorm")],
)
def test_a_hook_on_a_part_takes_effect(device, formulas, form, part):
    plain, ours = pair(form, device)
    for model in plain, ours:
        module = model.model.layers[-1].self_attn.get_submodule(part)
        module.register_forward_pre_hook(lambda _, inputs: (inputs[0].tanh(),))
    assert_same_step(ours, plain, text_batch(device))


def test_a_replaced_keys_method_runs(device, formulas):
    plain, ours = pair("latent", device)
    for attention in (layer.self_attn for model in (plain, ours) for layer in model.model.layers):
        if not hasattr(attention, "expand_kv"):
            pytest.skip(f"transformers {transformers.__version__} has no such method")
        attention.expand_kv = lambda *inputs, own=attention.expand_kv: [2 * each for each in own(*inputs)]
    assert_same_step(ours, plain, text_batch(device))
    assert "has been replaced" in outcome(ours, LATENT[-1])


@pytest.mark.parametrize("form", ["gated", "gate of its own", "latent"])
def test_a_pickle_is_still_fused(device, formulas, form):
    plain, ours = pair(form, device)
    need_to_pickle(plain)
    restored = pickle.loads(pickle.dumps(ours))
    assert_same_step(restored, plain, text_batch(device))
    assert outcome(restored, FORMS[form][2][1]) is not None


@slow
@pytest.mark.parametrize("form", MAIN_FORMS)
def test_compiled_attention_is_one_graph(device, launches, form):
    plain, ours = pair(form, device)
    ours.model.layers[-1].self_attn.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, plain, text_batch(device))
    assert {"rope_kernel", "norm_rope_kernel"} & set(launches)


def node_names(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return [type(node).__name__ for node in seen]


@slow
def test_latent_attention_makes_no_copy_of_its_own(device):
    plain, ours = pair("latent", device)
    if not hasattr(plain.model.layers[0].self_attn, "expand_kv"):
        pytest.skip(f"transformers {transformers.__version__} joins the keys in its forward")
    inputs = {"input_ids": text_batch(device)["input_ids"], "use_cache": False}
    before, after = (node_names(model.model(**inputs).last_hidden_state) for model in (plain, ours))
    assert {"CatBackward0", "CopySlices"} <= set(before)
    assert not {"CatBackward0", "CopySlices"} & set(after)


@slow
def test_the_gate_is_neither_copied_nor_its_product_kept(device):
    model, kept = pair("gated", device)[1], []
    attention, x = model.model.layers[-1].self_attn, torch.randn(2, 3, 32, device=device, requires_grad=True)
    tables = model.model.rotary_emb(x, torch.arange(3, device=device).expand(3, 2, 3))
    for fuse in (False, True):
        liger_kernels.patch(model, fuse_layers=fuse)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            attention(x, tables, None)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        kept.append(sum(storages.values()))
    assert kept[0] - kept[1] >= 2 * 4 * 6 * attention.o_proj.in_features


@slow
def test_gemma_4s_tower(device):
    plain, ours = pair_of("gemma4", "cpu", tiny.IMAGE_TEXT)
    inputs = batch(plain, device)
    assert_same_step(ours.to(device), plain.to(device), inputs)
    ran = liger_kernels.last_step(ours).ran
    assert any(part.class_name == "Gemma4VisionAttention" and part.kernel == "rope" for part in ran)


def mamba_pair(device, **changes):
    plain, ours = pair_of("mamba2", device, **changes)
    if hasattr(plain.backbone.layers[0].mixer, "torch_forward"):
        pytest.skip(f"in transformers {transformers.__version__} the mixer's forward only chooses another method")
    return plain, ours


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["linear_attn", "mixer"])
def test_a_mixer_takes_its_projections_from_the_layer(device, name, masked):
    """As a layer calls it, whether or not this model's layer does."""
    results, x = [], torch.randn(2, 5, 32, device=device, requires_grad=True)
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]], device=device) if masked else None
    for fused, model in enumerate(mamba_pair(device) if name == "mixer" else pair("gated", device)):
        layer = next(module for module in model.modules() if hasattr(module, name))
        mixer, norm = getattr(layer, name), getattr(layer, "input_layernorm", None) or layer.norm
        if fused:
            qkv = fusable_qkv(mixer)
            _, *outputs = norm_qkv(x, fusable_norm(norm, x.dtype), qkv.projection, as_residual=False)
            hidden = Projected(x.shape, dict(zip(qkv.names, outputs, strict=True)))
        output = mixer(hidden if fused else norm(x), attention_mask=mask)
        results.append((output, *torch.autograd.grad(output.sin().sum(), (x, norm.weight, *mixer.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_mixer_that_masks_before_biases_keeps_its_projections(device):
    mixer = mamba_pair(device, use_bias=True)[1].backbone.layers[0].mixer
    assert "biases" in fusable_qkv(mixer)
