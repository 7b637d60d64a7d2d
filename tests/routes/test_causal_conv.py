"""`use_kernels=True` gives a loaded model the causal convolution, with the patch and without."""

import pytest

import liger_kernels

from ..patching.models import assert_same_gradients, batch, step


@pytest.mark.parametrize("hooks_only", [False, True])
def test_a_loaded_model_has_the_convolution(saved, device, launches, hooks_only):
    plain, load = saved("qwen3_5_text")
    inputs = batch(device=device)
    _, want = step(plain, inputs)
    liger_kernels.register_layers(hooks_only=hooks_only)
    model = load().train()
    try:
        _, got = step(model, inputs)
    finally:  # before kernels 0.17, all models share the hooks of functions
        for module in model.modules():
            for hook in vars(module).get("_kernel_funcs", {}).values():
                vars(hook).pop("forward", None)
    assert_same_gradients(got, want)
    assert launches.count("window_kernel") == 2
