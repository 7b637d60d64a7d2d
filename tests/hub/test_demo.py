import json
import re

import pytest
import torch

from .harness import PROGRAMS, ROOT, python, unavailable

pytestmark = pytest.mark.slow

DEMO = ROOT / "examples" / "demo.py"


def run_demo(build, **variables):
    return python(PROGRAMS / "demo.py", DEMO, "--build", build, "--tokens", 2, OMP_NUM_THREADS=1, **variables)


def numbers(pattern, output):
    return [float(number) for number in re.search(pattern, output).groups()]


def check_figures(output):
    """An accelerator runs the demo in bf16, and a CPU in fp32."""
    in_bf16 = torch.accelerator.is_available()
    difference, largest = numbers(r"at most (\S+); the largest logit is (\S+)\.", output)
    assert difference < largest * (0.1 if in_bf16 else 1e-4)
    eager_loss, loss = numbers(r"Eager:   loss (\S+)\nKernels: loss (\S+)\n", output)
    assert loss == pytest.approx(eager_loss, rel=2**-6 if in_bf16 else 1e-5)
    difference, norm = numbers(r"differ by (\S+) in norm; their norm is (\S+)\.", output)
    assert 0 < difference < norm * (0.1 if in_bf16 else 1e-4)


def check_launches(output, **in_a_pass):
    """Two forward passes generate, and the third trains. The fused loss computes its gradients in its forward."""
    launches = json.loads(re.search(r"^launches: (.*)", output, re.MULTILINE)[1])
    for op, count in in_a_pass.items():
        assert launches[f"{op} forward"] == 3 * count
        assert launches[f"{op} backward"] >= count
    assert launches["token_stats forward"] >= 1


def check_last_step(output, family, norms, blocks):
    assert "The last training step:" in output and "not run" not in output
    assert f" 1 x {family}ForCausalLM: fused_linear_cross_entropy\n" in output
    assert f" {norms} x {family}RMSNorm: rms_norm\n" in output
    assert f" {blocks} x {family}Attention: rope\n" in output
    assert f" {blocks} x {family}MLP: glu\n" in output


def test_offline_it_says_so_and_uses_a_random_model(build, stack, tmp_path):
    output = run_demo(build, path=stack, HF_HUB_CACHE=tmp_path / "empty")
    assert "a small random Qwen3, because the Hub is offline" in output
    check_figures(output)
    check_launches(output, norm=5, norm_rope=2, glu=2)
    check_last_step(output, "Qwen3", norms=9, blocks=2)


def test_the_default_model_says_and_learns_what_eager_does(build):
    output = run_demo(build, HF_HUB_OFFLINE=0)
    if "the Hub is offline" in output:
        unavailable("the demo's default model cannot be downloaded")
    assert "Kernels: 'The capital'" in output
    assert "2 of 2 tokens are the same" in output
    check_figures(output)
    check_launches(output, norm=61, rope=30, glu=30)
    check_last_step(output, "Llama", norms=61, blocks=30)


@pytest.mark.parametrize("model", ["nobody/nothing", "forbidden/model"])
def test_a_model_that_the_hub_refuses_is_an_error(model, build, hub_variables):
    output = python(DEMO, "--build", build, "--model", model, fails=True, **hub_variables)
    assert f"error: --model: {model}" in output
