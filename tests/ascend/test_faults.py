"""Each of the sweep's checks can fail: here is a kernel for each, beside one that passes."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from . import cache, environments, kernels, needs

needs.ascend_compilers()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from .capture import calls_of  # noqa: E402
from .cases import CASES  # noqa: E402
from .cases.case import Case  # noqa: E402
from .chips import A5  # noqa: E402
from .compiler import compile_call  # noqa: E402
from .faults import faults  # noqa: E402
from .sweep import DTYPES, boundaries, launches, planning_for  # noqa: E402


@triton.jit
def sample(X, INDEX, Y, n, stride, FAULT: tl.constexpr, COLS: tl.constexpr):
    for start in range(0, n, COLS):
        cols = start + tl.arange(0, COLS)
        if FAULT == "mask":
            x = tl.load(X + cols, mask=cols != stride, other=0.0)
        elif FAULT == "gather":
            x = tl.load(X + tl.load(INDEX + cols))
        elif FAULT == "stride":
            x = tl.load(X + cols * stride)
        else:
            x = tl.load(X + cols, mask=cols < n, other=0.0)
        if FAULT == "scalar":
            x = tl.where(tl.load(INDEX + cols) < stride, x, 0.0)
        if FAULT == "missing":
            x += tl.sum(x, dtype=tl.float32)  # upstream Triton has this argument
        tl.store(Y + cols, x + x, mask=cols < n)


def launch(fault="", cols=1024, programs=48):
    x, index = torch.empty(8), torch.empty(8, dtype=torch.int64)
    return calls_of(lambda: sample[(programs,)](x, index, x, 99999, 3, fault, cols))[0]


def test_a_sound_kernel_passes():
    assert faults(launch(programs=65535)) == []


@pytest.mark.parametrize(("version", "tiles"), [("1.0.0", 2), ("1.2.0", 4)])
@pytest.mark.parametrize("held_back", [0, 8192])
def test_buffer_use_is_measured(version, tiles, held_back):
    """The input and the output are double-buffered, and 1.0.0 adds in place."""
    assert compile_call(launch(), version, held_back).buffer_bytes == tiles * 1024 * 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fault": "missing"}, ["1.0.0: compile error", "1.2.0: compile error"]),
        ({"cols": 65536}, ["1.0.0: buffer overflow", "1.2.0: buffer overflow"]),
        ({"cols": 32768}, ["1.0.0: buffer overflow", "1.2.0: fits only after a retry without"]),
        ({"cols": 24000}, ["1.0.0: no margin", "1.2.0: no margin"]),
        ({"fault": "mask"}, ["dropped mask"]),
        ({"programs": 65536}, ["grid (65536,)"]),
        ({"fault": "scalar"}, ["1.0.0: slow path: scalar loop", "1.2.0: slow path: scalar loop"]),
        ({"fault": "gather"}, ["1.0.0: slow path: gather", "1.2.0: slow path: gather"]),
        ({"fault": "stride"}, ["1.0.0: slow path: stride", "1.2.0: slow path: stride"]),
    ],
    ids=["compile", "overflow", "retry", "margin", "mask", "grid", "scalar", "gather", "stride"],
)
def test_fault_is_found(options, expected):
    found = faults(launch(**options))
    for start in expected:
        assert any(fault.startswith(start) for fault in found), found


@pytest.mark.parametrize(("cols", "start"), [(32768, "1.2.0: buffer overflow"), (30000, "1.2.0: no margin")])
def test_the_950_has_a_buffer_of_its_own(cols, start):
    assert faults(launch(cols=cols), chip=A5)[0].startswith(start)


def test_a_reason_excuses_a_slow_path_alone():
    assert faults(launch("gather"), slow_because="it is a lookup") == []
    assert faults(launch("mask"), slow_because="it is a lookup") != []


def test_a_kernel_that_was_never_compiled_is_found_under_any_name(tmp_path, monkeypatch):
    bodies = {"used_kernel": "helper(X); inner_kernel(X)", "helper": "pass", "inner_kernel": "pass", "stray": "pass"}
    source = "".join(f"@triton.jit\ndef {name}(X):\n    {body}\n" for name, body in bodies.items())
    (tmp_path / "some_ops.py").write_text(f"import triton\n{source}")
    (tmp_path / "unimported.py").write_text("def make():\n    def late(X): pass\n    return jit(late)\n")
    monkeypatch.syspath_prepend(tmp_path)
    calls = calls_of(importlib.import_module("some_ops").used_kernel[(1,)], torch.empty(1))
    assert kernels.left_out(tmp_path, calls) == [
        "some_ops.py: inner_kernel",
        "some_ops.py: stray",
        "unimported.py: late",
    ]


def test_a_case_that_launches_nothing_fails():
    with pytest.raises(AssertionError, match="launched no kernel"):
        launches(Case("eager", lambda new, m, n: new(m, n) @ new(n, 262144), [64]), torch.bfloat16, 64)


def test_the_sweep_finds_where_rows_stop_fitting():
    case = next(case for case in CASES if case.name == "rms_norm")
    with planning_for("Ascend910B1"):
        assert boundaries(case, DTYPES["bf16"]) == [4096, 4097, 8192, 8193]  # the backward, then the forward


def test_the_cache_computes_once_for_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "DIRECTORY", tmp_path)
    assert [cache.cached(key, lambda value=value: value) for value, key in enumerate("aba")] == [0, 1, 0]


@pytest.mark.parametrize(("ci", "status", "word"), [("", 5, "SKIPPED"), ("true", 2, "ERROR")])
def test_without_the_compiler_the_gate_says_so_and_ci_fails(ci, status, word):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/ascend/test_sweep.py"]
    variables = {**os.environ, "CI": ci, "TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=environments.ROOT, env=variables, capture_output=True, text=True, check=False)
    assert run.returncode == status
    assert word in run.stdout
    assert "this needs Triton's ascend backend" in run.stdout
