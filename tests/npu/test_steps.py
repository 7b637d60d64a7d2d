"""Whole steps on the stand-in have the CPU's values, and no costly op that the plain model's lack."""

import copy
from functools import partial
from typing import NamedTuple

import kernels
import pytest
import torch

import liger_kernels

from ..oracle import assert_accurate, recording
from ..patching.models import assert_same_gradients, batch_of, build, checkpointed, outcome, with_lora
from . import fused_ops
from .costs import added, costly_ops

BF16 = torch.bfloat16
#: What a user trains in: the weights' dtype, and whether under autocast.
PRECISIONS = {"fp32": (torch.float32, False), "bf16": (BF16, False), "autocast": (torch.float32, True)}
PADDED, WHOLE = ("xxXXXX", "xXX..."), ("XXXX", "XXXX")
LAYERS = {"norm_forward_kernel", "norm_backward_kernel", "glu_kernel"}


class Step(NamedTuple):
    loss: torch.Tensor
    grads: dict
    costly: dict
    launched: set  #: the names of our kernels and of torch_npu's ops


def on_npu(model):
    return copy.deepcopy(model).to("npu")


def moved(inputs, device):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model, inputs, *, autocast=False):
    inputs = moved(inputs, model.device)
    with costly_ops() as costly, recording() as launched, fused_ops.calls() as fused:
        with torch.autocast(model.device.type, BF16, enabled=autocast):
            loss = model.train()(**inputs, use_cache=False).loss
        loss.backward()
    grads = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    return Step(loss.detach().cpu(), grads, costly, {*launched, *fused})


def joined(grads):
    return torch.cat([grad.float().flatten() for grad in grads.values()])


def assert_as_good_as_plain(ours, plain, inputs, *, autocast=False):
    """`plain` is on the CPU, where it gives the truth in fp32. A copy of it runs on the stand-in."""
    exact = step(copy.deepcopy(plain).float(), inputs)
    got, theirs = (step(model, inputs, autocast=autocast) for model in (ours, on_npu(plain)))
    if plain.dtype == torch.float32 and not autocast:
        torch.testing.assert_close(got.loss, exact.loss)
        assert_same_gradients(got.grads, exact.grads)
    else:
        assert_accurate(got.loss, theirs.loss, exact.loss, precision=torch.finfo(BF16).eps)
        assert_accurate(joined(got.grads), joined(theirs.grads), joined(exact.grads))
    assert not theirs.launched and got.launched
    assert not added(got.costly, theirs.costly)
    return got.launched


def patched(plain, **switches):
    ours = on_npu(plain)
    liger_kernels.patch(ours, **switches)
    return ours


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rows", [PADDED, WHOLE, None], ids=["padded", "whole", "no mask"])
def test_a_dense_model(rows, precision):
    dtype, autocast = PRECISIONS[precision]
    plain, inputs = build("qwen3").to(dtype), batch_of(*rows or WHOLE)
    if rows is None:
        del inputs["attention_mask"]
    ours = patched(plain)
    assert assert_as_good_as_plain(ours, plain, inputs, autocast=autocast) >= {*LAYERS, "token_kernel"}
    assert not liger_kernels.last_step(ours).not_run
    assert outcome(ours, "skip_padding") == ("ran" if rows is PADDED else None)


@pytest.mark.usefixtures("_either_way")
def test_a_loss_of_several_chunks():
    plain = build("llama").to(BF16)
    ours = patched(plain)
    ours.register_forward_pre_hook(lambda _, inputs, named: (inputs, named | {"max_bytes": 512}), with_kwargs=True)
    assert_as_good_as_plain(ours, plain, batch_of(*PADDED))
    assert outcome(ours, "fused_linear_cross_entropy") == "ran"


def test_a_loss_from_logits():
    plain = build("llama").to(BF16)
    ours = patched(plain, fused_linear_cross_entropy=False, cross_entropy=True)
    assert_as_good_as_plain(ours, plain, batch_of(*PADDED))
    assert outcome(ours, "cross_entropy") == "ran"


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, False), (BF16, False), (BF16, True)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_padding_and_checkpointing(reentrant, dtype, autocast):
    plain = with_lora(checkpointed(build("llama").to(dtype), reentrant=reentrant))
    ours = patched(plain)
    assert_as_good_as_plain(ours, plain, batch_of(*PADDED), autocast=autocast)
    for kernel in "norm + projections", "residual + norm + MLP", "lora", "skip_padding":
        assert outcome(ours, kernel) == "ran"


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_routed_experts(dtype):
    plain = build("qwen3_moe", experts="grouped_mm", output_router_logits=False).to(dtype)
    ours = patched(plain)
    assert "expert_gate_kernel" in assert_as_good_as_plain(ours, plain, batch_of(*PADDED))
    assert outcome(ours, "routing") == "ran"


NORM_FORWARD, ATTENTION = {"npu_rms_norm", "npu_add_rms_norm"}, {"npu_fusion_attention"}
ROUTING = {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"}
THE_REST = {"npu_rms_norm_backward", "npu_swiglu", "npu_swiglu_backward", "npu_rotary_mul"}


def lora():
    return with_lora(checkpointed(build("llama").to(BF16)))


@pytest.mark.parametrize(("name", "expected"), [(None, NORM_FORWARD), ("torch_npu", NORM_FORWARD | THE_REST)])
@pytest.mark.parametrize(
    ("make", "autocast", "more"),
    [
        (lambda: build("llama").to(BF16), False, ATTENTION),
        (lora, True, ATTENTION),
        (
            lambda: build("mixtral", experts="grouped_mm", output_router_logits=False).to(BF16),
            False,
            ATTENTION | ROUTING,
        ),
    ],
    ids=["dense", "LoRA", "experts"],
)
def test_on_top_of_torch_npu(backend, name, expected, make, autocast, more):
    """By default, and with every job given to it."""
    backend(name)
    ours = patched(plain := make())
    launched = assert_as_good_as_plain(ours, plain, batch_of(*PADDED, "..xXXX"), autocast=autocast)
    in_experts_gate = {"npu_swiglu", "npu_swiglu_backward", "glu_kernel"} if ROUTING <= more else set()
    assert {each for each in launched if each.startswith("npu_")} == (expected | more) - in_experts_gate
    assert launched & LAYERS == (set() if name else {"norm_backward_kernel", "glu_kernel"} - in_experts_gate)
    assert "token_kernel" in launched and not liger_kernels.last_step(ours).not_run


def test_a_window_shorter_than_the_rows_costs_the_one_wait_for_the_mask(backend):
    """There the plain model makes its mask without reading `attention_mask`. We read it to leave the padding out."""
    backend(None)
    plain, inputs = build("mistral", sliding_window=3).to(BF16), batch_of(*PADDED)
    got, theirs, exact = (step(model, inputs) for model in (patched(plain), on_npu(plain), plain.float()))
    assert_accurate(joined(got.grads), joined(theirs.grads), joined(exact.grads))
    assert got.launched >= ATTENTION
    assert [(op.name, count) for op, count in added(got.costly, theirs.costly).items()] == [("Event.synchronize", 1)]


def test_generation():
    plain, prompts = build("qwen3").eval(), batch_of("xxxx", "..xx")
    del prompts["labels"]

    def generated(model):
        inputs = moved(prompts, model.device)
        with costly_ops() as costly:
            output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits).cpu(), costly

    with recording() as launched:
        (got, costly), (_, theirs) = generated(patched(plain)), generated(on_npu(plain))
    torch.testing.assert_close(got, generated(plain)[0])
    assert set(launched) == {"norm_forward_kernel", "norm_rope_kernel", "glu_kernel"}
    assert not added(costly, theirs)


def by_kernelize(load):
    liger_kernels.register_layers(hooks_only=True)
    return kernels.kernelize(load(use_kernels=False), mode=kernels.Mode.TRAINING)


def by_use_kernels(load):
    liger_kernels.register_layers()
    return load(use_kernels=True)


def by_patch(load):
    liger_kernels.patch(model := load(use_kernels=False))
    return model


@pytest.mark.parametrize(
    ("way_in", "expected"),
    [
        (by_kernelize, {"norm_forward_kernel", "norm_backward_kernel", "rope_kernel"}),
        (by_use_kernels, {*LAYERS, "rope_kernel", "token_kernel"}),
        (by_patch, {*LAYERS, "rope_kernel", "token_kernel"}),
    ],
)
def test_each_way_in(tmp_path, way_in, expected):
    plain = build("llama").to(BF16)
    plain.save_pretrained(tmp_path)
    ours = way_in(partial(type(plain).from_pretrained, tmp_path, device_map="npu"))
    assert assert_as_good_as_plain(ours, plain, batch_of(*PADDED)) >= expected


@pytest.mark.parametrize("switches", [{}, {"fused_linear_cross_entropy": False, "cross_entropy": True}])
def test_a_bad_label_is_named(switches):
    inputs = batch_of(*PADDED)
    inputs["labels"][0, -1] = 64
    with pytest.raises(ValueError, match="holds 64"):
        step(patched(build("llama"), **switches), inputs)
