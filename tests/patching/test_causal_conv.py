"""The causal convolution in models, after `patch` and as Hub layers."""

import copy
import importlib
import inspect
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import liger_kernels
from liger_kernels._recognize.convolutions import examine_convolution, examine_update
from liger_kernels._register import ImportedLayer, repository_of
from liger_kernels.patching.modules.causal_conv import ConvSwap
from liger_kernels.patching.subclass import Left

from .models import HYBRID, TEXT, assert_same_gradients, assert_same_step, batch, outcome, step

if not hasattr(transformers.integrations.hub_kernels, "use_kernel_func_from_hub_with_fallback"):
    pytest.skip("this transformers has no causal_conv1d_fn of its own", allow_module_level=True)

import kernels

REFUSES_PACKING = "keep packed" in inspect.getsource(transformers.integrations.hub_kernels)
MAMBA = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
SETTINGS = {
    "qwen3_5_text": TEXT | HYBRID,
    "lfm2": TEXT | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 2, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
}
LENGTHS = (5, 2, 4)


def build(name, device, **changes):
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(SETTINGS[name] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(device).train()


def with_layers(model, **others):
    repositories = {hook: repository_of(hook) for hook in ("causal_conv1d_fn", "causal_conv1d_update")}
    repositories |= {hook: ImportedLayer(layer) for hook, layer in others.items()}
    mapping = {hook: {model.device.type: repository} for hook, repository in repositories.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the hooks without a mapping
        return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=model.device.type)


@pytest.fixture(params=["patch", "layers"])
def convert(request, own_hooks):
    """Gives a copy of a model our convolution."""

    def by_route(plain):
        ours = type(plain)(plain.config).to(plain.device).train(plain.training)  # kernels 0.16 ignores a copy's hooks
        ours.load_state_dict(plain.state_dict())
        liger_kernels.patch(ours) if request.param == "patch" else with_layers(ours)
        return ours

    return by_route


def convolutions(launches):
    return [name for name in launches if name in ("window_kernel", "taps_kernel", "update_kernel")]


def packed(device, **returned):
    """A batch as transformers' collator packs it, and the same sequences as batches of their own."""
    sequences = [torch.randint(3, 60, (length,)).tolist() for length in LENGTHS]
    collated = transformers.DataCollatorWithFlattening(**returned)([{"input_ids": ids} for ids in sequences])
    inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in collated.items()}
    return inputs | {"use_cache": False}, [torch.tensor([ids], device=device) for ids in sequences]


def separate_step(model, sequences):
    """The mean loss over all their labels, and its gradients."""
    model.zero_grad()
    losses = [model(ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in sequences]
    loss = sum(losses) / sum(ids.numel() - 1 for ids in sequences)
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def modeling_of(model):
    return sys.modules[type(model).__module__]


@pytest.mark.slow
def test_every_model_s_convolution_is_recognised():
    paths = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    paths = [path for path in paths if "\ndef causal_conv1d_fn(" in path.read_text(encoding="utf-8")]
    assert len(paths) >= 20
    for path in paths:
        file = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for finding in (examine_convolution(file.causal_conv1d_fn), examine_update(file.causal_conv1d_update)):
            assert finding.formula and "silu" in finding.formula.activations, (path.name, finding)
        own = [cls for cls in vars(file).values() if isinstance(cls, type) and cls.__module__ == file.__name__]
        found = [ConvSwap().recognize(cls) for cls in own if issubclass(cls, torch.nn.Module)]
        assert any(not isinstance(each, Left) for each in found), path.name
        assert all("does not call" in each.reason for each in found if isinstance(each, Left)), (path.name, found)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_step_is_the_plain_model_s(name, convert, device, launches):
    plain, inputs = build(name, device), batch(device=device)
    want, want_gradients = step(plain, inputs)
    assert not launches
    got, got_gradients = step(convert(plain), inputs)
    torch.testing.assert_close(got.loss, want.loss, rtol=1e-5, atol=0)
    assert_same_gradients(got_gradients, want_gradients)
    assert convolutions(launches) == ["window_kernel"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_generation_gives_the_plain_model_s_tokens(name, convert, device, launches):
    plain, prompt = build(name, device).eval(), torch.randint(3, 60, (2, 3), device=device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"min_new_tokens": 4, "max_new_tokens": 4, "attention_mask": torch.ones_like(prompt)}
    want = plain.generate(prompt, **options)
    got = convert(plain).generate(prompt, **options)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert convolutions(launches)[1:] == ["update_kernel"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("returned", ["return_seq_idx", "return_flash_attn_kwargs"])
def test_a_packed_batch_equals_its_sequences(returned, convert, device, launches):
    plain, (inputs, sequences) = build("lfm2", device), packed(device, **{returned: True})
    if returned == "return_flash_attn_kwargs" and not REFUSES_PACKING:
        pytest.skip("this transformers gives LFM2's convolution only seq_idx")
    want, want_gradients = separate_step(plain, sequences)
    got, got_gradients = step(convert(plain), inputs)
    torch.testing.assert_close(got.loss, want, rtol=1e-5, atol=0)
    assert_same_gradients(got_gradients, want_gradients)
    assert convolutions(launches) == ["window_kernel"] * 2


@pytest.mark.parametrize(
    ("shape", "offsets", "seq_idx"),
    [
        ((2, 3), [0, 2, 3, 3, 6], [[0, 0, 1], [2, 2, 2]]),
        ((1, 4), [0, 1, 3], [[0, 0, 1, 1]]),  # after a zero from the cache
        ((1, 6), [0, 2], [[0] * 6]),  # after the cache's four tokens
    ],
)
def test_offsets_number_the_tokens(shape, offsets, seq_idx, device):
    x, weight = torch.randn(*shape, 2, device=device).mT, torch.randn(2, 4, device=device)
    got = liger_kernels.layers.LigerCausalConv1d()(x, weight, cu_seq_lens_q=torch.tensor(offsets).int().to(device))
    assert torch.equal(got, liger_kernels.causal_conv1d(x, weight, seq_idx=torch.tensor(seq_idx, device=device)))


@pytest.mark.skipif(not REFUSES_PACKING, reason="this transformers lets the state pass between sequences")
@pytest.mark.filterwarnings("ignore:liger_kernels runs")
@pytest.mark.parametrize(
    ("name", "offsets", "error"),
    [
        ("qwen3_5_text", False, "gated_delta_rule .* also given cu_seq_lens_q"),
        ("qwen3_5_text", True, "without `flash-linear-attention`"),
        ("mamba2", False, "without `mamba_ssm`"),
    ],
)
def test_packing_stays_an_error_where_the_recurrence_would_leak(name, offsets, error, convert, device):
    if device.type != "cpu" and "without" in error and any(map(importlib.util.find_spec, ("fla", "mamba_ssm"))):
        pytest.skip("a package that keeps them apart is installed")
    inputs, _ = packed(device, return_seq_idx=True, return_flash_attn_kwargs=offsets)
    with pytest.raises(ValueError, match=error):
        convert(build(name, device))(**inputs)


@pytest.mark.skipif(not REFUSES_PACKING, reason="this transformers lets the state pass between sequences")
@pytest.mark.filterwarnings("ignore:liger_kernels runs")
@pytest.mark.parametrize(("keyword", "boundaries"), [("seq_idx", [[0, 1, 1]]), ("cu_seqlens", [0, 1, 3])])
def test_packing_stays_an_error_before_a_scan_without_boundaries(keyword, boundaries, convert, device):
    mixer = convert(build("mamba", device)).backbone.layers[0].mixer
    with pytest.raises(ValueError, match=f"^{keyword} .* selective_scan cannot keep"):
        mixer(torch.randn(1, 3, 16, device=device), **{keyword: torch.tensor(boundaries, device=device)})


@pytest.mark.slow
def test_the_switch_the_report_and_a_pickle(device, launches):
    plain, inputs = build("lfm2", device), batch(device=device)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, causal_conv=False)
    assert_same_step(ours, plain, inputs)
    assert not convolutions(launches) and outcome(ours, "causal_conv") == "causal_conv is off"
    assert "causal_conv" in liger_kernels.patch(ours).swapped["model.layers.0.conv"]
    can_pickle_hooks = Version(kernels.__version__) >= Version("0.17")
    loaded = pickle.loads(pickle.dumps(ours)) if can_pickle_hooks else copy.deepcopy(ours)
    assert_same_step(loaded, plain, inputs)
    assert len(convolutions(launches)) == 2 and outcome(loaded, "causal_conv") == "ran"
    liger_kernels.unpatch(loaded)
    step(loaded, inputs)
    assert len(convolutions(launches)) == 2


def mixer_and_input(device, **changes):
    return build("mamba", device, **changes).backbone.layers[0].mixer.eval(), torch.randn(1, 5, 16, device=device)


@pytest.mark.parametrize("name", ["causal_conv1d_fn", "causal_conv1d_forward"])
def test_a_function_that_is_replaced_later_runs(name, device, monkeypatch, launches):
    mixer, x = mixer_and_input(device)
    if not hasattr(modeling_of(mixer), name):
        pytest.skip(f"this transformers has no {name}")
    ours, plain = copy.deepcopy(mixer), getattr(modeling_of(mixer), name)
    liger_kernels.patch(ours)
    monkeypatch.setattr(modeling_of(mixer), name, lambda *inputs, **named: 2 * plain(*inputs, **named))
    assert torch.equal(ours(x), mixer(x)) and not launches


class OwnState(torch.nn.Module):
    def forward(self, conv1d, hidden_states, cache, layer_idx, activation=None, state_idx=0, **kwargs):
        return hidden_states


@pytest.mark.skipif(not REFUSES_PACKING, reason="this transformers has no causal_conv1d_forward")
def test_a_runtime_s_layer_around_the_convolution_runs(device, launches):
    plain, inputs = build("mamba", device), batch(device=device)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)
    assert_same_step(*(with_layers(model, causal_conv1d_forward=OwnState) for model in (ours, plain)), {**inputs})
    assert not convolutions(launches)
    assert outcome(ours, "causal_conv") == "kernelize has given causal_conv1d_forward a layer"


def test_an_activation_that_the_kernels_lack_is_the_model_s(device, launches):
    plain = build("mamba", device, hidden_act="tanh")
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)
    assert_same_step(ours, plain, batch(device=device))
    assert not convolutions(launches) and "activation, tanh" in outcome(ours, "causal_conv")


CONVOLUTION = """
def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, **kwargs):
    _, channels, tokens = hidden_states.shape
    x = hidden_states.to(weight.dtype)
    y = F.conv1d(x, weight.unsqueeze(1), bias, padding=weight.shape[1] - 1, groups=channels)[:, :, :tokens]
    if activation is not None:
        y = F.silu(y)
    return y.to(hidden_states.dtype)

class Mixer(torch.nn.Module):
    def forward(self, x, weight):
        return causal_conv1d_fn(x, weight, activation="silu")
"""


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("", "", None),
        ("[:, :, :tokens]", "[:, :, -tokens:]", "matches none"),
        ("weight.unsqueeze(1)", "weight.detach().unsqueeze(1)", "matches none"),
        ("return y.to(hidden_states.dtype)", "return y", "another dtype"),
        ("return y.to", "return y.clamp(-99, 99).to", "clamp"),
        ("if activation is not None:", "if activation is not None and tokens < 4096:", "branches"),
        ("return y.to", "return (y * kwargs.get('scale', 1)).to", "further keywords"),
        ("bias=None, activation=None", "activation=None, bias=None", "it takes"),
    ],
)
def test_a_function_is_not_trusted_for_its_name(old, new, reason, device, launches):
    namespace = {"torch": torch, "F": torch.nn.functional, "__name__": "remote"}
    exec(CONVOLUTION.replace(old, new), namespace)
    mixer, inputs = namespace["Mixer"](), (torch.randn(1, 2, 6, device=device), torch.randn(2, 3, device=device))
    want = mixer(*inputs)
    report = liger_kernels.patch(mixer)
    torch.testing.assert_close(mixer(*inputs), want)
    assert bool(launches) == (reason is None)
    assert reason is None or reason in report.left[""]
    if reason is None:  # it would compute SiLU under any other name too
        assert examine_convolution(namespace["causal_conv1d_fn"]).formula.activations == (None, "silu", "swish")


@pytest.mark.skipif(not REFUSES_PACKING, reason="this transformers has no dilation")
def test_a_dilated_convolution_in_another_method(device, launches):
    from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextPLELayer

    layer, x = object.__new__(Qwen4MoeTextPLELayer), torch.randn(1, 12, 4, device=device)
    torch.nn.Module.__init__(layer)  # the rest of it is a large table
    layer.conv1d = torch.nn.Conv1d(4, 4, 4, groups=4, dilation=3, device=device)
    want = layer._short_conv(x, None)
    liger_kernels.patch(layer)
    torch.testing.assert_close(layer._short_conv(x, None), want)
    assert launches == ["window_kernel"]


@pytest.mark.slow
def test_a_mixer_compiles_into_one_graph(convert, device, launches):
    torch.compiler.reset()
    plain, x = build("lfm2", device), torch.randn(2, 5, 32, device=device, requires_grad=True)
    want = plain.model.layers[0].conv(x)
    got = torch.compile(convert(plain).model.layers[0].conv, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in (got, want)))
    assert convolutions(launches) == ["window_kernel"] * 2
