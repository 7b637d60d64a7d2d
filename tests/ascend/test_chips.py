"""Other chips than the sweep's, on as few launches as tell them from it."""

import functools

import pytest
import torch

from . import needs

needs.ascend_compilers()

from .cases import CASES  # noqa: E402
from .chips import A2, A2_WITH_40_CORES, A3, A5  # noqa: E402
from .compiler import bind, compile_call  # noqa: E402
from .faults import faults  # noqa: E402
from .sweep import launches, planning_for  # noqa: E402

pytestmark = pytest.mark.compiles_only

BY_NAME = {case.name: case for case in CASES}
#: The ops of a Llama's or a Qwen's training step.
STEP = ["rms_norm", "add_rms_norm", "rope", "rms_norm_rope", "swiglu", "liger_fused_linear_cross_entropy"]


def planned(chip, case, size):
    with planning_for(chip.name):
        return launches(case, torch.bfloat16, size)


@functools.cache
def launches_of(chip, name):
    """At a model's size, by the hash of what Triton would compile."""
    return {bind(call)[0].hash(): call for call in planned(chip, BY_NAME[name], BY_NAME[name].sizes[0])}


def one_for_each_kernel(chip, names):
    first = {}
    for name in names:
        for call in launches_of(chip, name).values():
            first.setdefault(call.name, call)
    return list(first.values())


def assert_sound(calls, chip):
    assert calls
    found = [f"{call}\n    {fault}" for call in calls for fault in faults(call, chip=chip)]
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("chip", [A2_WITH_40_CORES, A3], ids=lambda chip: chip.name)
def test_a_chip_with_the_same_vector_cores(chip):
    """The sweep has compiled what is planned alike for both, so of that a launch of each of a step's kernels serves."""
    own = [
        call for name in BY_NAME for key, call in launches_of(chip, name).items() if key not in launches_of(A2, name)
    ]
    assert_sound(own + one_for_each_kernel(chip, STEP), chip)


@pytest.mark.parametrize("name", STEP)
def test_a_step_on_the_950(name):
    assert_sound(list(launches_of(A5, name).values()), A5)


def test_every_kernel_on_the_950():
    assert_sound(one_for_each_kernel(A5, [*STEP, *BY_NAME]), A5)


def test_a_norm_that_is_no_power_of_two_wide_on_the_950():
    assert_sound(planned(A5, BY_NAME["rms_norm"], 5120), A5)


def test_the_950_s_known_failure_is_as_the_docs_say():
    """Its compiler fails on some tiles of one padded row. When this compiles, take it out of docs/ascend.md."""
    errors = (compile_call(call, "1.2.0", chip=A5).error for call in planned(A5, BY_NAME["modulated_rms_norm"], 3072))
    assert any("Failed to run BiShengHIR pipeline" in error for error in errors)


@pytest.mark.parametrize(("chip", "cores"), [(A2_WITH_40_CORES, 40), (A3, 48), (A5, 56)])
def test_a_long_launch_has_a_program_for_each_vector_core(chip, cores):
    with planning_for(chip.name):
        (forward, *_) = launches(BY_NAME["rms_norm"], torch.bfloat16, 4096, rows=1000)
    assert forward.grid == (cores,)


def test_the_older_compiler_does_not_know_the_950():
    (call, *_) = launches_of(A5, "swiglu").values()
    assert f"Cannot find option named '{A5.name}'" in compile_call(call, "1.0.0", chip=A5).error
