"""`last_step` says what ran, and it agrees with the launches and with autograd's graph."""

import copy

import pytest
import torch
from torch import nn

import liger_kernels
from liger_kernels import last_step

from .models import batch, build, hook_on, pair, step, with_lora
from .test_fusion import our_nodes

NODE_OF_FUSION = {"norm + projections": "NormQKV", "q and k norms + rope": "NormRope"}
LAYER, ATTENTION, MLP = "model.layers.0", "model.layers.0.self_attn", "model.layers.0.mlp"


def not_run(model):
    """test_padding.py has the reasons for which the padding stays."""
    parts = last_step(model).not_run
    return {(part.name, part.kernel): part.reason for part in parts if part.kernel != "skip_padding"}


def ran(model):
    return {(part.name, part.kernel) for part in last_step(model).ran}


def test_a_plain_step_runs_everything(device):
    model = pair("qwen3", device)[1]
    step(model, batch(device=device))
    assert str(last_step(model)).splitlines() == [
        "The last training step:",
        "ran        1 x Qwen3ForCausalLM: fused_linear_cross_entropy",
        "ran        1 x Qwen3Model: skip_padding",
        "ran        1 x Qwen3DecoderLayer: norm + projections",
        "ran        1 x Qwen3DecoderLayer: residual + norm + MLP",
        "ran        1 x Qwen3Attention: rope",
        "ran        1 x Qwen3Attention: q and k norms + rope",
        "ran        5 x Qwen3RMSNorm: rms_norm",
        "ran        1 x Qwen3MLP: glu",
    ]


def with_dora(model):
    with_lora(model, target_modules=["q_proj", "up_proj"], use_dora=True).enable_input_require_grads()


def own_forward(model):
    model.model.norm.forward = lambda x: x


CHANGES = {
    "DoRA": (
        with_dora,
        {
            (LAYER, "norm + projections"): "q_proj has an adapter with PEFT's DoraLinearVariant",
            (f"{ATTENTION}.q_proj", "lora"): "q_proj has an adapter with PEFT's DoraLinearVariant",
            (LAYER, "residual + norm + MLP"): "up_proj has an adapter with PEFT's DoraLinearVariant",
            (MLP, "lora"): "up_proj has an adapter with PEFT's DoraLinearVariant",
        },
    ),
    "hooked norm": (hook_on(f"{LAYER}.input_layernorm"), {(LAYER, "norm + projections"): "input_layernorm has a hook"}),
    "hooked head norm": (hook_on(f"{ATTENTION}.k_norm"), {(ATTENTION, "q and k norms + rope"): "k_norm has a hook"}),
    "hooked MLP": (hook_on(MLP), {(LAYER, "residual + norm + MLP"): "the MLP has a hook"}),
    "hooked head": (
        hook_on("lm_head"),
        {("", "fused_linear_cross_entropy"): "a hook on lm_head may read or change the logits"},
    ),
    "own forward": (
        own_forward,
        {("model.norm", "rms_norm"): "kernelize or another tool has given it a forward of its own"},
    ),
    "new module": (
        lambda model: setattr(model.model, "norm", nn.LayerNorm(32, device=model.device)),
        {("model.norm", "norm"): "it was added or changed after the patch"},
    ),
}


@pytest.mark.filterwarnings("ignore:The loss is computed from all the logits")
@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_after_the_patch_is_named(device, change):
    (_, model), inputs, (apply, expected) = pair("qwen3", device), batch(device=device), CHANGES[change]
    step(model, inputs)
    apply(model)
    nodes = our_nodes(model(**inputs).loss)
    assert not_run(model) == expected
    kernels = {kernel for _, kernel in ran(model)}
    assert all((fusion in kernels) == (node in nodes) for fusion, node in NODE_OF_FUSION.items())
    assert ("fused_linear_cross_entropy" in kernels) == ("Precomputed" in nodes)


def test_what_the_patch_left_is_named(device):
    model = build("llama", device, hidden_act="relu")
    liger_kernels.patch(model, rope=False, fused_linear_cross_entropy=False)
    step(model, batch(device=device))
    assert not_run(model) == {
        ("", "fused_linear_cross_entropy"): "fused_linear_cross_entropy is off",
        (ATTENTION, "rope"): "rope is off",
        (MLP, "glu"): "its activation, ReLU, has a hook or no kernel",
        (LAYER, "norm + projections"): "attention is a LlamaAttention, which does not have our kernel",
    }


def test_a_formula_is_no_kernel(launches):
    model = pair("qwen3")[1].double()
    step(model, batch())
    assert not launches and ran(model) == {("model", "skip_padding")}
    assert set(not_run(model).values()) == {"torch.float64 takes PyTorch's formula"}


def test_it_is_the_last_training_step_whatever_ran_since(device):
    (plain, model), inputs = pair("llama", device), batch(device=device)
    assert "not patched" in str(last_step(plain)) and "No step is recorded" in str(last_step(model))
    model.eval()(**inputs)
    assert last_step(model).summary == "The last forward, outside training:"
    assert not_run(model) == {("", "fused_linear_cross_entropy"): "evaluation keeps the logits"}
    step(model.train(), inputs)
    other = copy.deepcopy(model)
    assert not last_step(other).ran
    hook_on(MLP)(other)
    step(other, inputs)
    model.eval()(inputs["input_ids"])
    assert ("", "fused_linear_cross_entropy") in ran(model) and not not_run(model) and not_run(other)
    liger_kernels.patch(model)
    assert not last_step(model).ran


def test_a_tower_that_the_batch_does_not_use(device):
    model, inputs = pair("llava", device)[1], batch("llava", device)
    step(model, inputs)
    assert not not_run(model)
    step(model, batch(device=device))
    assert set(not_run(model).values()) == {"it was not called"}
    assert all("vision_tower" in name for name, _ in not_run(model))


def test_a_failed_step_does_not_swallow_the_next(device):
    model, inputs = pair("llama", device)[1], batch(device=device)
    with pytest.raises(ValueError, match="labels"):
        model(**inputs | {"labels": inputs["labels"][:, 1:]})
    hook_on(MLP)(model)
    step(model, inputs)
    assert (LAYER, "residual + norm + MLP") not in ran(model)


@pytest.mark.slow
def test_compiled_layers_are_not_claimed(device):
    model = pair("llama", device)[1]
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    step(model, batch(device=device))
    assert ran(model) == {("", "fused_linear_cross_entropy"), ("model.norm", "rms_norm")} and not not_run(model)
    assert {LAYER, ATTENTION, MLP} < {part.name for part in last_step(model).compiled}


@pytest.mark.parametrize("model", [None, nn.LayerNorm(4)])
def test_what_is_no_transformers_model_is_refused(model):
    with pytest.raises(TypeError, match=r"^model"):
        last_step(model)


@pytest.mark.parametrize("name", ["llama", "llava"])  # the second takes its switches through **kwargs
def test_a_trainers_config_switches_fuse_layers(device, name):
    model = build(name, device)
    liger_kernels.patching._apply_liger_kernel_to_instance(model, fuse_layers=False)
    step(model, batch(name, device))
    assert set(not_run(model).values()) == {"fuse_layers is off"}


def test_decoding_a_token_leaves_the_prompt_s_report(device):
    model, ids = pair("qwen3", device)[1].eval(), batch(device=device)["input_ids"]
    with torch.no_grad():
        model(ids)
        before = liger_kernels.last_step(model)
        model.model.norm.register_forward_pre_hook(lambda module, inputs: (inputs[0].double(),))
        model.lm_head.double()
        model(ids[:, :1])
        assert liger_kernels.last_step(model) == before
        model(ids)
        assert liger_kernels.last_step(model) != before
