"""Random sequences of ordinary actions on a plain and a patched model, which are compared after each.

`LIGER_KERNELS_SEQUENCES=20` runs that many sequences for each family, in more families. A failure lists its actions.
"""

import copy
import os
import pickle
import random
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import liger_kernels

from .models import assert_same_gradients, batch, build, checkpointed, with_lora

N_SEEDS, N_ACTIONS = int(os.environ.get("LIGER_KERNELS_SEQUENCES", 0)), 10
FAMILIES = ["qwen3", "qwen3_moe", "qwen3_5_text", "deepseek_v3"]
MORE_FAMILIES = ["llama", "gemma2", "nemotron", "olmo2", "phi3", "gpt_oss", "llama4_text", "falcon_h1"]
SWITCHES = ("rope", "rms_norm", "glu", "causal_conv", "fuse_layers", "fused_linear_cross_entropy")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@dataclass
class Subject:
    """An action gets each of the two, with the same random numbers."""

    model: nn.Module
    is_ours: bool
    is_patched: bool = False
    history: list[str] = field(default_factory=list)

    @property
    def is_wrapped(self):
        return hasattr(self.model, "merge_and_unload")

    @property
    def inner(self):
        return self.model.get_base_model() if self.is_wrapped else self.model


def wrap_in_peft(subject, rng):
    if subject.is_wrapped:
        return None
    linears = {name.rpartition(".")[2] for name, part in subject.model.named_modules() if type(part) is nn.Linear}
    refused_by_peft = {"out_proj"} if subject.model.config.model_type == "falcon_h1" else set()
    names = sorted(linears - {"lm_head", "router"} - refused_by_peft)
    targets = rng.sample(names, rng.randint(1, len(names)))
    settings = rng.choice([{}, {}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}, {"lora_dropout": 0.25}])
    if any("experts" in name for name, _ in subject.model.named_modules()):
        # PEFT takes an MLP's names for the experts' too. It adapts both halves or none, with no DoRA or dropout.
        of_mlp = {"gate_proj", "up_proj", "down_proj"}
        with_mlp = sorted(of_mlp & linears) if of_mlp & {*targets} and settings.keys() <= {"modules_to_save"} else []
        targets = [name for name in targets if name not in of_mlp] + with_mlp or ["o_proj"]
    settings["target_modules"] = targets
    is_training = subject.model.training
    subject.model = with_lora(subject.model, **settings).train(is_training)
    return settings


def merge(subject, rng):
    if not subject.is_wrapped:
        return None
    how = rng.choice(["merge_adapter", "unmerge_adapter", "merge_and_unload"])
    unloaded = getattr(subject.model, how)()
    subject.model = unloaded or subject.model
    return how


def freeze(subject, rng):
    part, learns = rng.choice(["", "", "norm", "embed", "lm_head", "mlp", "attn", "_proj"]), rng.random() < 0.5
    for name, parameter in subject.model.named_parameters():
        if part in name and (part or learns or rng.random() < 0.5):
            parameter.requires_grad_(learns)
    return part, learns


def checkpoint(subject, rng):
    reentrant = rng.choice([None, False, False, True])
    if reentrant is None:
        subject.inner.gradient_checkpointing_disable()
    else:
        checkpointed(subject.inner, reentrant=reentrant)
    return {"reentrant": reentrant}


def deepcopy(subject, rng):
    subject.model = copy.deepcopy(subject.model)


def pickle_and_load(subject, rng):
    """The plain model does not pickle with transformers' own hooks in it. The histories show if only one failed."""
    try:
        saved = pickle.dumps(subject.model)
    except (AttributeError, pickle.PicklingError):
        return "it does not pickle"
    subject.model = pickle.loads(saved)


def cast(subject, rng):
    """By way of 16 bits, so that the values change. `test_dtypes` compares the steps in those."""
    subject.model.to(dtype := rng.choice([torch.bfloat16, torch.float16, torch.float64])).float()
    return dtype


def resize_embeddings(subject, rng):
    if type(subject.inner.get_output_embeddings()) is not nn.Linear:
        return None
    subject.inner.resize_token_embeddings(size := rng.choice([61, 64, 75]), mean_resizing=False)
    return size


def _scale_output(module, inputs, output):
    return (output[0] * 0.9, *output[1:]) if isinstance(output, tuple) else output * 0.9


def _scale_input(module, inputs):
    return (inputs[0] * 1.1, *inputs[1:]) if inputs and inputs[0].is_floating_point() else None


def _detach_output(module, inputs, output):
    return (output[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()


def add_hook(subject, rng):
    names = [name for name, _ in subject.inner.named_modules() if name not in ("", "model")]
    name, hook = rng.choice(names), rng.choice([_scale_output, _scale_input, _detach_output])
    module = subject.inner.get_submodule(name)
    (module.register_forward_pre_hook if hook is _scale_input else module.register_forward_hook)(hook)
    return name, hook.__name__


def switch_mode(subject, rng):
    return subject.model.train(not subject.model.training or rng.random() < 0.3).training


def patch_again(subject, rng):
    switches = dict.fromkeys(rng.sample(SWITCHES, rng.choice([0, 0, 1, 2])), False)
    if subject.is_ours:
        subject.is_patched = bool(liger_kernels.patch(subject.model, **switches).swapped)
    return switches


def undo(subject, rng):
    liger_kernels.unpatch(subject.model)
    subject.is_patched = False


WEIGHTS = {
    wrap_in_peft: 3, merge: 2, freeze: 3, checkpoint: 2, deepcopy: 1, pickle_and_load: 2, cast: 1,
    resize_embeddings: 1, add_hook: 3, switch_mode: 2, patch_again: 3, undo: 1,
}  # fmt: skip


def outcome_of(model, inputs):
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**inputs)
    if output.loss.requires_grad:
        output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_alike(ours, plain, inputs, launches):
    assert ours.history == plain.history
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    want, want_gradients = outcome_of(plain.model, inputs)
    launches.clear()
    got, got_gradients = outcome_of(ours.model, inputs)
    assert bool(launches) == ours.is_patched
    torch.testing.assert_close(got.loss, want.loss, rtol=1e-5, atol=0)
    if not ours.model.training:
        torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert got_gradients.keys() == want_gradients.keys()
    if want_gradients:
        assert_same_gradients(got_gradients, want_gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES + MORE_FAMILIES * bool(N_SEEDS))
@pytest.mark.parametrize("seed", range(N_SEEDS) or [2])  # with this one, the four families meet every action
def test_a_patched_model_follows_the_plain_one(device, launches, name, seed):
    rng, model = random.Random(f"{name} {seed}"), build(name, device, experts=None)
    plain, ours = Subject(model, is_ours=False), Subject(copy.deepcopy(model), is_ours=True, is_patched=True)
    liger_kernels.patch(ours.model)
    for action in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=N_ACTIONS):
        choices = rng.getrandbits(32)
        for subject in (plain, ours):
            torch.manual_seed(choices)
            subject.history.append(f"{action.__name__}: {action(subject, random.Random(choices))}")
        print(plain.history[-1])
        inputs = batch(name, device)
        if any("lora_dropout" in done for done in plain.history):  # without the padding, other masks are drawn
            inputs["attention_mask"] = None
        assert_alike(ours, plain, inputs, launches)


def _dtypes(value):
    return [each.dtype for each in (value if isinstance(value, tuple) else (value,)) if isinstance(each, torch.Tensor)]


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["bf16", "autocast", "autocast over bf16 with fp32 norms"])
@pytest.mark.parametrize("name", FAMILIES + MORE_FAMILIES * bool(N_SEEDS))
def test_dtypes(device, name, mix):
    """Each module returns what the one that it replaces returns: when all are watched, and when they are fused."""
    plain, inputs = build(name, device, experts=None), batch(name, device)
    if mix != "autocast":
        for key, parameter in plain.named_parameters():
            parameter.data = parameter.data if "fp32" in mix and "norm" in key else parameter.data.bfloat16()
    ours = copy.deepcopy(plain)
    liger_kernels.patch(ours)

    def seen_in(model, suffix):
        seen, names = {}, {part: key for key, part in model.named_modules() if type(part).__name__.endswith(suffix)}
        hooks = [part.register_forward_hook(lambda m, _, y: seen.update({names[m]: _dtypes(y)})) for part in names]
        with torch.autocast(device.type, torch.bfloat16, enabled=mix != "bf16"):
            output = model(**inputs, **{"skip_logits": False} if model is ours else {})
        for hook in hooks:
            hook.remove()
        return seen, output.loss.dtype, output.logits.dtype

    for suffix in (
        "DecoderLayer",
        ("Norm", "NormGated", "MLP", "Attention", "Experts", "Block", "Net", "DecoderLayer"),
    ):
        assert seen_in(ours, suffix) == seen_in(plain, suffix)
