"""Layers that are not Llama's: those of transformers, and forwards that are written here."""

import copy
import traceback
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import liger_kernels

from ..recognize.test_data_flow import function_of
from ..sweep import tiny
from ..sweep.batches import text_batch
from .models import assert_same_step, batch, build, checkpointed, outcome, with_lora

pytestmark = pytest.mark.slow
MLP, SUM, SUM_MLP, AFTER = "norm + MLP", "residual + norm", "residual + norm + MLP", "norm + residual"
FIRST, BESIDE, SCALED = "norm + projections", "norm + residual's gradient", "scale + residual"
#: A model type for each form, with fusions that must run in it.
FORMS = {
    "qwen3_5_text": {FIRST, SUM_MLP},
    "lfm2": {FIRST, SUM_MLP},
    "olmo2": {AFTER},
    "granite": {FIRST, SCALED, MLP},
    "granitemoeshared": {FIRST, SCALED, BESIDE},
    "cohere": {FIRST, MLP},
    "llama4_text": {SUM},
    "gpt_oss": {FIRST, SUM},
    "gemma4_text": {AFTER, MLP, "activation + product", "norm + residual + scale"},
    "starcoder2": {BESIDE, SUM},
}


def pair_of(model_type, device, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    plain = tiny.build(model_type, device=device, **changes)
    for name, buffer in plain.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.7)
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, skip_padding=False)
    return plain, ours


def fusions_run(model):
    return {part.kernel for part in liger_kernels.last_step(model).ran if part.class_name.endswith("DecoderLayer")}


@pytest.mark.parametrize("how", ["plain", "LoRA in a checkpoint"])
@pytest.mark.parametrize("model_type", FORMS)
def test_loss_and_every_gradient(device, model_type, how):
    plain, ours = pair_of(model_type, device)
    for model in plain, ours:
        model.config.output_router_logits = False  # with that, Granite's plain model raises in older releases
    if how != "plain":
        linears = {name.rpartition(".")[2] for name, each in plain.model.named_modules() if type(each) is nn.Linear}
        targets = r"|".join(rf".*\.{name}" for name in linears - {"out_proj"})
        reentrant = len(model_type) % 2 == 0
        plain, ours = (with_lora(checkpointed(m, reentrant=reentrant), target_modules=targets) for m in (plain, ours))
    assert_same_step(ours, plain, text_batch(device))
    assert fusions_run(ours) >= FORMS[model_type], liger_kernels.last_step(ours)


class Passes(TorchDispatchMode):
    """Counts torch's additions and multiplications."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket.__name__.rstrip("_") in ("add", "mul")
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "passes", "widths"),
    [("olmo2", 2, 0), ("granite", 6, 2), ("gpt_oss", 5, 1), ("gemma4_text", 10, 2)],
)
def test_what_a_layer_saves(device, launches, name, passes, widths):
    """Against the same kernels and nodes in a layer that runs as it is written. Both figures are the least."""
    model, inputs, costs = build(name, device), batch(device=device), []
    liger_kernels.patch(model, skip_padding=False)
    layer = model.model.layers[0]
    for cls in type(layer), type(layer).__base__:
        layer.__class__, kept = cls, []
        launches.clear()
        with Passes() as seen:
            with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
                loss = model(**inputs).loss
            torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        sizes = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in (*kept, *model.state_dict().values())
        }
        costs.append((seen.count + len(launches), sum(sizes.values())))
    (fused_passes, fused_bytes), (apart_passes, apart_bytes) = costs
    assert apart_passes - fused_passes >= passes
    assert apart_bytes - fused_bytes >= widths * 4 * model.config.hidden_size * inputs["input_ids"].numel()


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("cohere", "input_layernorm"),
        ("cohere", "mlp"),
        ("cohere", "self_attn"),
        ("gemma4_text", "post_per_layer_input_norm"),
        ("gemma4_text", "pre_feedforward_layernorm"),
        ("gemma4_text", "act_fn"),
        ("starcoder2", "post_attention_layernorm"),
    ],
)
def test_a_hook_on_a_part_fires_once_and_takes_effect(device, model_type, part):
    (plain, ours), calls = pair_of(model_type, device), []

    def halve(module, args, output):
        calls.append(module)
        return (0.5 * output[0], *output[1:]) if isinstance(output, tuple) else 0.5 * output

    hooked = [model.model.layers[0].get_submodule(part) for model in (ours, plain)]
    for module in hooked:
        module.register_forward_hook(halve)
    assert_same_step(ours, plain, text_batch(device))
    assert calls == hooked
    assert any(each.name == "model.layers.0" for each in liger_kernels.last_step(ours).not_run)


def test_a_layers_scale_may_be_trained(device):
    plain, ours = pair_of("gemma4_text", device)
    for layer in plain.model.layers[0], ours.model.layers[0]:
        layer.layer_scalar = nn.Parameter(layer._buffers.pop("layer_scalar"))
    assert_same_step(ours, plain, text_batch(device))
    assert ours.model.layers[0].layer_scalar.grad.any()


def test_a_clamped_mlp_follows_its_limit(device, launches):
    plain, ours = pair_of("deepseek_v4", device)
    mlps = [next(m for m in model.modules() if type(m).__name__ == "DeepseekV4MLP") for model in (ours, plain)]
    x = torch.randn(2, 5, plain.config.hidden_size, device=device, requires_grad=True)
    for limit, has_kernel in (0.25, True), (float("inf"), False):
        launches.clear()
        results = []
        for mlp in mlps:
            mlp.limit = limit
            y = mlp(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), (x, *mlp.parameters()))))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        assert launches == ["glu_kernel"] * 2 * has_kernel


CLAMPED = """def forward(self, x):
    gate, up = self.gate_proj(x).clamp(max=self.limit), self.up_proj(x).clamp(-self.limit, self.limit)
    return self.down_proj(self.act_fn(gate) * up)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("max=self.limit", "max=100.0"),
        ("max=self.limit", "-self.limit, self.limit"),
        ("self.limit", "0.75"),
        ("* up)", "* up).clamp(max=1e4)"),
        ("self.act_fn(gate) * up", "self.act_fn(up) * gate"),
    ],
)
def test_an_mlp_that_clamps_in_another_way_is_left(tmp_path, old, new):
    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.limit = 7.0
    mlp.__class__ = type("Clamped", (type(mlp),), {"forward": function_of(tmp_path, CLAMPED.replace(old, new))})
    assert ("model.layers.0.mlp" in liger_kernels.patch(model).left) == bool(old)


WRITTEN = """def forward(self, x, attention_mask=None, *, position_embeddings=None, twice=False, **rest):
    n = self.input_layernorm(x)
    a, _ = self.self_attn(n, position_embeddings=position_embeddings, attention_mask=attention_mask)
    h = x + a
    m = self.post_attention_layernorm(h)
    y = self.mlp(m)
    out = h + y
    return out
"""


def written_pair(tmp_path, device, source):
    plain = build("llama", device)
    layer = plain.model.layers[0]
    layer.__class__ = type("WrittenDecoderLayer", (nn.Module,), {"forward": function_of(tmp_path, source)})
    layer.scale, layer.swaps = 0.5, False
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours, skip_padding=False)
    return plain, ours


@pytest.mark.parametrize(
    ("old", "new", "fusions"),
    [
        ("", "", {FIRST, SUM_MLP}),
        ("return out", "return out + n", {BESIDE, SUM_MLP}),
        ("return out", "return out + m", {FIRST, SUM}),
        ("return out", "return out + y * h + a", {FIRST, SUM_MLP}),
        ("return out", "out *= 2; return out", {FIRST, SUM_MLP}),
        ("h = x + a", "h = x + a; alias = h; alias *= self.scale", {FIRST, MLP}),
        ("h = x + a", "h = x + a\n    for _ in range(2): h = h + a", {FIRST, MLP}),
        ("h = x + a", "h = x + a\n    if not twice: h, a = h + a, h\n    h = h + a", {FIRST, SUM_MLP}),
        ("h = x + a", "h = x + a\n    if not twice: return h + self.mlp(h)", {FIRST}),
        ("h = x + a", "if twice: b = x\n    if not twice: b = a\n    h = x + b", {FIRST, SUM_MLP}),
        ("h = x + a", "if not twice: b = a\n    c = b\n    if not twice: b = x\n    h = b + c", {FIRST, SUM_MLP}),
        ("h = x + a", "h = x + a.mean(1, keepdim=True)", {FIRST}),
        ("h = x + a", "h = x + a * self.scale", {FIRST, SCALED, MLP}),
        ("h = x + a", "a = a * self.scale; h = x + a; h = h + a", {FIRST, SUM_MLP}),
        ("y = self.mlp(m)", "y = self.mlp(n) + m", {BESIDE, SUM}),
        ("h = x + a", "b = self.mlp(n); h = x + a + b", {FIRST, MLP, SUM_MLP}),
        ("h + y", "old = h + self.input_layernorm(y); out *= self.scale; out = out + old", {FIRST, SUM_MLP, AFTER}),
        ("return out", "self.last = h; return out", set()),
    ],
)  # fmt: skip
def test_a_forward_that_differs_keeps_its_result(device, tmp_path, old, new, fusions):
    plain, ours = written_pair(tmp_path, device, WRITTEN.replace(old, new))
    assert_same_step(ours, plain, batch(device=device))
    assert fusions_run(ours) == fusions


def test_a_setting_that_changes_after_patching(device, tmp_path):
    plain, ours = written_pair(tmp_path, device, WRITTEN.replace("x + a", "a - x if self.swaps else x + a"))
    for swaps in False, True, False:
        plain.model.layers[0].swaps = ours.model.layers[0].swaps = swaps
        assert_same_step(ours, plain, batch(device=device))
        assert outcome(ours, MLP if swaps else SUM_MLP) == "ran"


def test_an_error_names_the_line_that_its_author_wrote(device, tmp_path):
    _, ours = written_pair(tmp_path, device, WRITTEN.replace("return out", "return out.view(7, 13)"))
    with pytest.raises(RuntimeError, match="invalid") as raised:
        ours(**batch(device=device))
    assert traceback.extract_tb(raised.tb)[-1].line == "return out.view(7, 13)"


def test_a_value_is_dropped_after_its_last_use(device, tmp_path):
    _, ours = written_pair(tmp_path, device, WRITTEN)
    layer, seen = ours.model.layers[0], []
    layer.self_attn.register_forward_hook(lambda module, args, output: seen.append(weakref.ref(args[0])))
    layer.mlp.register_forward_pre_hook(lambda *_: seen.append(seen[0]()))
    with torch.no_grad():
        ours(**batch(device=device))
    assert seen[1] is None
