"""A sample of the sweep, and that the sweep tells when something is wrong."""

import os
import random

import pytest
import torch

from liger_kernels._runtime import dispatch
from liger_kernels.patching.head.lazy_logits import LazyLogits

from . import results, table
from .compare import compare
from .results import CANNOT_TRAIN, CAUSAL, CRASHED, IMAGE_TEXT, NOT_SHRUNK, RIGHT, WRONG, Result
from .tiny import TYPES, build

#: Their loss must be fused. Between them they have a scale, a cap, a loss by hand, and a language model inside.
FUSED = {
    CAUSAL: "glm4_moe glm_moe_dsa minimax_m2 ernie4_5_moe deepseek_v32 seed_oss nemotron_h cohere2 bart inkling2_text",
    IMAGE_TEXT: "mistral3 mistral4 kimi_k25 nemotron_h_omni",
}
NAMED = [(name, kind) for kind, names in FUSED.items() for name in names.split() if name in TYPES[kind]]
#: Set SWEEP_SEED for another sample.
_random = random.Random(os.environ.get("SWEEP_SEED", "0"))
SAMPLE = [(name, kind) for kind, size in ((CAUSAL, 10), (IMAGE_TEXT, 5)) for name in _random.sample(TYPES[kind], size)]


@pytest.fixture(autouse=True)
def _as_in_a_worker(monkeypatch):
    """The interpreter would take minutes, and other tests are of the kernels. An accelerator keeps them."""
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", dispatch.KERNEL_DEVICES - {"cpu"})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "kind"), NAMED)
def test_the_loss_is_fused_and_right(device, model_type, kind):
    result = compare(model_type, kind, device)
    assert (result.verdict, result.detail, result.why_loss_stays) == (RIGHT, "", "")
    assert result.is_deferred and "padded" in result.steps


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "kind"), [task for task in SAMPLE if task not in NAMED])
def test_a_sample_is_right(device, model_type, kind):
    result = compare(model_type, kind, device)
    if result.verdict in (NOT_SHRUNK, CANNOT_TRAIN):
        pytest.skip(f"{result.verdict}: {result.detail}")
    assert result.verdict == RIGHT, result.detail


def test_a_tiny_model_keeps_each_kind_of_layer():
    assert set(build("qwen3_next").config.layer_types) == {"linear_attention", "full_attention"}
    assert [hasattr(layer.mlp, "experts") for layer in build("deepseek_v3").model.layers] == [False, True]


@pytest.mark.parametrize(("scale_and_cap", "verdict"), [(lambda _: (1.0, None), WRONG), (lambda _: 1 / 0, CRASHED)])
def test_a_fault_is_found(device, monkeypatch, scale_and_cap, verdict):
    monkeypatch.setattr(LazyLogits, "scale_and_cap", scale_and_cap)
    assert compare("granite", CAUSAL, device).verdict == verdict


def test_the_page_and_the_file(tmp_path):
    found = [
        Result("one", CAUSAL, RIGHT, ran={"model": ["skip_padding"], "experts": ["glu"]}),
        Result("two", IMAGE_TEXT, RIGHT, has_image=True, why_loss_stays="it reads a | b"),
        Result("three", CAUSAL, WRONG, "by much"),
    ]
    for result in found:
        results.append(tmp_path / "results", result)
    assert list(results.read(tmp_path / "results").values()) == found
    lines = table.page(found).splitlines()
    assert "| one | ✓ |  |  |  |  | ✓ |  | ✓ |" in lines and "| two | ✓ |  |  |  |  |  |  |  |  |" in lines
    assert "| two | it reads a \\| b |" in lines and "| three | wrong: by much |" in lines
