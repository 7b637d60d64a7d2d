"""Each family against its plain model."""

import copy
import inspect
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import liger_kernels
from liger_kernels import patching
from liger_kernels.patching.families import FAMILIES

from .models import MODELS, VISION_MODELS, assert_same_step, batch, build, config_of, pair

# The ends of the names of the classes that may be left. Everything else that the walk finds must be swapped.
MAY_STAY = (
    *("Experts", "NaiveMoe", "VisionPatchMerger", "FalconH1MLP"),
    *("NemotronLayerNorm1P", "NemotronMLP"),
    *("DeepseekV4DecoderLayer", "NemotronDecoderLayer"),
)
EVERYDAY = ("llama", "qwen3", "gemma2", "qwen3_moe", "qwen2_5_vl")
FORWARD_KERNELS = {"rms_norm": "norm_forward_kernel", "layer_norm": "norm_forward_kernel", "glu": "glu_kernel"}
FORWARD_KERNELS |= {"rope": "rope_kernel", "relu_squared": "glu_kernel"}


@pytest.mark.filterwarnings("error:The loss is computed from all the logits")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EVERYDAY else pytest.mark.slow) for name in MODELS]
)
def test_loss_and_every_gradient(device, launches, name):
    plain, inputs = build(name, device), batch(name, device)
    ours = copy.deepcopy(plain)
    report = liger_kernels.patch(ours)
    assert not [each for each in report.left if not report.classes[each].endswith(MAY_STAY)], str(report)
    assert report.swapped[""] == "fused_linear_cross_entropy"

    assert_same_step(ours, plain, inputs)
    assert ("norm_rope_kernel" in launches) == any("with q_" in note for note in report.swapped.values())

    ran, idle, starts = Counter(), set(), {}  # with these hooks every module runs by itself
    switches = {path: note.partition(",")[0] for path, note in report.swapped.items()}
    for path, switch in switches.items():
        if switch in FORWARD_KERNELS:

            def after(module, *_, path=path, switch=switch):
                ran[switch] += 1
                if FORWARD_KERNELS[switch] not in launches[starts[module] :]:
                    idle.add(path)

            ours.get_submodule(path).register_forward_pre_hook(lambda module, _: starts.update({module: len(launches)}))
            ours.get_submodule(path).register_forward_hook(after)

    output = assert_same_step(ours, plain, inputs)
    assert output.logits is None
    assert not idle and set(ran) == set(switches.values()) & set(FORWARD_KERNELS)
    assert [kernel for kernel in launches if "token" in kernel]
    if name in VISION_MODELS:
        assert any(p.grad.any() for n, p in ours.named_parameters() if "vis" in n and p.grad is not None)


@pytest.mark.parametrize("experts", [None, "batched_mm"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v2", "qwen3_vl_moe"])
def test_routed_experts(device, launches, name, experts):
    plain = build(name, device, experts)
    ours = copy.deepcopy(plain)
    report = liger_kernels.patch(ours)
    assert_same_step(ours, plain, batch(name, device))
    layers = "model.language_model.layers" if name == "qwen3_vl_moe" else "model.layers"
    note = report.swapped.get(f"{layers}.0.mlp.experts")
    assert note == ("glu, with routing" if experts is None else None if name == "gpt_oss" else "glu")
    assert ("expert_gate_kernel" in launches) == (experts is None)
    assert "glu_kernel" in launches or note != "glu"


def test_relu_squared(device):
    for on in (True, False):
        report = patching.apply_liger_kernel_to_nemotron(relu_squared=on, model=build("nemotron", device))
        assert ("relu_squared" in report.swapped.values()) == on


def test_every_family_has_a_model():
    assert set(FAMILIES) <= {*MODELS, *(name.removesuffix("_text") for name in MODELS)}


@pytest.mark.parametrize("name", ["llama", "gemma3", "paligemma", "qwen3_vl", "llama4", "granite"])
def test_shift_labels_and_num_items_in_batch(device, name):
    """Also where transformers 5.5 ignores them."""
    (plain, ours), inputs = pair(name, device), batch(name, device)
    targets = torch.randint_like(inputs.pop("labels"), 3, 60)
    logits = plain(**inputs).logits
    want = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / 7
    with torch.no_grad():
        got = ours(**inputs, shift_labels=targets, num_items_in_batch=torch.tensor(7))
    torch.testing.assert_close(got.loss, want)
    assert got.logits is None


@pytest.mark.parametrize("name", ["gemma2", "granite", "gemma3", "llama4", "mllama", "mixtral"])
def test_evaluation_gives_the_plain_logits(device, name):
    (plain, ours), inputs = pair(name, device), batch(name, device)
    with torch.no_grad():
        got, want = ours.eval()(**inputs), plain.eval()(**inputs)
    assert type(got) is type(want) and got.keys() == want.keys()
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits), rtol=1e-4, atol=1e-4)


def test_a_rotation_that_reorders_channels(device, launches):
    plain = build("deepseek_v3", device, rope_interleave=True)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, fuse_layers=False)
    assert_same_step(ours, plain, batch(device=device))
    assert "rope_kernel" in launches


@pytest.mark.parametrize(
    ("family", "signature"),
    [
        ("llama", "rope=1 cross_entropy=0 fused_linear_cross_entropy=1 rms_norm=1 swiglu=1 model"),
        ("granite", "rope=1 cross_entropy=1 fused_linear_cross_entropy=0 rms_norm=1 swiglu=1 model"),
        ("gemma3", "rope=1 cross_entropy=0 fused_linear_cross_entropy=1 layer_norm=1 rms_norm=1 geglu=1 model"),
        ("llama4", "rope=1 cross_entropy=0 fused_linear_cross_entropy=1 rms_norm=1 swiglu=1 model layer_norm=1"),
        ("llava", "cross_entropy=0 fused_linear_cross_entropy=1 model kwargs"),
    ],
)
def test_signatures_are_ligers(family, signature):
    parameters = inspect.signature(getattr(patching, f"apply_liger_kernel_to_{family}")).parameters.values()
    ligers = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    assert [f"{p.name}={p.default:d}" if isinstance(p.default, bool) else p.name for p in ligers] == signature.split()
    ours = ["causal_conv", "hyper_connections", "fuse_layers", "log_probs", "skip_padding", "replay"]
    assert [p.name for p in parameters if p not in ligers] == ours


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "gemma3", "llama4"])
def test_applying_before_the_model_is_built(device, launches, tmp_path, name):
    plain = build(name, device)
    plain.save_pretrained(tmp_path)
    patching.MODEL_TYPE_TO_APPLY_LIGER_FN[name]()
    ours = type(plain).from_pretrained(tmp_path, use_kernels=False, experts_implementation="eager").to(device).train()
    assert assert_same_step(ours, plain, batch(name, device)).logits is None
    assert {"norm_forward_kernel", "norm_rope_kernel" if name == "gemma3" else "rope_kernel", "glu_kernel"} <= set(
        launches
    )

    launches.clear()
    other = build("mistral", device)
    patching.stop_patching_new_models()
    for model, inputs in (
        (plain, batch(name, device)),
        (build(name, device), batch(name, device)),
        (other, batch(device=device)),
    ):
        assert model(**inputs).logits is not None
    assert not launches


def test_the_auto_class_patches_only_what_it_returns(device, launches, tmp_path):
    plain, inputs = build("qwen3", device), batch(device=device)
    plain.save_pretrained(tmp_path)
    ours = (
        patching.AutoLigerKernelForCausalLM.from_pretrained(tmp_path, use_kernels=False, rope=False, geglu=True)
        .to(device)
        .train()
    )
    assert assert_same_step(ours, plain, inputs).logits is None
    assert "glu_kernel" in launches and not [kernel for kernel in launches if "rope" in kernel]
    assert patching.AutoLigerKernelForCausalLM.from_config(config_of("qwen3")).to(device)(**inputs).logits is None
    assert build("qwen3", device)(**inputs).logits is not None


@pytest.mark.parametrize("switch", ["rope", "rms_norm", "layer_norm", "geglu", "fused_linear_cross_entropy"])
def test_each_switch_takes_effect(switch):
    off = dict.fromkeys(("rope", "rms_norm", "layer_norm", "geglu", "fused_linear_cross_entropy"), False)
    report = patching.apply_liger_kernel_to_gemma3(**off | {switch: True}, model=build("gemma3"))
    kernels = {note for note in report.swapped.values() if not note.startswith("fuse_layers")}
    assert kernels == {switch.replace("geglu", "glu")}
    layers = [name for name in report.swapped if report.classes[name].endswith("Layer")]
    assert bool(layers) == switch.endswith("norm")
    assert len({reason for reason in report.left.values() if reason.endswith("is off")}) == 4


def test_bad_arguments():
    model = build("llama")
    with pytest.raises(ValueError, match="cross_entropy and fused_linear_cross_entropy"):
        patching.apply_liger_kernel_to_llama(cross_entropy=True)
    with pytest.raises(TypeError, match=r"^swiglu must be True or False"):
        patching.apply_liger_kernel_to_llama(swiglu="no", model=model)
    with pytest.raises(TypeError, match=r"^rope must be True or False"):
        patching.apply_liger_kernel_to_llama(model)
    with pytest.raises(TypeError, match="'ropes'"):
        patching.apply_liger_kernel_to_llava(ropes=True)
    with pytest.raises(TypeError, match=r"^model must be"):
        liger_kernels.patch("llama")
    with pytest.warns(UserWarning, match="'ropes'"):
        patching._apply_liger_kernel_to_instance(model, ropes=False)
