"""The kernels as triton-ascend lowers them give the right numbers, for each op's spec."""

import dataclasses
import shutil

import pytest
import torch

from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS

from ..oracle import as_tuple, check, check_spec
from . import kernels, needs

needs.ascend_compilers()
needs.environment("llvm-19")
needs.require(shutil.which("gcc"), "gcc")

from .capture import calls_of  # noqa: E402
from .lowered import running_lowered  # noqa: E402

# In the small buffer, rows take several column tiles and each of the 48 programs several row tiles.
TILINGS = {
    "real-tiles-bf16": (None, SMALL.on("cpu", torch.bfloat16)),
    "real-tiles-fp16": (None, dataclasses.replace(SMALL, hidden=5001, head_size=128, dtype=torch.float16)),
    "small-tiles-fp32": (8192, dataclasses.replace(SMALL, tokens=53, heads=9)),
}


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)
def test_against_the_oracle(target, op, tiling):
    buffer, sizes = TILINGS[tiling]
    target("Ascend910B1", buffer)
    with running_lowered():
        check_spec(op, op.inputs(sizes), sizes.dtype)


def test_a_kernel_that_is_not_run_fails_the_oracle(target):
    target("Ascend910B1")
    with pytest.raises(AssertionError):
        calls_of(check, SPECS[0].ours, SPECS[0].eager, *SPECS[0].inputs(SMALL))


@pytest.mark.usefixtures("empty_is_zero")
def test_every_kernel_is_run(target):
    def step(op, sizes):
        outputs = [y for y in as_tuple(op.ours(*op.inputs(sizes))) if y.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])

    calls = []
    for buffer, sizes in TILINGS.values():
        target("Ascend910B1", buffer)
        calls += [call for op in SPECS for call in calls_of(step, op, sizes)]
    assert kernels.left_out(kernels.PACKAGE, calls) == [], "never run: add a spec to liger_kernels/_check/specs/"
