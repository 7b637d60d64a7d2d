"""The MLPs that save memory, against transformers' own. tests/patching/ranks.py has them under DDP and FSDP2."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1Config, FalconH1MLP
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from liger_kernels import nn

from ..oracle import assert_accurate, check, randn

SIZES = {"hidden_size": 8, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
TILED = {"silu": nn.LigerTiledSwiGLUMLP, "gelu_pytorch_tanh": nn.LigerTiledGEGLUMLP}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def results(module, x, upstream):
    x = x.detach().to(next(module.parameters())).requires_grad_(x.requires_grad)
    y = module(x)
    leaves = [t for t in (x, *module.parameters()) if t.requires_grad]
    return y, *torch.autograd.grad(y, leaves, upstream.to(y))


def compare(ours, theirs, x):
    ours.load_state_dict(theirs.to(x).state_dict())
    upstream, exact = torch.randn(x.shape).to(x), copy.deepcopy(theirs).to("cpu", torch.float64)
    for triple in zip(*(results(module, x, upstream) for module in (ours.to(x), theirs, exact)), strict=True):
        assert_accurate(*triple)


def kept_elements(module, x):
    """What the backward keeps, beyond x and the parameters."""
    known, kept = {t.untyped_storage().data_ptr() for t in (x, *module.parameters())}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        module(x)
    return sum(t.numel() for t in kept if t.untyped_storage().data_ptr() not in known)


@dtypes
@pytest.mark.parametrize("activation", TILED)
@pytest.mark.parametrize(
    "shape, num_shards, grad", [((2, 19, 8), None, True), ((7, 8), 3, False), ((2, 8), 5, True), ((2, 0, 8), 2, True)]
)
def test_tiled(activation, shape, num_shards, grad, dtype, device, launches):
    config = LlamaConfig(**SIZES, hidden_act=activation, mlp_bias=True)
    compare(
        TILED[activation](config, num_shards), LlamaMLP(config), randn(*shape, dtype=dtype, device=device, grad=grad)
    )
    assert launches or 0 in shape


@pytest.mark.parametrize("change", ["hook", "frozen gate", "frozen down"])
def test_a_tiled_mlp_with_a_changed_projection(change, device):
    config = LlamaConfig(**SIZES, mlp_bias=True)
    modules = nn.LigerTiledSwiGLUMLP(config, 2), LlamaMLP(config)
    for module in modules:
        if change == "hook":
            module.up_proj.register_forward_hook(lambda _, inputs, output: output + 1)
        else:
            getattr(module, f"{change[7:]}_proj").weight.requires_grad_(False)
    compare(*modules, randn(5, 8, device=device))


def test_a_tiled_mlp_keeps_only_its_input_and_its_backward_ignores_autocast(device):
    mlp, x = nn.LigerTiledSwiGLUMLP(LlamaConfig(**SIZES), 2).to(device), randn(5, 8, device=device)
    assert kept_elements(mlp, x) == 0
    y = mlp(x)
    with torch.autocast(device.type, torch.bfloat16):
        (inside,) = torch.autograd.grad(y, x, y, retain_graph=True)
    assert torch.equal(inside, torch.autograd.grad(y, x, y)[0])


@pytest.mark.parametrize("tokens, num_shards, sizes", [(17, None, [5, 6, 6]), (8, None, [8]), (2, 3, [0, 1, 1])])
def test_the_shards(tokens, num_shards, sizes, device):
    mlp, seen = nn.LigerTiledSwiGLUMLP(LlamaConfig(**SIZES), num_shards).to(device), []
    mlp.up_proj.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    assert kept_elements(mlp, randn(1, tokens, 8, device=device)) == 0
    assert seen == sizes


def test_any_function_is_tiled_along_the_tokens(device):
    x, dropout = randn(2, 9, 4, device=device), torch.nn.Dropout(0.5)
    y = nn.LigerTiledMLPFunction.apply(lambda module, part: module(part.exp()), dropout, x, 4, [])
    assert 0 < y.count_nonzero() < y.numel()
    torch.testing.assert_close(y[y != 0], 2 * x.exp()[y != 0])
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)  # the same elements are dropped again


@pytest.mark.parametrize(
    "shape, num_shards, name", [((3, 8), 0, "num_shards"), ((3, 8), 1.5, "num_shards"), ((8,), 1, "x")]
)
def test_bad_shards(shape, num_shards, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        nn.LigerTiledSwiGLUMLP(LlamaConfig(**SIZES), num_shards)(torch.ones(shape))


@pytest.mark.parametrize("kind, activation", [(nn.LigerTiledSwiGLUMLP, "gelu"), (nn.LigerTiledGEGLUMLP, "silu")])
def test_another_activation_is_refused(kind, activation):
    with pytest.raises(ValueError, match=r"^hidden_act"):
        kind(LlamaConfig(**SIZES, hidden_act=activation))


@dtypes
def test_the_whole_mlps(dtype, device):
    x, config = randn(2, 3, 8, dtype=dtype, device=device), LlamaConfig(**SIZES)
    compare(ours := nn.LigerMLP(config), LlamaMLP(config), x)
    assert kept_elements(ours, x) == 2 * 6 * 40
    config = FalconH1Config(**SIZES, mlp_multipliers=[0.7, 1.3], mamba_d_ssm=16, mamba_n_heads=2)
    compare(nn.LigerFalconH1MLP(config), FalconH1MLP(config), x)


def test_a_hook_on_a_projection_takes_part(device):
    config = LlamaConfig(**SIZES)
    modules = nn.LigerMLP(config), LlamaMLP(config)
    for module in modules:
        module.up_proj.register_forward_hook(lambda _, inputs, output: output + 1)
    compare(*modules, randn(3, 8, device=device))


@dtypes
@pytest.mark.parametrize("multipliers", [(1.0, 1.0), (0.7, 1.3)])
def test_the_function(multipliers, dtype, device):
    def eager(x, gate, up, down, by_gate, by_down):
        return (F.silu(x @ gate.T * by_gate) * (x @ up.T)) @ down.T * by_down

    tensors = [randn(*shape, dtype=dtype, device=device) for shape in ((2, 3, 8), (40, 8), (40, 8), (8, 40))]
    check(nn.LigerMLPFunction.apply, eager, *tensors, *multipliers)
    with pytest.raises(ValueError, match=r"^down_weight"):
        nn.LigerMLPFunction.apply(*tensors[:3], tensors[3].T)


def test_the_experts_take_forward_mode():
    experts = nn.LigerExperts(LlamaConfig(**SIZES, num_experts=3)).double()
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter)
    choices, inputs = torch.tensor([[0, 2], [2, 1]]), [randn(2, n, dtype=torch.float64) for n in (8, 2)]
    assert torch.autograd.gradcheck(lambda x, shares: experts(x, choices, shares), inputs, check_forward_ad=True)


@pytest.mark.parametrize("kind", [nn.LigerGEGLUMLP, nn.LigerGEGLUMLPForGemma4, nn.LigerTiledGEGLUMLP])
def test_a_geglu_obeys_its_config(kind, device):
    config = LlamaConfig(**SIZES, hidden_act="gelu")
    compare(kind(config), LlamaMLP(config), 3 * randn(3, 8, device=device))
    config.hidden_activation = "relu"
    with pytest.raises(ValueError, match=r"^hidden_act"):
        kind(config)


def test_what_would_silently_go_wrong_is_refused():
    x, one = torch.ones(4, 8), torch.ones((), requires_grad=True)
    index, shares = torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 1)
    experts = nn.LigerExperts(LlamaConfig(**SIZES, num_experts=2))
    for name, call in {
        "gate_multiplier": lambda: nn.LigerMLPFunction.apply(x, x, x, x.T, one),
        "down_multiplier": lambda: nn.LigerSiLUMulFunction.apply(x, x, 1.0, one),
        "up_weight": lambda: nn.LigerMLPFunction.apply(x, x, None, x.T),
        "top_k_index": lambda: experts(x, shares, index),
        "hidden_states": lambda: experts(x.T, index, shares),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            call()
