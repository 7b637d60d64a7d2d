"""After `register_layers(hooks_only=True)` of either copy, nothing in transformers' table can take a hook back."""

import copy
from unittest import mock

import torch
from kernels import CUDAProperties, Device, Mode, get_kernel, kernelize, use_kernel_mapping
from torch import nn
from transformers import AutoModelForCausalLM, activations
from transformers.integrations import hub_kernels
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from watch import assert_ran, assert_swapped, assert_swaps_in_both_modes, best_device, launches, save_small_llama

import liger_kernels

DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")
ACTIVATIONS = {
    activations.SiLUActivation: "LigerSiLU",
    activations.GELUActivation: "LigerGELU",
    activations.GELUTanh: "LigerGELUTanh",
    activations.NewGELUActivation: "LigerGELUTanh",
    activations.FastGELUActivation: "LigerGELUTanh",
    activations.QuickGELUActivation: "LigerQuickGELU",
}


class Rival:
    def load(self):
        raise AssertionError("the stock table won")


class OneInput(nn.Module):
    def forward(self, x):
        return x


class Gated(nn.Module):
    def forward(self, x, gate=None):
        return x


def hooked(base, hook):
    return type(hook, (base,), {"kernel_layer_name": hook})()


def assert_every_hook_resolves(package):
    expected = {
        LlamaRMSNorm(8): "LigerRMSNorm",
        hooked(OneInput, "RMSNormZeroCentered"): "LigerRMSNormZeroCentered",
        hooked(Gated, "RMSNormGated"): "LigerRMSNormGated",
        hooked(OneInput, "SwiGLUMLP"): "LigerSwiGLUMLP",
        hooked(OneInput, "GeGLUMLP"): "LigerGEGLUMLP",
        **{activation(): layer for activation, layer in ACTIVATIONS.items()},
    }
    for device in DEVICES:
        for mode in (Mode.INFERENCE, Mode.TRAINING):
            for module, layer in expected.items():
                swapped = kernelize(copy.deepcopy(module), mode=mode, device=device, use_fallback=False)
                assert swapped.forward.__func__ is getattr(package.layers, layer).forward, (device, mode, layer)


# A rival for one GPU generation, already registered by an earlier load, beats any mapping for all of cuda.
stock = hub_kernels.get_kernel_mapping_transformers()
hopper = Device(type="cuda", properties=CUDAProperties(min_capability=90, max_capability=90))
stock["RMSNorm"] |= {hopper: {Mode.INFERENCE: Rival(), Mode.TRAINING: Rival()}, "npu": Rival()}
foreign = copy.copy(stock["MultiScaleDeformableAttention"])
hub_kernels.register_kernel_mapping_transformers()
save_small_llama("model")
tokens = torch.tensor([[1, 2, 3]], device=best_device())

for package in (liger_kernels, get_kernel("kernels-community/liger_kernels", version=1)):
    package.register_layers(hooks_only=True)
    model = AutoModelForCausalLM.from_pretrained("model", use_kernels=True).to(tokens.device)
    assert_swapped(model, package)
    with launches(package) as record:
        with torch.inference_mode():
            model(tokens)
        model.train()(tokens, labels=tokens).loss.backward()
    assert_ran(record, ("norm", "rope"))
    assert "not patched" in package.last_step(model).summary

    for capability in ((9, 0), (8, 0)):  # The rival's comes first, since kernels 0.16 keeps the first that it sees.
        with mock.patch("torch.cuda.get_device_capability", return_value=capability):
            with use_kernel_mapping({}):  # This copies the mapping, so ours must survive a deepcopy.
                assert_every_hook_resolves(package)
            assert_swaps_in_both_modes(model.eval(), package, "cuda")

assert stock["MultiScaleDeformableAttention"] == foreign
