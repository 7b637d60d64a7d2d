"""What was recognised is what runs, whatever is replaced afterwards, in a patched model and under the Hub's layers."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import activations
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

from liger_kernels import layers, patch
from liger_kernels._recognize.premises import premises_of

from ..layers.test_hooked_classes import kernelized
from ..patching.models import assert_same_step, batch, build, lora_pair, outcome, pair
from .test_data_flow import function_of

pytestmark = pytest.mark.filterwarnings("ignore:liger_kernels")

NORM = """
def doubled(x):
    return 2 * x

def unchanged(x):
    return x

def with_factor():
    factor = 1.0
    return lambda x: factor * x

def by_default(x, factor=1.0, *, other=1.0):
    return factor * other * x

def outer(x):
    return inner(x)

def of_partial(x, factor):
    return factor * x

inner, closure, bound = unchanged, with_factor(), functools.partial(of_partial, factor=1.0)
FACTOR, TABLE, ROW, TENSOR, settings = 1.0, {"factor": 1.0}, [1.0], torch.ones(()), types.SimpleNamespace(factor=1.0)
library = types.ModuleType("library")
library.helper = unchanged

class Parent(nn.Module):
    def inherited(self, x):
        return x

class Norm(Parent):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(16)), 1e-6

    def normed(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        y = bound(by_default(closure(outer(library.helper(self.inherited(self.normed(x.float())))))))
        return self.weight * (y * FACTOR * TABLE["factor"] * ROW[0] * TENSOR * settings.factor).to(x.dtype)
"""
CHANGES = [
    "inner = doubled",
    "library.helper = doubled",
    "outer.__code__ = doubled.__code__",
    "closure.__closure__[0].cell_contents = 2.0",
    "by_default.__defaults__ = (2.0,)",
    "by_default.__kwdefaults__['other'] = 2.0",
    "bound.keywords['factor'] = 2.0",
    "FACTOR = 2.0",
    "TABLE['factor'] = 2.0",
    "ROW[0] = 2.0",
    "TENSOR.mul_(2)",
    "settings.factor = 2.0",
    "Norm.normed = lambda self, x: x",
    "Parent.inherited = lambda self, x: 2 * x",
    "Norm.inherited = lambda self, x: 2 * x",
    "Norm.forward.__code__ = (lambda self, x: x * self.weight).__code__",
    "for each in modules: each.normed = doubled",
]


def norms(text=NORM):
    exec(text, file := {"torch": torch, "nn": nn, "functools": functools, "types": types})
    return file


@pytest.fixture(params=["patch", "Hub layer"])
def speed_up(request, device):
    def patched(module):
        patch(module)
        return module

    return patched if request.param == "patch" else lambda module: kernelized(module, layers.LigerRMSNorm, device)


@pytest.mark.parametrize("change", CHANGES)
def test_a_norm_follows_a_change_of_whatever_it_reaches(device, launches, speed_up, change):
    file, x = norms(), torch.randn(3, 16, device=device)
    plain = file["Norm"]().to(device)
    early, late, before = speed_up(copy.deepcopy(plain)), copy.deepcopy(plain), plain(x)
    torch.testing.assert_close(early(x), before)
    assert launches == ["norm_forward_kernel"]
    file["modules"] = plain, early, late
    exec(change, file)
    assert not torch.allclose(plain(x), before)
    for module in early, speed_up(late):
        torch.testing.assert_close(module(x), plain(x))


def test_a_change_that_keeps_the_formula_is_recognised_anew(device, launches, speed_up):
    file, x = norms(), torch.randn(3, 16, device=device)
    speed_up(file["Norm"]().to(device))(x)
    file["inner"] = lambda x: x + 0
    speed_up(file["Norm"]().to(device))(x)
    assert launches == ["norm_forward_kernel"] * 2


@pytest.mark.parametrize(
    "helper",
    [
        "library.helper = lambda x: x if x.shape[0] < 99 else -x",
        "bound = functools.partial(lambda x: x if x.shape[0] < 99 else -x)",
        "inner = functools.wraps(torch.nn.functional.relu)(lambda x: x if x.shape[0] < 99 else -x)",
    ],
)
def test_no_helper_hides_a_special_case(device, speed_up, helper):
    plain, x = norms(NORM + helper)["Norm"]().to(device), torch.randn(100, 16, device=device)
    torch.testing.assert_close(speed_up(copy.deepcopy(plain))(x), plain(x))


def test_a_constant_beside_eps(device, speed_up):
    norm = norms(NORM.replace("self.eps)", "self.eps + 1e-6)"))["Norm"]().to(device)
    nn.init.ones_(norm.weight)
    assert speed_up(norm)(torch.full((1, 16), 1e-3, device=device))[0, 0].item() == pytest.approx(3**-0.5)


@pytest.mark.slow
def test_a_rotary_helper_that_is_replaced(device, monkeypatch):
    (plain, early), inputs, half = pair("llama", device), batch(device=device), modeling_llama.rotate_half
    with monkeypatch.context() as changed:
        changed.setattr(modeling_llama, "rotate_half", lambda x: -half(x))
        patch(late := copy.deepcopy(plain))
        for model in early, late:
            assert_same_step(model, plain, inputs)
        assert "has been replaced" in outcome(early, "rope") and outcome(late, "rope") == "ran"
    for model in early, late:
        assert_same_step(model, plain, inputs)
    assert outcome(early, "rope") == "ran"


def halved(function):
    return functools.wraps(function)(lambda *inputs, **named: function(*inputs, **named) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        ("llama", F, "silu"),
        ("llama", type(activations.ACT2FN["silu"]), "forward"),
        ("qwen3_next", type(activations.ACT2FN["silu"]), "forward"),
        ("llama", torch, "rsqrt"),
        ("llama", F, "cross_entropy"),
        ("llama", loss_utils, "fixed_cross_entropy"),
        ("nemotron", F, "relu"),
        ("smolvlm", F, "layer_norm"),
    ],
)
def test_what_is_known_by_name_and_then_replaced(device, monkeypatch, name, owner, attribute):
    (plain, early), inputs = pair(name, device), batch(name, device)
    monkeypatch.setattr(owner, attribute, halved(getattr(owner, attribute)))
    patch(late := copy.deepcopy(plain))
    for model in early, late:
        assert_same_step(model, plain, inputs)


@pytest.mark.parametrize("key", ["silu", "sigmoid", "gelu", "gelu_new"])
def test_an_activation_that_a_gated_norm_looks_up(device, launches, monkeypatch, key):
    plain = build("qwen3_next", device).model.layers[0].linear_attn.norm
    if not hasattr(plain, "activation"):
        pytest.skip("this transformers has SiLU written into the norm")
    plain.activation, inputs = key, torch.randn(2, 3, 8, device=device)
    early, late, with_layer = (copy.deepcopy(plain) for _ in range(3))
    patch(early)
    with_layer.forward = types.MethodType(layers.LigerRMSNormGated.forward, with_layer)
    for norm in early, with_layer:
        torch.testing.assert_close(norm(*inputs), plain(*inputs))
    assert launches == ["norm_forward_kernel"] * 2
    monkeypatch.setattr(cls := type(activations.ACT2FN[key]), "forward", halved(cls.forward))
    patch(late)
    for norm in early, late, with_layer:
        torch.testing.assert_close(norm(*inputs), plain(*inputs))


@pytest.mark.parametrize("key", ["gelu", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh"])
def test_a_gelu_that_holds_another_function(device, launches, key):
    plain, ours = (model.model.layers[0].mlp for model in pair("llama", device, hidden_act=key))
    x = torch.randn(3, 32, device=device)
    torch.testing.assert_close(ours(x), plain(x))
    assert launches == ["glu_kernel"]
    layer, with_layer = layers.LigerGELUTanh if "tanh" in key else layers.LigerGELU, copy.deepcopy(plain)
    with_layer.act_fn.forward = types.MethodType(layer.forward, with_layer.act_fn)
    for other in F.relu, functools.partial(F.gelu, approximate="none" if "tanh" in key else "tanh"):
        plain.act_fn.act = ours.act_fn.act = with_layer.act_fn.act = other
        for mlp in ours, with_layer:
            torch.testing.assert_close(mlp(x), plain(x), rtol=0, atol=0)


def test_a_call_of_linear_layers_that_another_tool_replaces(device, monkeypatch):
    plain, ours = (model.model.layers[0].mlp for model in pair("llama", device))
    monkeypatch.setattr(nn.Linear, "__call__", halved(nn.Linear.__call__))
    x = torch.randn(3, 32, device=device)
    torch.testing.assert_close(ours(x), plain(x))


def test_a_dropout_that_another_tool_keeps_on(device, monkeypatch):
    plain, ours = (model.eval() for model in lora_pair("llama", device, lora_dropout=0.5, target_modules=["up_proj"]))
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: x * (torch.arange(x.shape[-1], device=device) % 2))
    assert_same_step(ours, plain, batch(device=device))


@pytest.mark.parametrize("with_scale", [True, False])
def test_a_switch_that_is_flipped_after_patching(device, launches, with_scale):
    text = (
        NORM
        + """
class Switched(Norm):
    def forward(self, x):
        y = self.normed(x.float())
        if self.with_scale:
            y = y * self.weight
        return y.to(x.dtype)
"""
    )
    plain, x = norms(text)["Switched"]().to(device), torch.randn(3, 16, device=device)
    plain.with_scale = with_scale
    patch(ours := copy.deepcopy(plain))
    for value in with_scale, not with_scale, with_scale:
        plain.with_scale = ours.with_scale = value
        torch.testing.assert_close(ours(x), plain(x))
    assert launches == ["norm_forward_kernel"] * 3


@pytest.mark.parametrize("in_subclass", [False, True])
def test_a_helper_that_is_replaced_through_the_patched_class(device, in_subclass):
    plain, x = norms()["Norm"]().to(device), torch.randn(3, 16, device=device)
    patch(ours := copy.deepcopy(plain))
    for norm in ours, plain:
        if in_subclass:
            norm.__class__ = type("Own", (type(norm),), {})
        type(norm).normed = lambda self, x: x
        torch.testing.assert_close(norm(x), plain.weight * x)


@pytest.mark.parametrize(
    "variance",
    [
        "x[..., :64].square().mean(-1, keepdim=True)",
        "x[..., -64:].square().mean(-1, keepdim=True)",
        "x.split(64, -1)[0].square().mean(-1, keepdim=True)",
        "x.square().sum(-1, keepdim=True) / min(x.shape[-1], 64)",
    ],
)
def test_a_size_that_no_probe_reaches(device, speed_up, variance):
    plain = norms(NORM.replace("x.square().mean(-1, keepdim=True)", variance))["Norm"]()
    plain.weight, x = nn.Parameter(torch.randn(128, device=device)), torch.randn(3, 128, device=device)
    torch.testing.assert_close(speed_up(copy.deepcopy(plain))(x), plain(x))


HALF_OF_ATTENTION = """
def forward(self, hidden_states, **named):
    hidden_states = hidden_states + 0.5 * self.self_attn(self.input_layernorm(hidden_states), **named)[0]
    return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))
"""


@pytest.mark.slow
def test_a_layer_whose_code_is_reloaded_in_place(device, monkeypatch, tmp_path):
    forward, plain, inputs = function_of(tmp_path, HALF_OF_ATTENTION), build("llama", device), batch(device=device)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)
    early, late = copy.deepcopy(plain), copy.deepcopy(plain)
    assert "model.layers.0" in patch(early).swapped
    assert_same_step(early, plain, inputs)
    reloaded = function_of(tmp_path, HALF_OF_ATTENTION.replace("0.5 * ", ""))
    patch(after_edit := copy.deepcopy(plain))
    assert_same_step(after_edit, plain, inputs)
    forward.__code__ = reloaded.__code__
    assert "model.layers.0" in patch(late).swapped
    for model in early, late:
        assert_same_step(model, plain, inputs)


@pytest.mark.slow
def test_a_layer_whose_file_is_edited_before_the_first_patch(device, monkeypatch, tmp_path):
    forward, plain = function_of(tmp_path, HALF_OF_ATTENTION), build("llama", device)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)
    function_of(tmp_path, HALF_OF_ATTENTION.replace("0.5 * ", ""))
    ours = copy.deepcopy(plain)
    assert "no source" in patch(ours).left["model.layers.0"]
    assert_same_step(ours, plain, batch(device=device))


@pytest.mark.slow
def test_a_compiled_norm_follows_its_helper(device):
    file, x = norms(), torch.randn(3, 16, device=device)
    plain = file["Norm"]().to(device)
    ours = copy.deepcopy(plain)
    assert patch(ours).swapped
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for name in "unchanged", "doubled":
        file["inner"] = file[name]
        torch.testing.assert_close(compiled(x), plain(x))


class OnlyForInstances:
    """As Triton's settings are."""

    def __get__(self, instance, owner):
        return vars(instance).get("value", 1.0)


def test_a_descriptor_is_not_run_and_its_replacement_is_noticed():
    class Knobs:
        factor = OnlyForInstances()

    knobs = Knobs()
    premises = premises_of(lambda x: x * knobs.factor)
    assert premises.hold()
    Knobs.factor = OnlyForInstances()
    assert not premises.hold()
