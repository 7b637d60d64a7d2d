"""Run the examples under "Three ways in" as they are written, and compare their results with eager PyTorch.

It prints nothing of its own.
"""

import copy
import re
import sys
from pathlib import Path

import torch
from kernels import get_kernel, use_kernel_mapping
from transformers import AutoModelForCausalLM
from watch import assert_close, assert_ran, launches, save_small_llama, unswap

import liger_kernels

section = re.search(r"^## Three ways in\n(.*?)(?=^## |\Z)", Path(sys.argv[1]).read_text(), re.M | re.S)[1]
mapping, use_kernels, own_code = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)

# A directory of the model's name takes the place of the download.
(name,) = set(re.findall(r'from_pretrained\("(.+?)"', section))
save_small_llama(name)
build = get_kernel("kernels-community/liger_kernels", version=1)
use_kernels_of_the_build, alternatives = re.subn(r"import liger_kernels  # or: ", "import kernels; ", use_kernels)
assert alternatives == 1


def run(example, package, ops):
    scope = {"__name__": "__main__"}
    with use_kernel_mapping({}, inherit_mapping=False), launches(package) as record:
        exec(compile(example, "README.md", "exec"), scope)
    assert_ran(record, ops)
    unswap(scope["model"])  # On kernels 0.16 a swapped rotary function would reach the eager model too.
    return scope, record


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_matches_eager(scope, package):
    eager = AutoModelForCausalLM.from_pretrained(name, use_kernels=False).to(scope["device"])
    with launches(package) as record:
        expected = eager(scope["tokens"], labels=scope["tokens"])
        expected.loss.backward()
    assert not record
    assert_close(scope["logits"], expected.logits)
    assert_close(gradients(scope["model"]), gradients(eager))


scope, _ = run(mapping, build, ["norm"])
assert_matches_eager(scope, build)

for example, package in ((use_kernels, liger_kernels), (use_kernels_of_the_build, build)):
    scope, record = run(example, package, ["norm", "rope", "glu"])
    assert_ran(record, ["token_stats"], ["forward"])  # The fused loss computes its gradients there too.
    report = package.last_step(scope["model"])
    fused = {"fused_linear_cross_entropy", "glu", "norm + projections", "residual + norm + MLP"}
    assert fused <= {part.kernel for part in report.ran}, report
    assert not report.not_run, report
    assert_matches_eager(scope, package)

scope, _ = run(own_code, build, ["glu"])
assert_close(scope["hidden"], torch.nn.functional.rms_norm(scope["x"], (64,), eps=1e-6))
eager = copy.deepcopy(scope["model"])
eager.zero_grad()
expected = eager(scope["hidden"])
expected.sum().backward()
assert_close(scope["out"], expected)
assert_close(gradients(scope["model"]), gradients(eager))
