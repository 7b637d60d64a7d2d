"""A patched model under tracers, and with tensors, labels and numbers that its plain model takes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import liger_kernels

from ..runtime.test_memory import Wrapped, in_turn, negated, pending, stepped  # noqa: F401
from .models import assert_same_gradients, assert_same_step, batch, outcome, pair, step, with_lora

close = torch.testing.assert_close


def unpadded(device, ignored=0):
    """With a whole mask, since transformers would read the values of any other."""
    ids = torch.randint(3, 60, (2, 5), device=device)
    mask = torch.ones(2, 1, 5, 5, dtype=torch.bool, device=device).tril()
    labels = ids.masked_fill(torch.arange(5, device=device) < ignored, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def loss_of(model):
    return lambda parameters, inputs: (
        torch.func.functional_call(model, parameters, (), inputs | {"use_cache": False}).loss
    )


@pytest.mark.slow
def test_make_fx_of_a_step_holds_for_another_batch(device):
    plain, ours = pair("qwen3", device)
    parameters, inputs = dict(ours.named_parameters()), unpadded(device)

    def both_passes(parameters, inputs):
        loss = loss_of(ours)(parameters, inputs)
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    loss, grads = make_fx(both_passes)(parameters, unpadded(device, ignored=3))(parameters, inputs)
    want, want_grads = step(plain, inputs)
    close(loss, want.loss)
    assert_same_gradients(dict(zip(parameters, grads, strict=True)), want_grads)


@pytest.mark.slow
@pytest.mark.parametrize("is_made_fake", [False, True])
def test_a_step_under_fake_mode(device, launches, is_made_fake):
    """A memory estimator builds the model under the mode, or brings a real one."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    if is_made_fake:
        config, kind = pair("qwen3")[0].config, type(pair("qwen3")[0])
        with mode, device:
            ours = kind(config).train()
            assert "rms_norm" in str(liger_kernels.patch(ours))
    else:
        _, ours = pair("qwen3", device)
    launches.clear()
    with mode:
        loss = ours(**unpadded(device)).loss
        grads = torch.autograd.grad(loss, list(ours.parameters()))
    assert loss.shape == () and all(isinstance(each, FakeTensor) for each in (loss, *grads)) and not launches
    assert "FakeTensorMode" in outcome(ours, "rms_norm")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_sample_s_gradients(device):
    plain, ours = pair("llama", device)
    parameters = {name: parameter.detach() for name, parameter in ours.named_parameters()}
    samples = {name: tensor[:, None] for name, tensor in unpadded(device).items()}
    grads = torch.vmap(torch.func.grad(loss_of(ours)), (None, 0))(parameters, samples)
    _, want = step(plain, {name: tensor[1] for name, tensor in samples.items()})
    assert_same_gradients({name: grad[1] for name, grad in grads.items()}, want)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3 with LoRA", "qwen3_moe"])
def test_hooks_and_collectives_around_the_fused_nodes(device, pending, launches, name):  # noqa: F811
    plain, ours = pair(name.split()[0], device)
    if "LoRA" in name:
        plain, ours = with_lora(plain), with_lora(ours)
    inputs = batch(device=device)
    _, want = step(plain, inputs)
    step(ours, inputs)
    kernels = sorted(launches)

    class Collective(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: pending(x.detach()))

    ours.get_input_embeddings().register_forward_hook(lambda module, _, x: Collective.apply(x))
    ours.get_decoder().layers[0].register_forward_hook(lambda module, _, x: Collective.apply(x))
    disguise = in_turn(stepped, negated, pending, Wrapped, stepped)

    def unpack(tensor):
        """torch's own nodes get theirs as they were: attention's needs a contiguous last axis."""
        is_ours = isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)
        return disguise(tensor) if is_ours else tensor

    launches.clear()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert_same_gradients(step(ours, inputs)[1], want)
    assert set(launches) == set(kernels)


def modules(device):
    plain, ours = (model.model.layers[0] for model in pair("llama", device))
    layer_norm = nn.Sequential(nn.LayerNorm(32, device=device))
    assert "layer_norm" in str(liger_kernels.patch(layer_norm))
    return {
        "rms_norm": (ours.input_layernorm, plain.input_layernorm),
        "mlp": (ours.mlp, plain.mlp),
        "layer_norm": (layer_norm[0], nn.LayerNorm(32, device=device)),
    }


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(device, layout):
    x = torch.nested.nested_tensor([torch.randn(2, 32), torch.randn(3, 32)], layout=layout, device=device)
    for name, (ours, plain) in modules(device).items():
        if name != "rms_norm" or layout == torch.jagged:  # which torch cannot square
            close(ours(x).unbind(), plain(x).unbind())
    if layout == torch.strided:
        with pytest.raises(TypeError, match=r"^x is a nested tensor"):
            liger_kernels.rms_norm(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "traced",
    [
        lambda module, _: torch.fx.symbolic_trace(nn.Sequential(module)),
        torch.jit.trace,
        lambda module, _: torch.vmap(module),
        lambda module, _: torch.func.grad(lambda x: module(x).sin().sum()),
    ],
    ids=["symbolic_trace", "jit.trace", "vmap", "grad"],
)
def test_a_traced_module(device, traced):
    example, x = torch.randn(2, 2, 32, device=device)
    for ours, plain in modules(device).values():
        close(traced(ours, example)(x), traced(plain, example)(x))


@pytest.mark.parametrize(("eps", "takes_kernel"), [(np.float32(0.1), True), (torch.tensor(0.1), False), (-1e-4, False)])
def test_an_eps_that_is_no_positive_float(device, eps, takes_kernel):
    plain, ours = pair("qwen3", device)
    for module in (*plain.modules(), *ours.modules()):
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = eps
    assert_same_step(ours, plain, batch(device=device))
    assert (outcome(ours, "rms_norm") == "ran") == takes_kernel


TAKEN = {
    "a bare row": lambda ids: {"input_ids": ids[:1], "labels": ids[0]},
    "flat": lambda ids: {"labels": ids.flatten()},
    "one more axis": lambda ids: {"labels": ids[:, None]},
    "a column of shift_labels": lambda ids: {"labels": ids, "shift_labels": ids[..., None]},
    "NumPy's ignore_index": lambda ids: {"labels": ids, "ignore_index": np.int64(ids[0, 2].item())},
    "a tensor as ignore_index": lambda ids: {"labels": ids, "ignore_index": ids[0, 2].cpu()},
}


@pytest.mark.parametrize("arguments", TAKEN.values(), ids=TAKEN)
def test_labels_that_transformers_takes(device, launches, arguments):
    (plain, ours), ids = pair("llama", device), unpadded(device)["input_ids"]
    assert_same_step(ours, plain, {"input_ids": ids} | arguments(ids))
    assert "token_kernel" in launches


SPOILT = {
    "list": torch.Tensor.tolist,
    "array": lambda ids: ids.cpu().numpy(),
    "booleans": torch.Tensor.bool,
    "floats": torch.Tensor.float,
    "transposed": torch.Tensor.t,
    "short": lambda ids: ids[:, 1:],
    "beyond the vocabulary": lambda ids: torch.where(ids % 2 == 0, -100, ids + 64),
}


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
@pytest.mark.parametrize("spoil", SPOILT.values(), ids=SPOILT)
def test_bad_labels_are_named(device, formulas, name, spoil):
    (_, ours), ids = pair("llama", device), torch.arange(10, device=device).view(2, 5)
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        ours(**{"input_ids": ids, "labels": ids, name: spoil(ids)})
