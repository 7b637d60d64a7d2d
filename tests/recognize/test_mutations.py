"""Each small edit to a body of transformers' that we know is either declined or computed right.

`LIGER_KERNELS_EXAMPLES` is the number of edits to each body, and `SWEEP_SEED` chooses them.
"""

import copy
import functools
import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from liger_kernels import patch
from liger_kernels._recognize.convolutions import written_function

from ..patching.models import assert_same_gradients, batch, build
from .mutants import mutants

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:liger_kernels")]
EDITS, SEED = int(os.environ.get("LIGER_KERNELS_EXAMPLES", "10")), int(os.environ.get("SWEEP_SEED", "0"))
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


class Body(NamedTuple):
    family: str
    function: str  #: in the family's file
    part: str = ""  #: the module of a model that is run, with `inputs`
    inputs: Callable[[float], dict] | None = None  #: by default, a batch of tokens
    shown_by: str | None = None  #: the module that the report names, if that is not the part


LAYER = "model.layers.0"
BODIES = [
    Body("llama", "LlamaRMSNorm.forward", "model.norm", hidden),
    Body("gemma2", "Gemma2RMSNorm._norm", "model.norm", hidden),
    Body("gemma2", "Gemma2RMSNorm.forward", "model.norm", hidden),
    Body("qwen3_next", "Qwen3NextRMSNormGated.forward", f"{LAYER}.linear_attn.norm", gated),
    Body("llama", "LlamaMLP.forward", f"{LAYER}.mlp", hidden),
    Body("phi3", "Phi3MLP.forward", f"{LAYER}.mlp", hidden),
    Body("gpt_oss", "GptOssExperts._apply_gate", f"{LAYER}.mlp.experts", routed),
    Body("deepseek_v4", "DeepseekV4HyperConnection.forward", f"{LAYER}.attn_hc", streams),
    Body("deepseek_v4", "DeepseekV4DecoderLayer.forward", shown_by=LAYER),
    Body("llama", "rotate_half", shown_by=f"{LAYER}.self_attn"),
    Body("llama", "apply_rotary_pos_emb", shown_by=f"{LAYER}.self_attn"),
    Body("qwen3_next", "causal_conv1d_fn", shown_by=f"{LAYER}.linear_attn"),
    Body("qwen3", "Qwen3Attention.forward", shown_by=f"{LAYER}.self_attn"),
    Body("qwen3_next", "Qwen3NextAttention.forward", shown_by="model.layers.1.self_attn"),
    Body("llama", "LlamaDecoderLayer.forward", shown_by=LAYER),
    Body("gemma2", "Gemma2DecoderLayer.forward", shown_by=LAYER),
    Body("llama", "LlamaForCausalLM.forward"),
    Body("gemma2", "Gemma2ForCausalLM.forward"),
]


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
def test_an_edit_is_declined_or_computed_right(body, device, monkeypatch, tmp_path):
    plain = build(body.family, device, experts="grouped_mm" if body.inputs is routed else "eager").get_submodule(
        body.part
    )
    file = importlib.import_module(f"transformers.models.{body.family}.modeling_{body.family}")
    *path, name = body.function.split(".")
    owner = functools.reduce(getattr, path, file)
    original = written_function(getattr(owner, name))
    with torch.device(device):
        batches = [batch(device=device)] if body.inputs is None else [body.inputs(size) for size in SIZES]
    shown_by = body.shown_by or ""
    assert shown_by in patch(copy.deepcopy(plain)).swapped

    tried, wrong = 0, []
    for number, mutant in enumerate(mutants(original, SEED)):
        (source := tmp_path / f"mutant_{number}.py").write_text(mutant.text)
        exec(compile(mutant.text, source, "exec"), vars(file), defined := {})
        monkeypatch.setattr(owner, name, defined[name])
        if (wanted := plain_results(plain, batches)) is None:
            continue
        patch(ours := copy.deepcopy(plain))
        try:
            for inputs, want in zip(batches, wanted, strict=True):
                assert_same(results(ours, inputs), want)
        except Exception as error:
            wrong.append(f"{mutant.edit}: {error!r:.150}")
        if (tried := tried + 1) == EDITS:
            break
    assert tried and not wrong, "\n".join(wrong)
