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
from ..patching.models import assert_same_step, batch, build, outcome, pair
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


@pytest.mark.slow
def test_a_layer_whose_code_is_reloaded_in_place(device, monkeypatch, tmp_path):
    text = """
def forward(self, hidden_states, **named):
    hidden_states = hidden_states + 0.5 * self.self_attn(self.input_layernorm(hidden_states), **named)[0]
    return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))
"""
    forward, plain, inputs = function_of(tmp_path, text), build("llama", device), batch(device=device)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)
    early, late = copy.deepcopy(plain), copy.deepcopy(plain)
    assert "model.layers.0" in patch(early).swapped
    assert_same_step(early, plain, inputs)
    reloaded = function_of(tmp_path, text.replace("0.5 * ", ""))
    patch(after_edit := copy.deepcopy(plain))
    assert_same_step(after_edit, plain, inputs)
    forward.__code__ = reloaded.__code__
    assert "model.layers.0" in patch(late).swapped
    for model in early, late:
        assert_same_step(model, plain, inputs)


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
