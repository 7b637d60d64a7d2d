"""The harness runs from end to end at toy sizes. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import liger_kernels
from benchmarks.benchmark import LigerKernelsBenchmark
from benchmarks.case import Settings, peer
from benchmarks.from_specs import cases_of
from liger_kernels._check.op_spec import OpSpec

from .compat.harness import packages
from .hub.harness import python

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_harness_writes_results_tables_and_charts(tmp_path):
    results = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--small", "--rounds=1", f"--json={results}", f"--charts={tmp_path}"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    rows = json.loads(results.read_text())["results"]
    assert {row["suite"] for row in rows} >= {
        "ops",
        "token",
        "kernelize",
        "loss",
        "post",
        "mlp",
        "decode",
        "step",
        "routes",
        "lengths",
    }
    for row in rows:
        assert row["us"]["liger_kernels"] > 0 if row["us"] else "liger_kernels" in row["values"]
        assert f"{row['suite']}: {row['name']}" in run.stderr
        assert f"| {row['name']} |" in run.stdout
    assert "RMSNorm 16384 x 4096" in (tmp_path / "ops.svg").read_text()
    assert "Qwen3-0.6B" in (tmp_path / "steps.svg").read_text()


@pytest.mark.slow
def test_the_cases_that_need_trl(tmp_path):
    options = "--small", "--rounds=1", "--only=^trl:", f"--json={tmp_path / 'results.json'}"
    python("-m", "benchmarks", *options, path=packages("trl-1.20", "datasets"), cwd=ROOT, TRITON_INTERPRET=None)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [row["name"] for row in rows] == ["SFT", "DPO", "GRPO"]
    assert all(row["us"]["liger_kernels"] > 0 and row["us"]["TRL alone"] > 0 for row in rows)


@pytest.mark.parametrize("name", [name[10:] for name in dir(LigerKernelsBenchmark) if name.startswith("benchmark_")])
def test_the_cases_of_kernels_benchmark(device, launches, name):
    case = LigerKernelsBenchmark()
    case.kernel, case.device = liger_kernels, device.type
    case.setup()
    getattr(case, f"benchmark_{name}")()
    assert launches
    assert case.out.allclose(getattr(case, f"verify_{name}")(), atol=1e-4)


def test_a_new_spec_gives_a_row(device, launches):
    spec = OpSpec("new", lambda new: (new.rows(2 * new.hidden),), liger_kernels.swiglu, lambda x: x.chunk(2, -1)[0])
    (case,) = cases_of(spec)
    result = case.run(Settings(device, rounds=1, small=True))
    assert (case.suite, case.name, set(result.us)) == ("ops", "new", {"liger_kernels", "eager"})
    assert result.floor_us > 0 and "glu_kernel" in launches


def test_compat_is_no_peer(monkeypatch):
    for name, version in ("real_peer", "0.8.7"), ("stand_in", "0.8.7+compat"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version, __spec__=None))
    settings = Settings(torch.device("cuda"), 1, False)
    assert peer("real_peer", settings) is sys.modules["real_peer"]
    assert peer("stand_in", settings) is None
