"""transformers' experts in a patched model: which are fused, when, and with what on them."""

import copy
import pickle
from functools import partialmethod

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import moe

import liger_kernels
from liger_kernels._recognize.gates import gate_of
from liger_kernels.ops.expert_gate.reference import Gate
from liger_kernels.patching.modules import experts

from ..oracle import randn
from .models import (
    assert_same_gradients,
    assert_same_step,
    batch,
    build,
    checkpointed,
    hook_on,
    outcome,
    pair,
    step,
    with_lora,
)

#: Limits so low that the tiny models reach them.
CLAMPED = {"gpt_oss": {}, "deepseek_v4": {"swiglu_limit": 0.5}}


def experts_in(model):
    return [module for module in model.modules() if hasattr(module, "_apply_gate")]


def grouped_pair(name, device):
    models = pair(name, device, experts="grouped_mm", **CLAMPED.get(name, {}))
    if name == "gpt_oss":
        for model in models:
            experts_in(model)[0].limit = 0.5
    return models


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v4", "qwen3_next"])
def test_a_step_is_fused(device, launches, name):
    """With biases, transposed weights and interleaved gates; with clamps; beside shared experts."""
    plain, ours = grouped_pair(name, device)
    assert_same_step(ours, plain, batch(name, device))
    assert outcome(ours, "routing") == "ran"
    assert launches.count("expert_gate_kernel") == 2 * len(experts_in(ours))
    assert ours.state_dict().keys() == plain.state_dict().keys()


def test_a_clamped_gate_has_our_kernel_outside_training(device, launches):
    plain, ours = (experts_in(model)[0].eval() for model in grouped_pair("deepseek_v4", device))
    inputs = randn(5, 32, device=device), torch.randint(4, (5, 2), device=device), randn(5, 2, device=device)
    torch.testing.assert_close(ours(*inputs), plain(*inputs))
    assert launches == ["glu_kernel"]


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_a_pickle_is_still_fused(device, launches, name):
    plain, ours = pair(name, device, experts="grouped_mm" if name == "gpt_oss" else "eager")
    layer, block = ours.model.layers[0], "mlp" if name == "gpt_oss" else "feed_forward"
    setattr(layer, block, pickle.loads(pickle.dumps(getattr(layer, block))))
    assert_same_step(ours, plain, batch(device=device))
    assert launches.count("expert_gate_kernel") == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(device, launches, reentrant):
    plain, ours = grouped_pair("gpt_oss", device)
    inputs = batch(device=device) | {"output_router_logits": False}
    assert_same_step(checkpointed(ours, reentrant=reentrant), plain, inputs)
    assert launches.count("expert_gate_kernel") == (3 if reentrant else 2)


def test_a_hook_on_the_activation_still_fires(device):
    plain, ours = grouped_pair("qwen3_moe", device)
    for model in (plain, ours):
        experts_in(model)[0].act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_same_step(ours, plain, batch(device=device))
    assert outcome(ours, "routing") == "ran" and "hook" in outcome(ours, "glu")


class Gates(torch.nn.Module):
    limit, far, alpha = 2.0, 1e4, 1.7

    def clamped(self, both):
        gate, up = both.chunk(2, -1)
        return F.gelu(gate.clamp(max=self.limit)) * (up.clamp(-self.limit, self.limit) + 1)

    def clamped_far_away(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up.clamp(max=self.far)

    def clamped_from_below(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate.clamp(-self.far, self.far)) * up.clamp(max=self.far)

    def clamped_afterwards(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)

    def nearly_quick_gelu(self, both):
        gate, up = both.chunk(2, -1)
        return gate * torch.sigmoid(self.alpha * gate) * up

    def up_first(self, both):
        up, gate = both.chunk(2, -1)
        return F.silu(gate) * up

    def branching(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up if len(both) < 1000 else up

    def detached(self, both):
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up.detach()


def test_a_gate_is_known_by_what_it_computes_now():
    module = Gates()
    assert gate_of(module, Gates.clamped) == Gate("gelu", "halves", 2.0, 1.0)
    module.limit, module.alpha = 300, 1.702
    assert gate_of(module, Gates.clamped) == Gate("gelu", "halves", 300.0, 1.0)
    assert gate_of(module, Gates.nearly_quick_gelu) == Gate("quick_gelu")


@pytest.mark.parametrize(
    "name",
    "clamped_far_away clamped_from_below clamped_afterwards nearly_quick_gelu up_first branching detached".split(),
)
def test_a_gate_that_only_resembles_ours_is_declined(name):
    assert gate_of(Gates(), getattr(Gates, name)).startswith("its gate is its own")


@pytest.mark.parametrize("patch_last", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_keeps_no_merged_weight(device, name, patch_last):
    settings = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    plain, ours = (with_lora(model, **settings) for model in grouped_pair(name, device))
    if patch_last:
        liger_kernels.patch(ours)
    assert_same_step(ours, plain, batch(device=device))
    assert outcome(ours, "routing") == "ran"

    def copies_of_weights(model):
        kept, weights = [], [each for each in experts_in(model)[0].parameters() if each.dim() == 3]
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same):
            model(**batch(device=device))
        shapes = {each.shape for each in weights} | {each.mT.shape for each in weights}
        return {each.data_ptr() for each in kept if each.shape in shapes} - {each.data_ptr() for each in weights}

    assert copies_of_weights(plain) and not copies_of_weights(ours)
    with ours.disable_adapter(), plain.disable_adapter():
        inputs = batch(device=device)
        torch.testing.assert_close(ours(**inputs).loss, plain(**inputs).loss)


@pytest.mark.parametrize("change", [None, "hook", "merged", "two adapters", "evaluation"])
def test_patched_wrappers_never_form_the_sum_of_weight_and_adapter(device, monkeypatch, change):
    settings = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    plain, ours = (with_lora(model, **settings) for model in grouped_pair("qwen3_moe", device))
    liger_kernels.patch(ours)
    for model in (plain, ours):
        if change == "hook":
            experts_in(model)[0].register_forward_hook(lambda module, inputs, output: output * module.down_proj.std())
        elif change == "merged":
            model.merge_adapter()
            model.get_input_embeddings().requires_grad_()
        elif change == "two adapters":
            torch.manual_seed(2)
            model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
            model.base_model.set_adapter(["default", "second"])
        model.train(change != "evaluation")
    assert_same_step(ours, plain, batch(device=device))
    wrappers = {part.class_name for part in liger_kernels.last_step(ours).ran} & {"ParamWrapper"}
    assert bool(wrappers) == (change is None)
    if change is None:
        monkeypatch.setattr(torch.nn.utils.parametrize, "ParametrizationList", None)  # which registering one makes
        inputs = batch(device=device) | {"output_router_logits": False}
        got = step(checkpointed(ours), inputs)[1]
        monkeypatch.undo()
        assert_same_gradients(got, step(plain, inputs)[1])


def test_another_parametrization_of_a_weight_takes_effect(device):
    plain, ours = grouped_pair("qwen3_moe", device)
    for model in (plain, ours):
        torch.nn.utils.parametrize.register_parametrization(experts_in(model)[0], "down_proj", torch.nn.Tanh())
    assert_same_step(ours, plain, batch(device=device))
    assert outcome(ours, "routing") == "ran"


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_sends_a_token_only_to_its_experts(device, launches, top_k):
    plain, ours = pair("llama4_text", device, num_local_experts=4, num_experts_per_tok=top_k)
    assert_same_step(ours, plain, batch(device=device))
    assert outcome(ours, "routing") == "ran" and launches.count("expert_gate_kernel") == 2


@pytest.mark.parametrize("part", ["router", "experts", "experts.act_fn"])
def test_llama_4_calls_all_its_experts_under_a_hook(device, launches, part):
    plain, ours = pair("llama4_text", device)
    hook_on(f"model.layers.0.feed_forward.{part}")(ours)
    assert_same_step(ours, plain, batch(device=device))
    assert "hook" in outcome(ours, "routing") and "expert_gate_kernel" not in launches


def test_llama_4_with_a_dense_router_is_left(device, monkeypatch):
    def dense(self, x):
        logits = F.linear(x, self.weight)
        return logits.sigmoid(), logits

    model = build("llama4_text", device)
    monkeypatch.setattr(type(model.model.layers[0].feed_forward.router), "forward", dense)
    assert "do not know its router" in liger_kernels.patch(model).left["model.layers.0.feed_forward"]


@pytest.mark.parametrize("change", [None, "bias", "batched_mm", "registered", "new attribute", "evaluation"])
def test_experts_are_routed_only_while_they_are_plain(device, launches, monkeypatch, change):
    plain, ours = pair("qwen3_moe", device, experts="grouped_mm")
    if change == "registered":
        monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", moe.batched_mm_experts_forward)
    if change == "new attribute":
        monkeypatch.setattr(experts, "_KNOWN", experts._KNOWN - {"num_experts"})
        monkeypatch.setattr(experts, "_implementations", experts._implementations.__wrapped__)
    for model in (plain, ours):
        if change == "batched_mm":
            model.config._experts_implementation = change
        for each in (layer.mlp.experts for layer in model.model.layers):
            each.train(change != "evaluation")
            if change == "bias":
                each.has_bias, each.gate_up_proj_bias = True, each.gate_up_proj.detach()[..., 0]
                each.down_proj_bias = each.down_proj.detach()[..., 0]
    assert_same_step(ours, plain, batch(device=device))
    assert ("expert_gate_kernel" in launches) == (change in (None, "bias"))


@pytest.mark.parametrize("replaced", ["forward", "grouped_mm_experts_forward"])
def test_what_another_tool_replaced_still_runs(device, monkeypatch, replaced):
    plain = build("qwen3_moe", device, experts=None)
    owner = type(plain.model.layers[0].mlp.experts) if replaced == "forward" else moe
    original = getattr(owner, replaced)

    def doubled(*inputs):
        return 2 * original(*inputs)

    monkeypatch.setattr(owner, replaced, partialmethod(doubled) if replaced == "forward" else doubled)
    ours = copy.deepcopy(plain)
    assert "glu, with routing" not in liger_kernels.patch(ours).swapped.values()
    assert_same_step(ours, plain, batch(device=device))


def test_the_real_matmuls_ignore_the_rows_of_other_ranks(device):
    module = pair("qwen3_moe", device, experts="grouped_mm")[1].model.layers[0].mlp.experts.bfloat16()
    x, shares = (randn(37, width, dtype=torch.bfloat16, device=device) for width in (module.hidden_dim, 2))
    choices = torch.randint(module.num_experts + 1, (37, 2), device=device)
    here, upstream = choices < module.num_experts, torch.randn_like(x)
    results = module(x, choices, shares), module(x, choices * here, shares * here)
    got, want = ((y, *torch.autograd.grad(y, (x, shares, *module.parameters()), upstream)) for y in results)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_the_experts_gate_can_be_replaced_after_patching(device, implementation):
    plain, ours = pair("qwen3_moe", device, experts=implementation)
    for model in (plain, ours):
        model.model.layers[0].mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0].tanh()
    assert_same_step(ours, plain, batch(device=device))
