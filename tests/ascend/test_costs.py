"""The cost model tells a worse kernel from a better one, and the tiles that were chosen by it are sound."""

import shutil

import pytest
import torch

import liger_kernels as lk
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS

from ..oracle import check_spec
from . import needs

needs.ascend_compilers()
needs.environment("llvm-19")
needs.require(shutil.which("gcc"), "gcc")

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from .capture import calls_of  # noqa: E402
from .cases import CASES  # noqa: E402
from .cases.case import Case  # noqa: E402
from .cases.step import rope  # noqa: E402
from .costs.estimate import estimate, memory_time  # noqa: E402
from .faults import faults  # noqa: E402
from .lowered import running_lowered  # noqa: E402
from .sweep import launches, planning_for  # noqa: E402

ROWS, WIDTH = 480, 2560


@triton.jit
def exponentials(X, Y, n_rows, WIDTH: tl.constexpr, COLS: tl.constexpr):
    for row in range(tl.program_id(0), n_rows, tl.num_programs(0)):
        for start in range(0, WIDTH, COLS):
            cols = start + tl.arange(0, COLS)
            x = tl.load(X + row * WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
            tl.store(Y + row * WIDTH + cols, tl.exp(x).to(tl.bfloat16), mask=cols < WIDTH)


def cost_with(cols):
    x = torch.empty(8, dtype=torch.bfloat16)
    (call,) = calls_of(exponentials[(48,)], x, x, ROWS, WIDTH, cols)
    return estimate(call)


def test_padding_and_short_copies_cost_more_for_the_same_bytes():
    exact, padded, short = cost_with(WIDTH), cost_with(8192), cost_with(64)
    assert exact.memory == padded.memory == short.memory == memory_time(2 * ROWS * WIDTH * 2)
    assert padded.vector > 2 * exact.vector and padded.time > exact.time
    assert short.time > 5 * exact.time
    assert (exact.burst, short.burst) == (2 * WIDTH, 128)


@pytest.mark.parametrize(("width", "keep"), [(6784, True), (7360, False)])
def test_the_widest_unpadded_rows_fit(width, keep):
    """The sweep looks for the planner's limits at powers of two alone."""
    case = next(case for case in CASES if case.name == "rms_norm")
    with planning_for("Ascend910B1"):
        backward = launches(case, torch.bfloat16, width)[1]
        wider = launches(case, torch.bfloat16, width + 64)[1]
    assert (backward.named["COLS"], backward.named["KEEP"]) == (width, keep)
    assert (wider.named["COLS"], wider.named.get("KEEP")) != (width + 64, keep)
    assert faults(backward) == []


def gemmas_with_a_residual(new, rows, width):
    return lk.add_rms_norm(new(rows, width), new(rows, width), new(width), offset=1.0, rounding="gemma")


def with_an_fp32_weight(new, rows, width):
    return lk.rms_norm(new(rows, width), new(width, dtype=torch.float32))


@pytest.mark.parametrize(
    ("run", "width", "number"),
    [(gemmas_with_a_residual, 2560, 0), (gemmas_with_a_residual, 7168, 0), (with_an_fp32_weight, 6656, 1)],
)
def test_the_norms_that_need_more_room_fit(run, width, number):
    with planning_for("Ascend910B1"):
        calls = launches(Case(run.__name__, run, [width]), torch.bfloat16, width)
    assert faults([call for call in calls if call.name != "norm_row_means_kernel"][number]) == []


def test_rope_takes_whole_heads_of_several_tokens_in_one_copy():
    llamas_heads = 32, 8, 128
    with planning_for("Ascend910B1"):
        forward, *_ = launches(Case("rope", rope, [llamas_heads]), torch.bfloat16, llamas_heads)
    assert forward.named["DENSE"] and forward.named["K_STEPS"] > 1 and estimate(forward).burst >= 512


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("rms_norm", {"hidden": 896}), ("add_rms_norm", {"hidden": 7168}), ("rope", {"heads": 12, "head_size": 128})],
)
def test_tiles_that_are_no_power_of_two_give_the_right_numbers(target, name, sizes):
    """Upstream Triton's interpreter cannot run these."""
    op = next(op for op in SPECS if op.name == name)
    target("Ascend910B1")
    with running_lowered():
        check_spec(op, op.inputs(SMALL.but(tokens=11, **sizes).on("cpu", torch.bfloat16)), torch.bfloat16)


def test_heads_that_lie_apart_give_the_right_numbers(target):
    op = next(op for op in SPECS if op.name == "rope")
    q, k, cos, sin = op.inputs(SMALL.but(tokens=11, heads=28, head_size=128).on("cpu", torch.bfloat16))
    target("Ascend910B1")
    with running_lowered():
        check_spec(op, (q.detach().contiguous().requires_grad_(), k, cos, sin), torch.bfloat16)
