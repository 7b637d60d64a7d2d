"""Each small edit to a body of transformers' that we know is either declined or computed right.

`LIGER_KERNELS_EXAMPLES` is the number of edits to each body, and `SWEEP_SEED` chooses them. A body that needs a whole
model or its experts gets a fifth as many.
"""

import copy
import functools
import importlib
import os
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import NamedTuple

import pytest
import torch
from torch import nn

from liger_kernels import layers, patch
from liger_kernels._recognize.convolutions import written_function

from ..patching.models import assert_same_gradients, batch, build, config_of
from .mutants import mutants

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:liger_kernels")]
EDITS, SEED = int(os.environ.get("LIGER_KERNELS_EXAMPLES", "20")), int(os.environ.get("SWEEP_SEED", "0"))
#: A small constant shows in small values, and a cap in large ones. The probes use other sizes.
SIZES = (1.0, 1e-4, 3e3)


def noise(size, *shape):
    return (size * torch.randn(shape)).requires_grad_()


def hidden(size):
    return {"": (noise(size, 2, 5, 32),)}


def gated(size):
    return {"": (noise(size, 10, 8), noise(size, 10, 8))}


def streams(size):
    return {"": (noise(size, 2, 5, 2, 32),)}


def routed(size):
    return {"": (noise(size, 6, 32), torch.rand(6, 4).topk(2).indices, torch.rand(6, 2))}


def heads(size):
    return {"": (noise(size, 2, 4, 5, 8), noise(size, 2, 2, 5, 8), *noise(size, 2, 2, 5, 8).detach())}


def channels(size):
    return {"": (noise(size, 2, 6, 7), noise(size, 6, 4), noise(size**2, 6))}


class Rotates(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)  # noqa: F821


class Convolves(nn.Module):
    def forward(self, x, weight, bias):
        return causal_conv1d_fn(x, weight, bias, activation="silu")  # noqa: F821


class Body(NamedTuple):
    family: str
    function: str  #: in the family's file
    #: The module that is patched for it: by its name in a model, or a class whose forward gets that file's globals.
    part: str | type[nn.Module] = ""
    inputs: Callable[[float], dict] | None = None  #: of that part. Without any, the whole model takes a step
    hub_layer: type[nn.Module] | None = None


LAYER = "model.layers.0"
BODIES = [
    Body("llama", "LlamaRMSNorm.forward", "model.norm", hidden, layers.LigerRMSNorm),
    Body("gemma2", "Gemma2RMSNorm._norm", "model.norm", hidden, layers.LigerRMSNormZeroCentered),
    Body("gemma2", "Gemma2RMSNorm.forward", "model.norm", hidden, layers.LigerRMSNormZeroCentered),
    Body("qwen3_next", "Qwen3NextRMSNormGated.forward", f"{LAYER}.linear_attn.norm", gated, layers.LigerRMSNormGated),
    Body("llama", "LlamaMLP.forward", f"{LAYER}.mlp", hidden, layers.LigerSwiGLUMLP),
    Body("phi3", "Phi3MLP.forward", f"{LAYER}.mlp", hidden, layers.LigerSwiGLUMLP),
    Body("llama", "rotate_half", Rotates, heads, layers.liger_rotary_pos_emb_layer),
    Body("llama", "apply_rotary_pos_emb", Rotates, heads, layers.liger_rotary_pos_emb_layer),
    Body("qwen3_next", "causal_conv1d_fn", Convolves, channels),
    Body("gpt_oss", "GptOssExperts._apply_gate", f"{LAYER}.mlp.experts", routed),
    Body("deepseek_v4", "DeepseekV4HyperConnection.forward", f"{LAYER}.attn_hc", streams),
    Body("deepseek_v4", "DeepseekV4DecoderLayer.forward", LAYER),
    Body("qwen3", "Qwen3Attention.forward", f"{LAYER}.self_attn"),
    Body("qwen3_next", "Qwen3NextAttention.forward", "model.layers.1.self_attn"),
    Body("llama", "LlamaDecoderLayer.forward", LAYER),
    Body("gemma2", "Gemma2DecoderLayer.forward", LAYER),
    Body("llama", "LlamaForCausalLM.forward"),
    Body("gemma2", "Gemma2ForCausalLM.forward"),
]


def module_for(body, file, device):
    if not isinstance(body.part, str):
        forward = FunctionType(body.part.forward.__code__, vars(file), argdefs=body.part.forward.__defaults__)
        return type("Caller", (nn.Module,), {"forward": forward})()
    model = build(body.family, device, experts="grouped_mm" if body.inputs is routed else "eager")
    return model.get_submodule(body.part) if body.inputs else model


def sped_up(plain, body):
    patch(patched := copy.deepcopy(plain))
    yield patched
    if body.hub_layer:
        with_layer = copy.deepcopy(plain)
        with_layer.forward = MethodType(body.hub_layer.forward, with_layer)  # as `kernelize` does
        yield with_layer


def results(module, inputs):
    """Its outputs, and the gradients of a random sum of those."""
    torch.manual_seed(1)
    named = dict(inputs)
    positional = named.pop("", ())
    output = module(*positional, **named)
    outputs = [output.loss] if named else list(output) if isinstance(output, tuple) else [output]
    leaves = dict(module.named_parameters()) | {f"input {n}": x for n, x in enumerate(positional) if x.requires_grad}
    total = sum((each * torch.randn_like(each)).sum() for each in outputs)
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    return outputs, dict(zip(leaves, gradients, strict=True))


def assert_same(got, want):
    for a, b in zip(got[0], want[0], strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape and (a - b).norm() <= 2e-5 * b.norm()
    assert_same_gradients(got[1], want[1], 1e-3)


def plain_results(module, batches):
    """None for an edit that breaks the plain module."""
    try:
        found = [results(module, inputs) for inputs in batches]
    except Exception:
        return None
    return found if all(x.isfinite().all() for y, gradients in found for x in (*y, *gradients.values())) else None


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.function)
def test_an_edit_is_declined_or_computed_right(body, device, launches, monkeypatch, tmp_path):
    config_of(body.family)  # which skips one that this transformers lacks
    file = importlib.import_module(f"transformers.models.{body.family}.modeling_{body.family}")
    if body.part is Rotates:  # without the hook of `kernels`, in whose place a layer would be
        monkeypatch.setattr(file, "apply_rotary_pos_emb", written_function(file.apply_rotary_pos_emb))
    *path, name = body.function.split(".")
    owner, plain = functools.reduce(getattr, path, file), module_for(body, file, device)
    if body.inputs is None:
        batches = [batch(device=device)]
        assert body.part in patch(copy.deepcopy(plain)).swapped
        # Deep in a model, a last bit decides which way a cast rounds. This one shows as well, and has no steps.
        monkeypatch.setattr(torch.Tensor, "half", lambda x: x * 1.01)
    else:
        with torch.device(device):
            batches = [body.inputs(size) for size in SIZES]
        for ours in sped_up(plain, body):
            launches.clear()
            results(ours, batches[0])
            assert launches, "the body without an edit is not known"

    tried, wrong = 0, []
    for number, mutant in enumerate(mutants(written_function(getattr(owner, name)), SEED)):
        text = mutant.text if body.inputs else mutant.text.replace(".bfloat16()", ".half()")
        (source := tmp_path / f"mutant_{number}.py").write_text(text)
        exec(compile(text, source, "exec"), vars(file), defined := {})
        monkeypatch.setattr(owner, name, defined[name])
        if (wanted := plain_results(plain, batches)) is None:
            continue
        try:
            for ours in sped_up(plain, body):
                for inputs, want in zip(batches, wanted, strict=True):
                    assert_same(results(ours, inputs), want)
        except Exception as error:
            wrong.append(f"{mutant.edit}: {error!r:.150}")
        if (tried := tried + 1) >= (EDITS if body.inputs and body.inputs is not routed else EDITS / 5):
            break
    assert tried and not wrong, "\n".join(wrong)


def test_two_signs_do_not_cancel_around_an_activation(device, monkeypatch):
    """They would around an odd one, such as tanh."""

    def forward(self, x):
        return self.down_proj(self.act_fn(-self.gate_proj(x)) * -self.up_proj(x))

    plain = build("llama", device).get_submodule(f"{LAYER}.mlp")
    monkeypatch.setattr(type(plain), "forward", forward)
    assert patch(plain).left == {"": "its forward is not a known gated MLP"}
