"""Every launch of every case compiles for Ascend 910B, with each compiler."""

import pytest

from . import needs

needs.ascend_compilers()

from . import buffer_table, kernels  # noqa: E402
from .cases import CASES, TRAINING_STEP  # noqa: E402
from .chips import A2  # noqa: E402
from .faults import faults  # noqa: E402
from .sweep import DTYPES, sweep  # noqa: E402

pytestmark = pytest.mark.compiles_only


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(
    ("dtype", "compilers"),
    [
        pytest.param("bf16", A2.compilers, id="bf16"),
        pytest.param("fp32", ["1.0.0"], id="fp32-1.0.0"),
        pytest.param("fp32", ["1.2.0"], id="fp32-1.2.0", marks=pytest.mark.exhaustive),
        pytest.param("fp16", A2.compilers, id="fp16", marks=pytest.mark.exhaustive),
    ],
)
def test_compiles(case, dtype, compilers):
    found = {
        f"size {size}, {call}\n    {fault}": None
        for size, call in sweep(case, DTYPES[dtype])
        for fault in faults(call, case.slow_because, A2._replace(compilers=compilers))
    }
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def test_a_training_step_has_no_excuse():
    assert [case.name for case in TRAINING_STEP if case.slow_because] == []


def test_no_kernel_is_left_out():
    calls = [call for case in CASES for _, call in sweep(case, DTYPES["bf16"])]
    assert kernels.left_out(kernels.PACKAGE, calls) == [], (
        "never compiled: add a spec, or a case to tests/ascend/cases/"
    )


def test_the_docs_have_the_current_buffer_use_in_bf16():
    page = buffer_table.PAGE.read_text(encoding="utf-8")
    assert [row for row in buffer_table.rows(["bf16"]) if row not in page] == [], "run `make ascend-docs`"


@pytest.mark.exhaustive
def test_the_docs_have_the_current_buffer_table():
    assert buffer_table.PAGE.read_text(encoding="utf-8") == buffer_table.current_page(), "run `make ascend-docs`"
