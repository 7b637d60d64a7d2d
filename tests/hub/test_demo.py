import re

import pytest
import torch

from .harness import PROGRAMS, ROOT, python, unavailable

pytestmark = pytest.mark.slow

DEMO = ROOT / "examples" / "demo.py"


def run_demo(build, **variables):
    return python(PROGRAMS / "demo.py", DEMO, "--build", build, "--tokens", 2, **variables)


def check_report(output, norms, blocks):
    assert f" {norms} x RMSNorm -> LigerRMSNorm\n" in output
    assert f" {blocks} x rotary_pos_emb -> liger_rotary_pos_emb_layer\n" in output
    assert f" {blocks} x SiLU -> LigerSiLU\n" in output
    assert f"launches: {2 * (norms + blocks)}\n" in output
    difference, largest = map(float, re.search(r"at most (\S+); the largest logit is (\S+)\.", output).groups())
    assert difference < largest * (0.1 if torch.accelerator.is_available() else 1e-4)


def test_offline_it_says_so_and_uses_a_random_model(build, stack, tmp_path):
    output = run_demo(build, path=stack, HF_HUB_CACHE=tmp_path / "empty")
    assert "a small random Qwen3, because the Hub is offline" in output
    check_report(output, norms=9, blocks=2)


def test_the_default_model_says_what_eager_says(build):
    output = run_demo(build, HF_HUB_OFFLINE=0)
    if "the Hub is offline" in output:
        unavailable("the demo's default model cannot be downloaded")
    check_report(output, norms=61, blocks=30)
    assert "Kernels: 'The capital'" in output
    assert "2 of 2 tokens are the same" in output


@pytest.mark.parametrize("model", ["nobody/nothing", "forbidden/model"])
def test_a_model_that_the_hub_refuses_is_an_error(model, build, hub_variables):
    output = python(DEMO, "--build", build, "--model", model, fails=True, **hub_variables)
    assert f"error: --model: {model}" in output
