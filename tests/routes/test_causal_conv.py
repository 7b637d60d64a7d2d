"""`use_kernels=True` gives a loaded model the causal convolution, with the patch and without."""

import pytest

import liger_kernels

from ..patching.models import assert_same_gradients, batch, step
from ..patching.test_causal_conv import build


@pytest.mark.parametrize("hooks_only", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "mamba"])
def test_a_loaded_model_has_the_convolution(tmp_path, device, launches, name, hooks_only):
    plain, inputs = build(name, device), batch(device=device)
    plain.save_pretrained(tmp_path)
    _, want = step(plain, inputs)
    liger_kernels.register_layers(hooks_only=hooks_only)
    model = type(plain).from_pretrained(tmp_path, use_kernels=True, device_map=device).train()
    _, got = step(model, inputs)
    assert_same_gradients(got, want)
    assert launches.count("window_kernel") == 2
