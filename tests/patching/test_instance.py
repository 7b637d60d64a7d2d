"""A patched model is still the model: to torch, to transformers, and to the other tools that change it."""

import copy
import io
import re
import subprocess
import sys

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from transformers.models.qwen3 import modeling_qwen3

import liger_kernels

from ..oracle import as_tuple
from .models import assert_same_gradients, assert_same_step, batch, build, pair, step

KERNELS = {"norm_forward_kernel", "rope_kernel", "glu_kernel"}
UNFUSED = "The loss is computed from all the logits"
FUSES = pytest.mark.filterwarnings(f"error:{UNFUSED}")


def test_unpatch_and_patching_again(device, launches):
    (plain, ours), inputs = pair("qwen3", device), batch(device=device)
    liger_kernels.patch(ours, rope=False)
    ours(**inputs)
    assert KERNELS - set(launches) == {"rope_kernel"}
    liger_kernels.unpatch(ours)
    assert [(type(m), vars(m).keys()) for m in ours.modules()] == [(type(m), vars(m).keys()) for m in plain.modules()]


def test_the_report_names_what_was_left_and_why():
    report = liger_kernels.patch(build("llama", hidden_act="relu"), rope=False)
    assert report.swapped["model.norm"] == "rms_norm"
    assert report.left == {
        "model.layers.0.self_attn": "rope is off",
        "model.layers.0.mlp": "its activation, ReLU, has a hook or no kernel",
    }
    assert "swapped    3 x LlamaRMSNorm: rms_norm" in str(report).splitlines()


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_llama_keeps_its_activation(device, launches, activation):
    assert_same_step(*pair("llama", device, hidden_act=activation)[::-1], batch(device=device))
    assert ("glu_kernel" in launches) == (activation == "gelu")


def test_classes_keep_their_names_and_outputs_are_recorded(device):
    plain, ours = pair("qwen3_moe", device)
    for a, b in zip(ours.modules(), plain.modules(), strict=True):
        assert isinstance(a, type(b)) and repr(type(a)) == repr(type(b))
    assert repr(ours) == repr(plain) and list(ours.state_dict()) == list(plain.state_dict())
    inputs, recorded = batch(device=device), []
    for model in (ours, plain):
        model.set_attn_implementation("eager")
        output = model(**inputs, output_hidden_states=True, output_attentions=True)
        recorded.append((output.hidden_states, output.attentions, output.router_logits, output.aux_loss))
    assert all(recorded[0][:3])
    torch.testing.assert_close(*recorded, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_is_patched_and_has_its_own_weights(device, launches, how):
    plain, ours = pair("phi3", device)  # with older kernels packages, a plain model with their hooks does not pickle
    if how == "pickle":
        torch.save(ours, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(ours)
    liger_kernels.unpatch(ours)
    for parameter in ours.parameters():
        nn.init.zeros_(parameter)
    assert assert_same_step(twin, plain, batch(device=device)).logits is None
    assert KERNELS <= set(launches)


@pytest.mark.parametrize("name", ["gemma2", "qwen2_vl"])
def test_save_pretrained_writes_the_plain_models_files(tmp_path, name):
    files = []
    for i, model in enumerate(pair(name)):
        model.save_pretrained(tmp_path / str(i))
        files.append({path.name: path.read_bytes() for path in (tmp_path / str(i)).iterdir()})
    assert files[0] == files[1] and f'"{type(model).__name__}"'.encode() in files[1]["config.json"]


@pytest.mark.slow
def test_importing_needs_no_transformers():
    code = "import sys; sys.modules['transformers'] = None; import liger_kernels, torch\n"
    code += "assert liger_kernels.patch(torch.nn.LayerNorm(4)).swapped == {'': 'layer_norm'}"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{code}"], check=True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(device, launches, reentrant):
    plain, ours = pair("qwen3", device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(ours, plain, batch(device=device))
    assert launches.count("norm_rope_kernel") == 3


@pytest.mark.parametrize("watched", ["Norm|MLP", "DecoderLayer"])  # the second leaves the layers fused
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(device, name, autocast, watched):
    (plain, ours), inputs = pair(name, device), batch(name, device)
    exact = torch.cat([gradient.flatten() for gradient in step(plain, inputs)[1].values()])
    errors, dtypes = [], []
    for model in (ours, plain):
        dtypes.append(seen := [])
        for module in model.modules():
            if re.search(watched, type(module).__name__):
                module.register_forward_hook(lambda *args, seen=seen: seen.append(as_tuple(args[-1])[0].dtype))
        (model if autocast else model.bfloat16()).zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        seen.append(loss.dtype)
        errors.append((torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]) - exact).norm())
    assert dtypes[0] == dtypes[1] and errors[0] <= 2 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_torch_compile_makes_one_graph(device, launches, name):
    (plain, ours), inputs = pair(name, device), batch(device=device)
    del inputs["attention_mask"]
    torch._dynamo.reset()
    ours.compile(fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    output = assert_same_step(ours, plain, inputs | {"return_token_accuracy": name == "qwen3"})
    assert output.logits is None
    assert {"norm_rope_kernel" if name == "qwen3" else "rope_kernel", "token_kernel"} <= set(launches)
    assert "glu_kernel" not in launches  # the compiler fuses it with its neighbours
    assert name != "qwen3" or output.token_accuracy is not None
    with torch._dynamo.config.patch(error_on_recompile=True):
        step(ours, inputs | {"return_token_accuracy": name == "qwen3"})


LORA = {
    "blocks": {"target_modules": "all-linear"},
    "head": {"target_modules": ["q_proj", "up_proj", "lm_head"]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
}


@FUSES
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("case", LORA)
def test_lora(device, launches, case, patch_first):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **LORA[case])
        model = peft.get_peft_model(model, config)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data.mul_(0.5)  # a saved copy now differs from its original
        return model

    plain, ours = pair("llama", device)
    if not patch_first:
        liger_kernels.unpatch(ours)
    plain, ours, inputs = adapted(plain), adapted(ours), batch(device=device)
    if not patch_first:
        liger_kernels.patching._apply_liger_kernel_to_instance(ours)
    if case == "head":
        with pytest.warns(UserWarning, match=f"{UNFUSED}.*peft"):
            assert_same_step(ours, plain, inputs)
        assert ours.base_model.lm_head.lora_A.default.weight.grad.any()
    else:
        assert assert_same_step(ours, plain, inputs).logits is None
        with ours.disable_adapter(), plain.disable_adapter():
            torch.testing.assert_close(ours(**inputs).loss, plain(**inputs).loss)
    assert KERNELS <= set(launches)


def test_a_base_model(device, launches):
    plain = build("llama", device).model
    ours, ids = copy.deepcopy(plain), batch(device=device)["input_ids"]
    liger_kernels.patching.apply_liger_kernel_to_llama(model=ours)
    torch.testing.assert_close(ours(ids).last_hidden_state, plain(ids).last_hidden_state)
    assert KERNELS <= set(launches)


@FUSES
@pytest.mark.parametrize("patch_first", [True, False])
def test_device_map_with_offload(device, launches, tmp_path, patch_first):
    plain, inputs = build("llama", device), batch(device=device)
    plain.save_pretrained(tmp_path)
    here = "cpu" if device.type == "cpu" else 0
    places = {"model.embed_tokens": here, "model.rotary_emb": here}
    places |= dict.fromkeys(("model.layers", "model.norm", "lm_head"), "disk")
    if patch_first:
        liger_kernels.patching.apply_liger_kernel_to_llama()
    ours = (
        type(plain)
        .from_pretrained(tmp_path, use_kernels=False, device_map=places, offload_folder=tmp_path / "offload")
        .train()
    )
    if not patch_first:
        assert list(liger_kernels.patch(ours).left) == ["model.layers.0"]  # a hook fetches each part's weight
    assert ours.lm_head.weight.is_meta
    (got, got_gradients), (want, want_gradients) = step(ours, inputs), step(plain, inputs)
    torch.testing.assert_close(got.loss, want.loss)
    assert_same_gradients(got_gradients, {"model.embed_tokens.weight": want_gradients["model.embed_tokens.weight"]})
    assert got.logits is None and KERNELS <= set(launches) and ours.lm_head.weight.is_meta

    liger_kernels.unpatch(ours)
    launches.clear()
    torch.testing.assert_close(ours(**inputs).logits, want.logits)
    assert not launches


def test_a_model_that_accelerate_has_prepared(device):
    """As after `Trainer.evaluate()`, which comes before the patch in `Trainer.train()`."""
    AcceleratorState._reset_state(True)
    try:
        model = Accelerator(mixed_precision="bf16", cpu=device.type == "cpu").prepare(build("llama"))
    finally:
        AcceleratorState._reset_state(True)
    inputs, dtypes = batch(device=device), []
    model.model.layers[0].mlp.register_forward_hook(lambda *args: dtypes.append(args[-1].dtype))
    assert not liger_kernels.patch(model).left
    assert model(**inputs).logits is None
    liger_kernels.unpatch(model)
    assert model(**inputs).logits is not None and dtypes == [torch.bfloat16] * 2


@pytest.mark.parametrize("patch_first", [True, False])
def test_kernelize(device, launches, own_hooks, patch_first):
    import kernels

    plain, inputs = build("qwen3", device), batch(device=device)
    ours = copy.deepcopy(plain)
    if patch_first:
        liger_kernels.patch(ours)
    mapping = {
        hook: {device.type: liger_kernels._register.repository_of(hook)}
        for hook in liger_kernels._register.LAYER_OF_HOOK
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(ours, mode=kernels.Mode.TRAINING, device=device.type)
    if not patch_first:
        assert not liger_kernels.patch(ours).left
    assert assert_same_step(ours, plain, inputs).logits is None
    assert (launches.count("norm_forward_kernel"), launches.count("norm_rope_kernel")) == (3, 2)
    liger_kernels.unpatch(ours)
    assert assert_same_step(ours, plain, inputs).logits is not None


@pytest.mark.parametrize("owner", ["RMSNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM", "rotary"])
def test_what_another_tool_replaces_later_takes_effect(device, monkeypatch, owner):
    """As sequence parallelism does with attention."""
    (plain, ours), inputs = pair("qwen3", device), batch(device=device)
    before = plain(**inputs).loss
    where = (
        (modeling_qwen3, "apply_rotary_pos_emb")
        if owner == "rotary"
        else (getattr(modeling_qwen3, f"Qwen3{owner}"), "forward")
    )
    original = getattr(*where)

    def replaced(*args, **kwargs):
        result = original(*args, **kwargs)
        if isinstance(result, transformers.utils.ModelOutput):
            return type(result)(loss=2 * result.loss)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result + 1

    monkeypatch.setattr(*where, replaced)
    assert not torch.isclose(assert_same_step(ours, plain, inputs).loss, before)
