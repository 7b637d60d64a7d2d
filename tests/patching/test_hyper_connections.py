"""Hyper-connections in transformers' models, against the plain ones."""

import copy
import importlib.util
import inspect
import io
import sys

import pytest
import torch
import transformers

import liger_kernels
from liger_kernels.patching.modules.hyper_connections import MIXING, SWITCH

from ..oracle import assert_accurate
from ..sweep import tiny
from .models import assert_same_step, batch, checkpointed, hook_on, outcome, with_lora

FAMILIES = ["deepseek_v4", "glm5_next", "hy_v4"]
OTHERS_OFF = dict.fromkeys(("rope", "rms_norm", "layer_norm", "glu", "fused_linear_cross_entropy"), False)
LAYER = "model.layers.0"


def build(name, device):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    model = tiny.build(name, device=device)
    for module in model.modules():
        if hasattr(module, "hc_sinkhorn_iters"):
            module.hc_sinkhorn_iters = 3  # for the interpreter's sake
    return model


def pair(name, device, **switches):
    plain = build(name, device)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, **switches)
    return plain, ours


def short_batch(device):
    return {name: value[:, -4:] if torch.is_tensor(value) else value for name, value in batch(device=device).items()}


def assert_ran(model):
    assert outcome(model, SWITCH) == outcome(model, MIXING) == "ran"


def count(model, *endings):
    return sum(name.endswith(endings) for name, _ in model.named_modules())


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "hy_v4_vl"])
def test_loss_and_every_gradient(device, launches, name):
    plain, ours = pair(name, device)
    assert_same_step(ours, plain, batch(device=device))
    assert_ran(ours)
    around_layers = count(ours, "attn_hc", "ffn_hc")
    heads = sum(hasattr(module, "hc_fn") for module in ours.modules())
    assert launches.count("mhc_post_kernel") == launches.count("mhc_post_backward_kernel") == around_layers > 0
    assert (
        launches.count("mhc_project_kernel") == launches.count("mhc_project_backward_kernel") == around_layers + heads
    )


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_only_one_node_reads_a_layers_streams(device, name):
    """So autograd has no gradients of theirs to add up."""
    _, ours = pair(name, device, **OTHERS_OFF)
    seen = []
    ours.get_submodule(f"{LAYER}.ffn_hc").register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].grad_fn))
    nodes, edges = [ours(**short_batch(device)).loss.grad_fn], []
    for node in nodes:
        edges += (following := [each for each, _ in node.next_functions if each is not None])
        nodes += [each for each in dict.fromkeys(following) if each not in nodes]
    assert edges.count(seen[0]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reentrant"), [("deepseek_v4", False), ("deepseek_v4", True), ("hy_v4", False)])
def test_lora_and_checkpointing(device, name, reentrant):
    settings = {"target_modules": ["q_a_proj", "q_b_proj"]}
    plain, ours = (with_lora(checkpointed(model, reentrant=reentrant), **settings) for model in pair(name, device))
    assert_same_step(ours, plain, short_batch(device))
    assert_ran(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_generation(device, launches, name):
    plain, ours = (model.eval() for model in pair(name, device, **OTHERS_OFF))
    prompt = torch.randint(3, 60, (1, 3), device=device)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(prompt, do_sample=False, **settings) for model in (ours, plain))
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert launches.count("mhc_post_kernel") == 3 * count(ours, "attn_hc", "ffn_hc")


@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_bf16_streams_with_fp32_parameters(device, name):
    """As these models are loaded."""
    plain, ours = (model.get_submodule(f"{LAYER}.attn_hc") for model in pair(name, device))
    x = torch.randn(2, 3, plain.hc_mult, plain.fn.shape[1] // plain.hc_mult, device=device).bfloat16()
    for got, eager, exact in zip(ours(x), plain(x), plain(x.float()), strict=True):
        assert got.dtype == eager.dtype
        assert_accurate(got, eager, exact, precision=1e-4)


@pytest.mark.slow
def test_autocast(device):
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    inputs = short_batch(device)
    with torch.autocast(device.type, torch.bfloat16):
        got, want = (model(**inputs, output_hidden_states=True) for model in (ours, plain))
    got.loss.backward()
    assert_ran(ours)
    assert [each.dtype for each in got.hidden_states] == [each.dtype for each in want.hidden_states]
    torch.testing.assert_close(got.loss, want.loss, rtol=2e-2, atol=0)


def test_the_switch(device, launches):
    plain, ours = pair("deepseek_v4", device, hyper_connections=False, **OTHERS_OFF)
    assert_same_step(ours, plain, short_batch(device))
    assert outcome(ours, SWITCH) == "hyper_connections is off"
    assert not launches


def test_a_hook_that_changes_the_coefficients(device):
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    for model in (plain, ours):
        model.get_submodule(f"{LAYER}.attn_hc").register_forward_hook(lambda _, __, out: (3 * out[0], *out[1:]))
        model.get_submodule(f"{LAYER}.ffn_hc").register_forward_hook(lambda _, __, out: (out[0], out[1].mT, out[2]))
    assert_same_step(ours, plain, short_batch(device))
    assert_ran(ours)


def test_a_hook_that_changes_the_streams(device):
    """The layer's residual is then not what the module has read."""
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    for model in (plain, ours):
        model.get_submodule(f"{LAYER}.attn_hc").register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
    assert_same_step(ours, plain, short_batch(device))


def test_what_is_not_fused_says_why(device):
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    for model in (plain, ours):
        hook_on(f"{LAYER}.attn_hc.input_norm")(model)
        model.get_submodule(f"{LAYER}.mlp").register_forward_hook(lambda _, __, output: output[:1])  # it broadcasts
    assert_same_step(ours, plain, short_batch(device))
    reasons = {(part.name, part.kernel): part.reason for part in liger_kernels.last_step(ours).not_run}
    assert reasons[f"{LAYER}.attn_hc", SWITCH] == "input_norm has a hook"
    assert "other shapes" in reasons[LAYER, MIXING]


def test_a_setting_that_changes_after_the_patch(device):
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    for model in (plain, ours):
        module = model.get_submodule(f"{LAYER}.ffn_hc")
        module.hc_eps, module.hc_sinkhorn_iters = 0.2, 1
    assert_same_step(ours, plain, short_batch(device))


def test_saving_and_unpatching(device):
    plain, ours = pair("deepseek_v4", device, **OTHERS_OFF)
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert loaded.state_dict().keys() == plain.state_dict().keys()
    assert_same_step(loaded, plain, short_batch(device))
    assert_ran(loaded)
    liger_kernels.unpatch(loaded)
    assert list(map(type, loaded.modules())) == list(map(type, plain.modules()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_compiled(device, launches, name):
    plain, ours = pair(name, device, **OTHERS_OFF)
    for model in (plain, ours):
        layer = model.get_submodule(LAYER)
        layer.mlp = Halved()  # routed experts would break the graph
    torch.compiler.reset()
    layer.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(ours, plain, short_batch(device) | {"output_router_logits": False})
    assert launches.count("mhc_post_backward_kernel") == count(ours, "attn_hc", "ffn_hc")


class Halved(torch.nn.Module):
    def forward(self, x, **_):
        return x / 2


def edited(module, old, new, folder, monkeypatch):
    """Gives the module a class of the same name, whose forward has that change."""
    source = inspect.getsource(inspect.unwrap(type(module).forward))
    assert old in source
    name, cls = f"edited_{folder.name}", type(module)
    imports = f"import {cls.__module__} as home\nglobals().update(vars(home) | globals())\n"
    (path := folder / f"{name}.py").write_text(
        f"{imports}class {cls.__name__}({cls.__name__}):\n{source.replace(old, new)}"
    )
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[name])
    module.__class__ = getattr(sys.modules[name], cls.__name__)


@pytest.mark.parametrize(
    ("part", "old", "new", "is_swapped"),
    [
        (".attn_hc", "post = 2 *", "post = 2.0 *", True),
        (".attn_hc", "post = 2 *", "post = 3 *", False),
        (".attn_hc", "self.hc_sinkhorn_iters - 1", "self.hc_sinkhorn_iters", False),
        (".attn_hc", "comb.sum(dim=-1, keepdim=True)", "comb.sum(dim=-1, keepdim=True).detach()", False),
        (".attn_hc", "(pre.unsqueeze(-1) *", "(pre.clamp(max=100).unsqueeze(-1) *", False),
        (".attn_hc", ".to(hidden_streams.dtype)", "", False),
        ("", ".transpose(-1, -2)", "", True),
        ("", "post.to(dtype)", "post.to(dtype).detach()", False),
        ("", "comb.to(dtype)", "comb.to(dtype).clamp(max=100)", False),
        ("", "comb.to(dtype)", "2 * comb.to(dtype)", False),
    ],
)
def test_it_goes_by_what_the_code_computes(device, tmp_path, monkeypatch, part, old, new, is_swapped):
    plain = build("deepseek_v4", device)
    edited(plain.get_submodule(LAYER + part), old, new, tmp_path, monkeypatch)
    ours = copy.deepcopy(plain)
    report = liger_kernels.patch(ours, **OTHERS_OFF)
    assert LAYER + part in (report.swapped if is_swapped else report.left), str(report)
    if is_swapped:
        assert_same_step(ours, plain, short_batch(device))
