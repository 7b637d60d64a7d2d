"""`python -m liger_kernels check` on the stand-in, at small sizes. Its times mean nothing, so the tests supply them."""

import argparse
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from liger_kernels._check import backends, command, inputs, measure, stack, training, worker
from liger_kernels.vendor import choices

from . import fused_ops

NPU = torch.device("npu", 0)


@pytest.fixture
def check(backend, monkeypatch, tmp_path, capsys):
    """`check(*arguments, faster=...)` gives the exit status and the output. The stand-in is in this process alone."""

    def results(module, names, device, timeout, *, tune):
        found = []
        os.environ["TRITON_INTERPRET"] = "1"  # the command has switched it off for a card
        worker._work(module, names, device, SimpleNamespace(send=found.append), tune)
        return iter(found)

    backend(None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(worker, "results", results)
    monkeypatch.setattr(worker.faulthandler, "enable", lambda: None)
    monkeypatch.setattr(stack, "findings", lambda installed: [])
    monkeypatch.setattr(training, "ON_A_CARD", training.INTERPRETED)
    monkeypatch.setattr(torch.npu, "reset_peak_memory_stats", lambda device: None, raising=False)
    monkeypatch.setattr(torch.npu, "max_memory_allocated", lambda device: 2**20, raising=False)
    for name in "MODEL", "ODD":
        monkeypatch.setattr(measure, name, inputs.SMALL)
    monkeypatch.setattr(measure, "microseconds", lambda work, device: 1.0)

    def run(*arguments, faster="ours"):
        def microseconds(work, device):
            return 1.0 if choices.is_vendors("rope", device) == (faster == "torch_npu") else 2.0

        monkeypatch.setattr(backends, "microseconds", microseconds)
        command.add_arguments(parser := argparse.ArgumentParser())
        try:
            status = command.run(parser, parser.parse_args([*arguments, "--report", str(tmp_path / "report.md")]))
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


def row(output, name):
    (line,) = (line for line in output.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_each_job_runs_on_both_backends_and_nothing_is_stored_unasked(check):
    with fused_ops.calls() as calls:
        status, output = check("backends")
    assert status == 0, output
    assert len(calls) == 10 and not choices.tuning_file().exists()
    assert row(output, "rope") == ["ok", "1", "2", "ours", "ours"]
    assert row(output, "grouped_matmul") == ["ok", "1", "2", "ours", "torch_npu"]


@pytest.mark.parametrize("faster", choices.BACKENDS)
def test_tuning_stores_the_faster_and_the_training_then_uses_it(check, faster):
    with fused_ops.calls() as calls:
        status, output = check("--tune", "backends", "training", faster=faster)
    assert status == 0 and "The training passed on npu:0" in output, output
    assert choices.stored() == {"Ascend910B1": dict.fromkeys(choices.JOBS, faster)}
    assert ("glu_kernel" in output) == (faster == "ours") == (calls["npu_swiglu"] < training.STEPS)


def test_an_ops_row_is_our_kernels_whatever_is_chosen(check, backend):
    backend("torch_npu")
    status, output = check("rms_norm")
    assert status == 0 and row(output, "rms_norm")[0] == "ok", output


def wrong(both, dim):
    return both.chunk(2, dim)[0].clone()


def missing(both, dim):
    raise RuntimeError("aclnnSwiGlu not in libopapi.so")


@pytest.mark.parametrize(("op", "reason"), [(wrong, "differs by"), (missing, "libopapi")])
def test_a_faulty_op_fails_while_it_is_in_use_and_is_never_chosen(check, monkeypatch, tmp_path, op, reason):
    monkeypatch.setattr(torch.ops.npu, "npu_swiglu", op)
    choices.store("Ascend910B1", {"swiglu": "torch_npu"})
    status, output = check("backends[swiglu]", "backends[rope]", faster="torch_npu")
    assert status == 1 and row(output, "swiglu")[0] == "FAILED" and row(output, "rope")[0] == "ok"
    status, output = check("--tune", "backends[swiglu]", faster="torch_npu")
    assert status == 0 and choices.stored() == {"Ascend910B1": {"swiglu": "ours"}}
    assert reason in (tmp_path / "report.md").read_text()


def test_tuning_leaves_an_op_that_ends_the_process(check, monkeypatch):
    monkeypatch.setattr(torch.ops.npu, "npu_rms_norm", lambda *_: sys.exit(-11))
    assert check("--tune", "backends[rms_norm_forward]")[0] == -11
    assert choices.stored() == {"Ascend910B1": {"rms_norm_forward": "ours"}}


def test_a_window_that_is_off_by_one_is_found(check, monkeypatch):
    def attend(*inputs, pre_tockens=0, **named):
        return plain(*inputs, pre_tockens=pre_tockens + 1, **named)

    plain = torch.ops.npu.npu_fusion_attention
    monkeypatch.setattr(torch.ops.npu, "npu_fusion_attention", attend)
    status, output = check("backends[varlen_attention]")
    assert status == 1 and row(output, "varlen_attention")[0] == "FAILED"


def test_a_kernel_of_ours_that_fails_is_a_failure_and_gives_way(check, monkeypatch):
    monkeypatch.setattr("liger_kernels.ops.rope.passes._launch", lambda *_: 1 / 0)
    status, _ = check("--tune", "backends[rope]")
    assert status == 1 and choices.stored() == {"Ascend910B1": {"rope": "torch_npu"}}


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--device", "cpu"], "needs an NPU"), (["rope"], "name those too")]
)
def test_tuning_that_would_do_nothing_is_refused(check, arguments, message):
    status, output = check("--tune", *arguments)
    assert status == 2 and message in output


def test_a_bad_tuning_file_stops_the_check(check):
    choices.tuning_file().write_text("{}")
    status, output = check("rope")
    assert status == 2 and "is no tuning file" in output
