"""Each layer in the place of the modules that carry its hook."""

import functools
import importlib
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from liger_kernels import layers
from liger_kernels._recognize.probe import original_function
from liger_kernels._register import LAYER_OF_HOOK

from ..oracle import assert_accurate, check, randn

BF16, FP32 = torch.bfloat16, torch.float32
#: test_hooked_classes.py checks what the warning says.
falls_back = pytest.mark.filterwarnings("ignore:liger_kernels runs")


def swapped(module, layer):
    """What kernelize makes of the module's forward."""
    return types.MethodType(layer.forward, module)


def plain(module):
    return original_function(type(module)) or types.MethodType(type(module).forward, module)


@functools.cache
def carriers(hook):
    """One carrier of the hook in transformers for each different source text."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = re.sub(r'(?s)""".*?"""|#[^\n]*', "", path.read_text(encoding="utf-8"))
        for name, source in re.findall(rf'from_hub\("{hook}"\)\s+(?:class|def) (\w+)(.*\n(?:[ )].*\n|\n)*)', text):
            helpers = re.findall(r"def (?:rotate_half|_apply_rotary_emb)(.*\n(?:[ )].*\n|\n)*)", text)
            key = (
                source[source.find("def forward") :].split("def extra_repr")[0]
                if "Norm" in hook
                else source + str(helpers)
            )
            found.setdefault(re.sub(r"\s|\\n", "", key), (f"transformers.models.{path.parent.name}.{path.stem}", name))
    assert found, hook
    return [getattr(importlib.import_module(module), name) for module, name in found.values()]


def norm_of(cls, device, dtype, width=64, **attributes):
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    module.weight = nn.Parameter(randn(width, dtype=dtype, device=device, grad=False))
    vars(module).update({"variance_epsilon": 1e-3, "eps": 1e-3, "activation": "silu"} | attributes)
    return module


def assert_same(ours, original, inputs, parameters=()):
    got, want = ours(*inputs), original(*inputs)
    got, want = ((y,) if isinstance(y, torch.Tensor) else y for y in (got, want))
    assert [y.dtype for y in got] == [y.dtype for y in want]
    leaves = [t for t in (*inputs, *parameters) if isinstance(t, torch.Tensor) and t.requires_grad]
    upstream = [torch.randn_like(y) for y in want]
    eps = max(torch.finfo(t.dtype).eps for t in (*inputs, *parameters) if isinstance(t, torch.Tensor))
    pairs = zip(*((*y, *torch.autograd.grad(y, leaves, upstream)) for y in (got, want)), strict=True)
    for a, b in pairs:
        assert_accurate(a, b, b, precision=eps)
    return got, want


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP32, BF16)])
@pytest.mark.parametrize("hook", ["RMSNorm", "RMSNormZeroCentered", "RMSNormGated"])
def test_every_norm_body(device, launches, hook, dtype, weight_dtype):
    for cls in carriers(hook):
        for activation in ("silu", "sigmoid") if hook == "RMSNormGated" else ("silu",):
            module = norm_of(cls, device, weight_dtype, activation=activation)
            inputs = [randn(2, 8, 64, dtype=dtype, device=device) for _ in range(1 + (hook == "RMSNormGated"))]
            launches.clear()
            (got,), (want,) = assert_same(swapped(module, LAYER_OF_HOOK[hook]), module, inputs, [module.weight])
            assert launches[:2] == ["norm_forward_kernel", "norm_backward_kernel"], cls
            assert dtype == FP32 or (got == want).float().mean() > 0.99, f"{cls} rounds elsewhere"


@pytest.mark.parametrize("dtypes", [(FP32,) * 3, (BF16,) * 3, (BF16, BF16, FP32), (FP32, BF16, BF16)])
@pytest.mark.parametrize("axis", [1, 2])
def test_every_rotary_body(device, launches, axis, dtypes):
    assert len(carriers("rotary_pos_emb")) >= 5
    for module in carriers("rotary_pos_emb"):
        halved = "_apply_rotary_emb" in plain(module).__code__.co_names
        q, k = (randn(2, n, 3, 16, dtype=dtypes[i], device=device).transpose(1, axis) for i, n in enumerate((4, 2)))
        cos, sin = (randn(2, 3, 16 >> halved, dtype=dtypes[2], device=device, grad=False) for _ in range(2))
        launches.clear()
        assert_same(swapped(module, layers.liger_rotary_pos_emb_layer), plain(module), (q, k, cos, sin, axis))
        assert launches == ["rope_kernel"] * 2, plain(module).__module__


def normalized(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


UNKNOWN_NORMS = {
    "clamps": lambda self, x: (self.weight * normalized(x, self.eps)).clamp(-50, 50),
    "centers": lambda self, x: self.weight * normalized(x - x.mean(-1, keepdim=True), self.eps),
    "eps outside": lambda self, x: self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
    "own eps": lambda self, x: self.weight * normalized(x, 1e-6),
    "detaches": lambda self, x: self.weight * x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.eps),
    "other axis": lambda self, x: self.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps),
    "optional": lambda self, x: self.weight * normalized(x, self.eps) * getattr(self, "gain", 1),
    "by size": lambda self, x: self.weight * normalized(x, self.eps) * (2 if x.shape[0] == 7 else 1),
}


@pytest.mark.parametrize("body", UNKNOWN_NORMS)
@falls_back
def test_an_unknown_norm_runs_as_it_was(device, launches, body):
    module = norm_of(type("Norm", (nn.Module,), {"forward": UNKNOWN_NORMS[body]}), device, FP32, gain=3)
    x = randn(7, 2, 64, device=device)
    assert torch.equal(swapped(module, layers.LigerRMSNorm)(x), module(x))
    assert not launches


def test_a_known_norm_in_other_words_is_recognised_under_autocast_and_no_grad(device, launches):
    class Norm(nn.Module):
        def forward(self, x):
            return x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + self.eps) * self.weight

    module, x = norm_of(Norm, device, FP32), randn(3, 64, device=device)
    with torch.inference_mode(), torch.autocast(device.type, BF16), device:
        torch.testing.assert_close(swapped(module, layers.LigerRMSNorm)(x), module(x))
    assert launches == ["norm_forward_kernel"]


@falls_back
def test_what_only_the_original_accepts(device):
    module = norm_of(LlamaRMSNorm, device, FP32)
    module.weight = nn.Parameter(torch.randn(2, 64, device=device))
    x = randn(3, 2, 64, device=device)
    assert torch.equal(swapped(module, layers.LigerRMSNorm)(x), module(x))
    with pytest.raises(ValueError, match=r"^weight"):
        swapped(module, layers.LigerRMSNorm)(x[..., :5])
    gated = norm_of(carriers("RMSNormGated")[0], device, FP32, activation="relu")
    assert torch.equal(swapped(gated, layers.LigerRMSNormGated)(x, x), gated(x, x))


@falls_back
def test_an_unknown_rotary_body_runs_as_it_was(device, launches):
    from kernels import use_kernel_forward_from_hub

    @use_kernel_forward_from_hub("rotary_pos_emb")
    def rotary(q, k, cos, sin, unsqueeze_dim=2):
        return q * cos.unsqueeze(unsqueeze_dim), k * sin.unsqueeze(unsqueeze_dim)

    q, cos = randn(2, 3, 4, 8, device=device), randn(2, 3, 8, device=device)
    assert_same(swapped(rotary, layers.liger_rotary_pos_emb_layer), plain(rotary), (q, q, cos, cos))
    assert not launches


MLP_LAYERS = [layers.LigerSwiGLUMLP, layers.LigerGEGLUMLP, layers.LigerTiledSwiGLUMLP, layers.LigerTiledGEGLUMLP]


@pytest.mark.parametrize("layer", MLP_LAYERS)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "relu"])
@pytest.mark.parametrize("cls", [LlamaMLP, Phi3MLP])
@falls_back
def test_an_mlp_keeps_its_activation(device, launches, cls, activation, layer):
    config = types.SimpleNamespace(hidden_size=8, intermediate_size=24, hidden_act=activation, mlp_bias=True)
    module = cls(config).to(device)
    assert_same(swapped(module, layer), module, [randn(2, 11, 8, device=device)], list(module.parameters()))
    assert bool(launches) == (activation != "relu")


def test_a_tiled_mlp_keeps_nothing_as_wide_as_its_middle(device):
    module = LlamaMLP(types.SimpleNamespace(hidden_size=8, intermediate_size=24, hidden_act="silu", mlp_bias=False))
    for layer, keeps in ((layers.LigerSwiGLUMLP, True), (layers.LigerTiledSwiGLUMLP, False)):
        widths = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t, seen=widths: seen.add(t.shape[-1]) or t, lambda t: t):
            swapped(module.to(device), layer)(randn(20, 8, device=device))
        assert (24 in widths) == keeps


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * (self.up_proj(x) + 1)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)).float(),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x.float())) * self.up_proj(x.float())).to(x.dtype),
    ],
)
@falls_back
def test_an_unknown_mlp_runs_as_it_was(device, launches, forward):
    config = types.SimpleNamespace(hidden_size=8, intermediate_size=24, hidden_act="silu", mlp_bias=False)
    module, x = type("MLP", (LlamaMLP,), {"forward": forward})(config).to(device), randn(3, 8, device=device)
    assert all(torch.equal(swapped(module, layer)(x), module(x)) for layer in MLP_LAYERS)
    assert not launches


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "quick_gelu"])
def test_activations(device, name):
    module = ACT2FN[name]
    ours = swapped(module, LAYER_OF_HOOK[module.kernel_layer_name])
    check(ours, module, randn(4, 50, dtype=BF16, device=device), kernels=name == "quick_gelu")


def test_layers_by_themselves(device, launches):
    x = randn(3, 64, device=device)
    norm = norm_of(layers.LigerRMSNorm, device, FP32)
    torch.testing.assert_close(norm(x), F.rms_norm(x, (64,), norm.weight, 1e-3))
    mlp, linear = layers.LigerGEGLUMLP(), layers.LigerLinear()
    linear.weight, linear.bias = torch.eye(64, device=device), None
    mlp.gate_proj = mlp.up_proj = mlp.down_proj = linear
    torch.testing.assert_close(mlp(x), F.gelu(x, approximate="tanh") * x)
    assert launches == ["norm_forward_kernel", "glu_kernel"]


def test_every_layer_declares_what_it_can_do():
    classes = [value for name in layers.__all__ if isinstance(value := getattr(layers, name), type)]
    assert set(LAYER_OF_HOOK.values()) <= set(classes)
    assert all(cls.has_backward is True and cls.can_torch_compile is True for cls in classes)
