"""A loaded model is as fused as a built one, by `patch` and by `use_kernels=True`."""

import copy
import types

import kernels
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_submodules

import liger_kernels
from liger_kernels._register import ImportedLayer

from ..oracle import recording
from ..patching.models import assert_same_gradients, assert_same_step, batch, outcome, step, with_lora
from ..patching.test_lora import is_fused
from .stock import StockRMSNorm

pytestmark = pytest.mark.filterwarnings("error:The loss is computed from all the logits")
CAN_RESET = hasattr(transformers.PreTrainedModel, "reset_kernels")


def launched(model, inputs):
    with recording() as names:
        model.train()(**inputs).loss.backward()
    return names


def patched_copy(plain, **switches):
    built = copy.deepcopy(plain)
    liger_kernels.patch(built, **switches)
    return built


def load_then_patch(load):
    model = load()
    assert model.model.norm.forward.__func__ is StockRMSNorm.forward
    assert not liger_kernels.patch(model).left
    return model


def patch_then_kernelize(load):
    model = load(use_kernels=False)
    liger_kernels.patch(model)
    model.set_use_kernels(True)
    return model


def apply_then_load(load):
    liger_kernels.patching.apply_liger_kernel_to_qwen3()
    return load()


def register_then_load(load):
    liger_kernels.register_layers()
    return load()


def register_then_switch_on(load):
    liger_kernels.register_layers()
    model = load(use_kernels=False)
    model.use_kernels = True
    return model


@pytest.mark.parametrize(
    "route", [load_then_patch, patch_then_kernelize, apply_then_load, register_then_load, register_then_switch_on]
)
def test_every_route_launches_what_a_built_model_does_in_every_mode(device, saved, route):
    (plain, load), inputs = saved(), batch(device=device)
    want = launched(patched_copy(plain), inputs)
    model = route(load)
    for _ in range(2):
        assert launched(model, inputs) == want
        has_logits = route in (register_then_load, register_then_switch_on)
        assert [part.kernel for part in liger_kernels.last_step(model).not_run] == ["skip_padding"] * has_logits
        model.eval()
    assert_same_step(model.train(), plain, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("route", [load_then_patch, apply_then_load, register_then_load])
def test_lora_is_fused_by_every_route(device, saved, route):
    plain, load = saved()
    ours = with_lora(route(load)).eval().train()
    assert_same_step(ours, with_lora(plain), batch(device=device))
    assert is_fused(ours) and outcome(ours, "lora") == "ran"


def test_register_layers_has_patchs_switches_for_the_layers(device, saved):
    plain, load = saved()
    liger_kernels.register_layers(skip_padding=True, replay=True)
    model, inputs = load().train(), batch(device=device)
    logits = assert_same_step(model, plain, inputs).logits
    torch.testing.assert_close(logits, plain(**inputs).logits * inputs["attention_mask"][..., None], atol=1e-4, rtol=0)
    assert outcome(model, "skip_padding") == "ran" and outcome(model, "replay") is not None
    with pytest.raises(ValueError, match=r"^replay needs the patch"):
        liger_kernels.register_layers(hooks_only=True, replay=True)
    with pytest.raises(TypeError, match=r"^skip_padding"):
        liger_kernels.register_layers(skip_padding=1)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "qwen2_5_vl"])
def test_use_kernels_gives_all_that_patch_gives(device, saved, name):
    (plain, load), inputs = saved(name, experts="grouped_mm" if "moe" in name else "eager"), batch(name, device)
    inputs["attention_mask"].fill_(1)  # with readable logits the padding would stay
    model, built = register_then_load(load).train(), patched_copy(plain)
    assert launched(model, inputs) == launched(built, inputs)
    assert liger_kernels.last_step(model) == liger_kernels.last_step(built)
    ran = {part.kernel for part in liger_kernels.last_step(model).ran}
    assert {"fused_linear_cross_entropy", "norm + projections", "routing" if "moe" in name else "glu"} <= ran
    torch.testing.assert_close(assert_same_step(model, plain, inputs).logits, plain(**inputs).logits, atol=1e-4, rtol=0)


def test_a_bare_row_of_labels_for_a_batch_of_one(device, saved):
    plain, load = saved()
    tokens = batch(device=device)["input_ids"][:1]
    assert_same_step(register_then_load(load).train(), plain, {"input_ids": tokens, "labels": tokens[0]})


def test_hooks_only(device, saved):
    (_, load), inputs = saved(), batch(device=device)
    liger_kernels.register_layers()
    liger_kernels.register_layers(hooks_only=True)
    assert set(launched(load(), inputs)) & {"rope_kernel", "glu_kernel", "token_kernel"} == {"rope_kernel"}
    with pytest.raises(TypeError, match=r"^hooks_only"):
        liger_kernels.register_layers(hooks_only="yes")


def test_a_model_without_kernels_stays_plain(device, saved):
    plain, load = saved()
    liger_kernels.register_layers()
    assert [type(module) for module in load(use_kernels=False).modules()] == [type(m) for m in plain.modules()]


def test_loading_one_model_with_kernels_changes_no_value_of_another(device, saved):
    """kernels 0.16 has one rotary hook for a whole family, so there the other model gets that layer and no other."""
    (plain, load), inputs = saved(), batch(device=device)
    before = step(plain, inputs)[1]
    loaded = register_then_load(load)
    hooks = [next(iter(model.model.layers[0].self_attn._kernel_funcs.values())) for model in (plain, loaded)]
    with recording() as names:
        assert_same_gradients(step(plain, inputs)[1], before)
    assert set(names) == ({"rope_kernel"} if hooks[0] is hooks[1] else set())


def test_a_model_that_is_no_language_model_of_ours_stays_plain(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    plain = transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes))
    plain.save_pretrained(tmp_path)
    liger_kernels.register_layers()
    loaded = transformers.BertModel.from_pretrained(tmp_path, use_kernels=True)
    assert [type(module) for module in loaded.modules()] == [type(module) for module in plain.modules()]


def test_the_users_own_patch_and_unpatch_outlast_a_change_of_mode(device, saved):
    (plain, load), inputs = saved(), batch(device=device)
    model = register_then_load(load)
    liger_kernels.patch(model, fuse_layers=False)
    assert launched(model, inputs) == launched(patched_copy(plain, fuse_layers=False), inputs)
    assert model(**inputs).logits is None
    liger_kernels.unpatch(model)
    assert "token_kernel" not in launched(model.eval(), inputs)


def test_a_kernel_config_is_the_users_own_choice(device, saved):
    _, load = saved()
    liger_kernels.register_layers()
    model = load(use_kernels=False)
    model.kernel_config = transformers.KernelConfig(kernel_mapping={})
    model.use_kernels = True
    assert set(launched(model, batch(device=device))) & {"rope_kernel", "token_kernel"} == {"rope_kernel"}


@pytest.mark.skipif(not CAN_RESET, reason="this transformers cannot turn kernels off")
def test_turning_kernels_off_undoes_only_what_turning_them_on_did(device, saved):
    (_, load), inputs = saved(), batch(device=device)
    model = register_then_load(load)
    model.use_kernels = False
    assert not launched(model, inputs)
    model.use_kernels = True
    assert "token_kernel" in launched(model, inputs)
    liger_kernels.patch(model)
    model.use_kernels = False
    assert "token_kernel" in launched(model, inputs)


def test_with_rms_norm_off_the_hubs_layer_stays(saved):
    model = saved()[1]()
    liger_kernels.patch(model, rms_norm=False)
    assert model.train().model.norm.forward.__func__ is StockRMSNorm.forward


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_forward_that_is_no_hub_layer_stays(device, saved, patch_first):
    (plain, load), inputs = saved(), batch(device=device)
    model = load().train()
    if patch_first:
        liger_kernels.patch(model)
    for each in (model, plain):
        each.model.norm.forward = types.MethodType(lambda self, x: self.weight * x, each.model.norm)
    if not patch_first:
        assert "forward of its own" in liger_kernels.patch(model).left["model.norm"]
    assert_same_step(model, plain, inputs)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(("layer", "stays"), [("LigerTiledSwiGLUMLP", True), ("LigerSwiGLUMLP", False)])
def test_a_tiled_mlp_stays_and_a_plain_one_is_fused(device, saved, monkeypatch, layer, stays, patch_first):
    model = saved()[0]
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("HookedMLP", (type(mlp),), {"kernel_layer_name": "SwiGLUMLP"})
    kernels.register_kernel_mapping({"SwiGLUMLP": {device.type: ImportedLayer(getattr(liger_kernels.layers, layer))}})
    if patch_first:
        liger_kernels.patch(model)
    kernels.kernelize(mlp, mode=kernels.Mode.TRAINING, device=device.type)
    if not patch_first:
        liger_kernels.patch(model)
    assert ("forward" in vars(mlp)) == stays


@pytest.mark.parametrize("route", [load_then_patch, register_then_load])
def test_accelerates_hooks_come_and_go(device, saved, route):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    (plain, load), inputs = saved(), batch(device=device)

    def load_with_a_hook():
        model = load()
        add_hook_to_module(model.model.norm, AlignDevicesHook(device))
        return model

    model = load_with_a_hook() if route is load_then_patch else route(load_with_a_hook)
    liger_kernels.patch(model)
    want = launched(patched_copy(plain), inputs)
    assert launched(model, inputs) == want
    remove_hook_from_submodules(model)
    assert launched(model, inputs) == want


@pytest.mark.parametrize("use_kernels", [False, True])
def test_a_model_loaded_through_a_patched_one_s_class_starts_afresh(device, saved, use_kernels):
    (plain, load), inputs = saved(), batch(device=device)
    liger_kernels.register_layers()
    first = load()
    second = first.from_pretrained(first.name_or_path, use_kernels=use_kernels, device_map=device)
    assert launched(second, inputs) == launched(first if use_kernels else plain, inputs)


def test_the_report_says_when_a_layer_runs_for_a_switch_that_is_off(device, saved):
    liger_kernels.register_layers()
    model = saved()[1]()
    liger_kernels.patch(model, rope=False, rms_norm=False)
    assert {"rope_kernel", "norm_forward_kernel"} <= set(launched(model.eval(), batch(device=device)))
    reasons = {part.reason for part in liger_kernels.last_step(model).not_run if part.kernel in ("rope", "norm")}
    assert len(reasons) == 2 and all("a layer from kernelize" in reason for reason in reasons)
