"""Attention with small changes to its source: each computes what it did, and only the safe ones are fused."""

import copy
import importlib.util
import itertools

import pytest
import torch

from liger_kernels._recognize.attention_input import ITSELF
from liger_kernels._recognize.latent_keys import makes_latent_keys
from liger_kernels._recognize.rotary import rotary_formula
from liger_kernels.fused.norm_qkv import norm_qkv
from liger_kernels.patching.instance import patch
from liger_kernels.patching.modules.attention import Projected, fusable_qkv
from liger_kernels.patching.modules.norms import fusable_norm

SOURCE = """
import torch
from torch import nn

def apply_rotary(q, k, cos, sin):
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return turned(q, cos, sin), turned(k, cos, sin)

def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin

def hide(x, mask):
    if mask is not None:
        dtype = x.dtype
        x = (x * mask[:, :, None]).to(dtype)
    return x

def doubled(x):
    return x.mul_(2)

class Norm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(size)), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.q_norm, self.k_norm, self.on, self.off = Norm(8), Norm(4), Norm(4), True, False
        self.q_proj, self.k_proj, self.g_proj, self.o_proj = (nn.Linear(8, 8, bias=False) for _ in range(4))

class Gated(Attention):
    def forward(self, x, cos, sin, mask):
        shape = (*x.shape[:2], 2, 4)
        q = self.q_norm(self.q_proj(x).view(shape))
        raw = self.k_proj(x).view(shape)
        k = self.k_norm(raw)
        gate = self.g_proj(x).view(shape)
        gate = gate.reshape(2, 3, -1)
        q, k = apply_rotary(q, k, cos, sin)
        out = (q * k).flatten(2)
        out = out * torch.sigmoid(gate)
        return self.o_proj(out)

class Latent(Attention):
    def forward(self, x, cos, sin, mask):
        whole = self.q_proj(x).view(2, 3, 1, 8)
        stay, turn = torch.split(whole, [4, 4], dim=-1)
        k = self.k_proj(x).view(2, 3, 2, 4)
        turn, k = apply_rotary(turn, k, cos, sin)
        q = torch.cat((stay, turn), dim=-1)
        return q.flatten(2) * k.flatten(2)

def expand(self, latent, shared):
    kv = self.kv_b_proj(latent).view(2, 5, -1, self.qk_nope_head_dim + self.v_head_dim).transpose(1, 2)
    own, values = torch.split(kv, [self.qk_nope_head_dim, self.v_head_dim], dim=-1)
    return torch.cat((own, shared.expand(-1, own.shape[1], -1, -1).to(own.dtype)), -1), values
"""
ALL = ("q_proj", "k_proj", "g_proj")
ROTATE, GATE = "        q, k = apply_rotary", "        out = out * torch"
_numbers = itertools.count()


def loaded(folder, old="", new=""):
    assert old in SOURCE
    (path := folder / f"model_{next(_numbers)}.py").write_text(SOURCE.replace(old, new))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(file := importlib.util.module_from_spec(spec))
    return file


def nodes_of(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {type(node).__name__.removesuffix("Backward").lstrip("_") for node in seen}


def compared(plain, device):
    """The projections that a layer would apply, and the autograd nodes of the patched module."""
    ours = copy.deepcopy(plain.to(device))
    patch(ours)
    x, cos, sin = torch.randn(2, 3, 8, device=device, requires_grad=True), *torch.randn(2, 2, 3, 4, device=device)
    mask, qkv = torch.tensor([[1, 1, 0], [0, 1, 1]], device=device), fusable_qkv(ours)
    if isinstance(qkv, str):
        names, hidden = (), ours.first(x)
    else:
        _, *outputs = norm_qkv(x, fusable_norm(ours.first, x.dtype), qkv.projection, as_residual=False)
        names, hidden = qkv.names, Projected(x.shape, dict(zip(qkv.names, outputs, strict=True)))
    outputs = ours(hidden, cos, sin, mask), plain(plain.first(x), cos, sin, mask)
    got, want = (
        (y, *torch.autograd.grad(y.sin().sum(), (x, *module.parameters()), retain_graph=True, materialize_grads=True))
        for y, module in zip(outputs, (ours, plain), strict=True)
    )
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    return names, nodes_of(outputs[0])


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("", "", ALL),
        ("raw = ", "self.k_proj.weight.data[0] = 0; raw = ", ("q_proj", ITSELF)),
        ("raw = ", "self.k_proj.weight.data *= 2; raw = ", ("q_proj", ITSELF)),
        ("raw = ", "doubled(self.k_proj.weight.data); raw = ", ("q_proj", ITSELF)),
        ("shape = ", "self.q_proj.weight.data.clamp_(min=0); shape = ", ()),
        ("return self.o", "self.o_proj.weight.data.clamp_(min=0); return self.o", ALL),
        ("self.o_proj(out)", "self.o_proj(out).to(x.device, x.dtype)", ALL),
        ("self.o_proj(out)", "self.o_proj(out) + x", (*ALL, ITSELF)),
        ("self.o_proj(out)", "self.o_proj(out) + self.k_proj(x)", (*ALL, ITSELF)),
        ("self.o_proj(out)", "self.o_proj(out) + (x if self.off else 0)", ALL),
        ("return self.o_proj(out)", "x = self.o_proj(out)\n        return x + self.q_proj(x)", ALL),
        ("self.g_proj(x)", "(self.g_proj(x) if self.on else self.o_proj(x))", ALL),
        ("self.g_proj(x)", "(self.g_proj(x) if self.off else self.o_proj(x))", (*ALL[:2], "o_proj")),
        ("self.g_proj(x)", "(self.g_proj(x) if mask is None else raw)", (*ALL[:2], ITSELF)),
        ("self.g_proj(x)", "self.g_proj(self.first(x))", (*ALL[:2], ITSELF)),
        ("self.g_proj(x)", "sum(self.g_proj(x) for _ in range(2))", (*ALL[:2], ITSELF)),
        ("        raw =", "        if self.on:\n            return q\n        raw =", ("q_proj", ITSELF)),
        ("        shape =", "        x = hide(x, mask)\n        shape =", ALL),
        ("        shape =", "        doubled(x)\n        shape =", ()),
        ("        shape =", "        x = x + 1\n        shape =", ()),
        ("        raw =", "        if self.on:\n            x = 2 * x\n        raw =", ()),
        (
            "        gate = self.g_proj(x)",
            "        self.on = False\n        gate = (self.g_proj(x) if self.on else x)",
            (),
        ),
        ("        shape =", "        locals()\n        shape =", ()),
    ],
)
def test_the_projections_that_a_layer_may_apply(tmp_path, device, old, new, names):
    assert compared(loaded(tmp_path, old, new).Gated(), device)[0] == names


@pytest.mark.parametrize(("old", "new"), [("x * mask", "x + mask"), ("mask is not None", "x.shape[-1] == 8")])
def test_a_mask_that_is_more_than_a_factor(tmp_path, device, monkeypatch, old, new):
    monkeypatch.setitem(
        globals(), "SOURCE", SOURCE.replace("        shape =", "        x = hide(x, mask)\n        shape =")
    )
    assert compared(loaded(tmp_path, old, new).Gated(), device)[0] == ()


@pytest.mark.parametrize(
    ("old", "new", "nodes"),
    [
        ("", "", {"NormRope", "GatedOutput"}),
        (ROTATE, f"        if self.on:\n    {ROTATE}", {"NormRope", "GatedOutput"}),
        (ROTATE, f"        if self.off:\n    {ROTATE}", {"GatedOutput"}),
        (ROTATE, f"        cos = cos + k[:, :, 0].detach()\n{ROTATE}", {"GatedOutput"}),
        (ROTATE, f"        doubled(k)\n{ROTATE}", {"GatedOutput"}),
        (ROTATE, f"        k += 1\n{ROTATE}", {"GatedOutput"}),
        ("apply_rotary(q, k, cos, sin)\n        out", "apply_rotary(2 * q, k, cos, sin)\n        out", {"GatedOutput"}),
        ("k = self.k_norm(raw)", "with torch.no_grad():\n            k = self.k_norm(raw)", {"GatedOutput"}),
        ("k = self.k_norm(raw)", "k = self.k_norm(raw).view(2, 3, 8).view(shape)", {"GatedOutput"}),
        ("out * torch.sigmoid(gate)", "gate.sigmoid() * out", {"NormRope", "GatedOutput"}),
        (GATE, f"        doubled(gate)\n{GATE}", {"NormRope", "GatedOutput"}),
        ("torch.sigmoid(gate)", "torch.sigmoid(gate[..., :1])", {"NormRope"}),
        ("torch.sigmoid(gate)", "torch.tanh(gate)", {"NormRope"}),
        ("self.o_proj(out)", "out.sum() * self.o_proj(out)", {"NormRope"}),
        ("        return self.o_proj", "        out *= 2\n        return self.o_proj", {"NormRope"}),
    ],
)  # fmt: skip
def test_what_is_put_off(tmp_path, device, old, new, nodes):
    assert compared(loaded(tmp_path, old, new).Gated(), device)[1] & {"NormRope", "GatedOutput"} == nodes


@pytest.mark.parametrize(
    ("old", "new", "copies"),
    [
        ("", "", False),
        ("        turn, k =", "        if self.off:\n            turn, k =", True),
        ("        turn, k =", "        turn = 2 * turn\n        turn, k =", True),
        ("        q = torch.cat", "        stay = 2 * stay\n        q = torch.cat", True),
        ("        q = torch.cat", "        turn = turn + 1\n        q = torch.cat", True),
        ("q = torch.cat", "stay, _ = torch.split(2 * whole, [4, 4], dim=-1)\n        q = torch.cat", True),
        ("        turn, k =", "        stay, turn = turn, stay\n        turn, k =", True),
        ("(stay, turn), dim", "(turn, stay), dim", True),
    ],
)  # fmt: skip
def test_queries_of_which_the_last_channels_turn(tmp_path, device, old, new, copies):
    assert ("CatBackward0" in compared(loaded(tmp_path, old, new).Latent(), device)[1]) == copies


def test_source_that_has_changed_since_the_import_is_not_run(tmp_path, device):
    file = loaded(tmp_path)
    with open(file.__file__, "w") as text:
        text.write(SOURCE.replace("(q * k)", "(q + k)"))
    names, nodes = compared(file.Gated(), device)
    assert names == () and "Rope" in nodes


def test_an_error_names_the_models_own_line(tmp_path):
    file = loaded(tmp_path, "gate.reshape(2, 3, -1)", "gate.missing")
    patch(module := file.Gated())
    with pytest.raises(AttributeError) as caught:
        module(torch.randn(2, 3, 8), None, None, None)
    assert "gate.missing" in str(caught.traceback[-1].statement)


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("", "", True),
        ("-1), values", "-1), 2 * values", False),
        ("(own, shared.expand(", "(own, shared.detach().expand(", False),
        (".to(own.dtype)", "", False),
        ("own, values = torch.split(kv, [self.qk_nope_head_dim, self.v_head_dim]",
         "values, own = torch.split(kv, [self.v_head_dim, self.qk_nope_head_dim]", False),
    ],
)  # fmt: skip
def test_a_method_that_makes_keys(tmp_path, old, new, is_known):
    assert makes_latent_keys(loaded(tmp_path, old, new).expand) == is_known


@pytest.mark.parametrize(
    ("branch", "is_known"), [("k is None", True), ("k is not None", False), ("q.shape[1] > 100", False)]
)
def test_a_rotary_function_with_a_branch(tmp_path, branch, is_known):
    file = loaded(tmp_path, "    return turned(q", f"    if {branch}:\n        return q\n    return turned(q")
    assert (rotary_formula(file.apply_rotary) is not None) == is_known
