"""The harness runs from end to end at toy sizes. Nothing here judges a time."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import liger_kernels
from benchmarks import charts, report
from benchmarks.batches import packed, padded_chats
from benchmarks.benchmark import LigerKernelsBenchmark
from benchmarks.case import EAGER, OFFLOADING, OURS, REPLAYED, UNSLOTH, Settings, peer
from benchmarks.from_specs import cases_of
from benchmarks.models import built, dismiss
from benchmarks.processes import ask, retire, tell
from benchmarks.recipe import Recipe
from benchmarks.steps import Workload, expected_kernels, require_kernels
from liger_kernels._check.op_spec import OpSpec

from .compat.harness import packages
from .hub.harness import python

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_harness_writes_results_tables_and_charts(tmp_path):
    results = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "--small", "--rounds=1", f"--json={results}", f"--charts={tmp_path}"]
    # Interpreted kernels would take four times as long, and show nothing more about the harness.
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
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
        "finetune",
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


# Imports take most of a toy run, so here the contenders share a process. The first test gives each its own.
IN_ONE_PROCESS = """
from concurrent.futures import ThreadPoolExecutor
from benchmarks import __main__, processes

worker = ThreadPoolExecutor(1)
processes.ProcessPoolExecutor = lambda *_: worker
__main__.main()
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="there peers take part, which need their own processes")
def test_the_finetunes(tmp_path):
    results = tmp_path / "results.json"
    options = "--small", "--rounds=1", "--only=^finetune:", f"--json={results}", f"--charts={tmp_path}"
    output = python("-c", IN_ONE_PROCESS, *options, path=[ROOT / ".envs" / "peft"], cwd=ROOT, TRITON_INTERPRET=None)
    rows = json.loads(results.read_text())["results"]
    assert len(rows) == 5, output
    for row in rows:
        assert row["us"][OURS] > 0 and row["us"].get(EAGER, 0) > 0, output
        assert f"| {row['name']} |" in output
    assert [REPLAYED in row["us"] for row in rows] == [False, False, False, False, True]
    assert "4-bit LoRA" in (tmp_path / "finetunes.svg").read_text()


def test_a_packed_row_has_the_real_tokens_of_its_chats():
    for chats in padded_chats(1000, 8, Settings(torch.device("cpu"), 1, small=False)):
        row, lengths = packed(chats), chats["attention_mask"].sum(1).tolist()
        assert len(set(lengths)) > 1
        assert row["packed_seq_lengths"].tolist() == lengths
        assert row["position_ids"].tolist() == [[position for length in lengths for position in range(length)]]
        for key in "input_ids", "labels":
            real = [chat[:length] for chat, length in zip(chats[key], lengths, strict=True)]
            assert row[key].equal(torch.cat(real)[None])
        assert (row["labels"][row["position_ids"] == 0] == -100).all()  # no chat is scored on the one before it


def test_a_kernel_that_did_not_run_is_an_error_with_its_reason(device):
    settings, work = Settings(device, 1, small=True), Workload(Recipe("Llama-3.2-1B"), rows=1, length=4)
    net, ids = built(OURS, work.recipe, settings).train(), torch.arange(4, device=device)[None]
    dismiss(OURS, settings)
    net(input_ids=ids, labels=ids, use_cache=False)
    require_kernels(net, expected_kernels(OURS, work))
    with pytest.raises(RuntimeError, match="'replay' did not run"):
        require_kernels(net, expected_kernels(REPLAYED, work))
    net.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    net(input_ids=ids, labels=ids, use_cache=False)
    with pytest.raises(RuntimeError, match=r"'norm \+ projections' did not run, because .*q_proj"):
        require_kernels(net, expected_kernels(OURS, work))


def test_tables_and_charts_say_where_a_contender_is_measured_differently(tmp_path):
    us = {OURS: 101e3, REPLAYED: 53e3, EAGER: 409e3, UNSLOTH: 307e3, OFFLOADING: 211e3}
    row = {"suite": "finetune", "name": "LoRA", "us": us, "peak_bytes": dict.fromkeys(us, 10**9)}
    run = {"machine": {"device": "a card"}, "small": False, "results": [row | {"values": {}, "floor_us": None}]}
    table = report.tables(run)
    assert "reserved memory" in table and "without the padding" in table
    charts.draw(run, tmp_path)
    chart = (tmp_path / "finetunes.svg").read_text()
    assert "reserved under replay" in chart
    assert ">211<" in chart and ">307<" not in chart  # Unsloth's faster setting


def _crash(name):
    os._exit(1)


@pytest.mark.slow
def test_a_peer_that_crashes_is_left_out(capsys):
    tell(["a peer"], _crash)
    assert ask(["a peer"], len) == {}
    assert "leaving out a peer" in capsys.readouterr().err
    assert ask(["a peer"], len) == {"a peer": 6}
    retire(["a peer"])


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
