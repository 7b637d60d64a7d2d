"""Routed experts: when the routing is ours, and what it does with the experts of other ranks."""

import copy
from functools import partial, partialmethod

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import moe

import liger_kernels
from liger_kernels.fused.experts import Routing, routed
from liger_kernels.patching.modules import experts

from ..oracle import DTYPES, check, randn
from .models import assert_same_step, batch, build, pair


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
    assert ("embedding_kernel" in launches) == (change is None)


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


@pytest.mark.parametrize("dtype", DTYPES)
def test_routing_leaves_out_the_experts_of_other_ranks(device, dtype):
    """Grouped matmuls write nothing in those rows, in either direction."""
    choices = torch.randint(5, (40, 2), device=device)

    def ours(x, shares, first, second):
        def layer(weights, rows, ends):
            rows = rows.clone()
            rows.register_hook(lambda gradient: torch.cat((gradient[: ends[-1]], gradient[ends[-1] :] * torch.nan)))
            parts = rows.tensor_split(ends.tolist())
            unwritten = rows.new_full((len(parts[-1]), weights.shape[2]), torch.nan)
            return torch.cat([*map(torch.mm, parts, weights), unwritten])

        return routed(x, Routing(choices, shares, 3), up=partial(layer, first), down=partial(layer, second))

    def dense(x, shares, first, second):
        weights = (F.one_hot(choices.to(x.device), 5)[..., :3] * shares[..., None]).sum(1)
        return (x @ first @ second * weights.T[..., None]).sum(0)

    shapes = (40, 24), (40, 2), (3, 24, 8), (3, 8, 24)
    check(ours, dense, *(randn(*shape, dtype=dtype, device=device) for shape in shapes))


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_the_experts_gate_can_be_replaced_after_patching(device, implementation):
    plain, ours = pair("qwen3_moe", device, experts=implementation)
    for model in (plain, ours):
        model.model.layers[0].mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0].tanh()
    assert_same_step(ours, plain, batch(device=device))
