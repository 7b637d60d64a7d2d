"""`python -m liger_kernels check`."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import liger_kernels as lk
from liger_kernels._check import command, measure, report, worker
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS

from . import broken_specs

BROKEN = {op.name: op for op in broken_specs.SPECS}


def test_every_public_op_has_a_spec():
    functions = {name: value for name in lk.__all__ if inspect.isfunction(value := getattr(lk, name))}
    public = {name for name, value in functions.items() if value.__module__.split(".")[1] in ("ops", "losses")}
    assert "rms_norm" in public
    assert public - {op.name.partition("[")[0] for op in SPECS} == set(), "add a spec to liger_kernels/_check/specs/"
    assert len({op.name for op in SPECS}) == len(SPECS)


@pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)
def test_an_oracle_runs_no_code_of_the_package_but_its_spec(op):
    inputs, files = op.inputs(SMALL), set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        op.eager(*inputs)
    finally:
        sys.setprofile(None)
    package = Path(lk.__file__).parent
    assert files and all(file.is_relative_to(package / "_check") for file in files if file.is_relative_to(package))


@pytest.mark.slow
def test_the_command_as_a_user_runs_it(tmp_path, device):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = str(Path(lk.__file__).parent.parent)
    arguments = [sys.executable, "-m", "liger_kernels", "check"]
    done = subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    written = (tmp_path / "liger_kernels_check.md").read_text()
    assert done.returncode == 0, written
    for number, spec in enumerate(SPECS, 1):
        assert f"[{number}/{len(SPECS)}] {spec.name} ... ok" in done.stderr
    assert "training ... ok" in done.stderr
    for text in (done.stdout, written):
        assert "The training passed" in text and "loss at step 6" in text
        assert re.search(r"Launches: .*token_kernel \d+", text)
        assert ("ms for a step" in text) == ("peak MiB" in text) == (device.type != "cpu")
        assert f"{len(SPECS)} of {len(SPECS)} passed" in text
        assert f"torch {torch.__version__.split('+')[0]}" in text
        assert ("in Triton's interpreter" in text) == ("eager (us)" not in text) == (device.type == "cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", "ub overflow"),
        ("wrong_value", "output 0 has"),
        ("wrong_gradient", "gradient 1 has"),
        ("wrong_dtype", "where PyTorch gives torch.bfloat16"),
        ("one_nan", "output 0 has inf"),
        ("no_kernel", "no Triton kernel ran"),
    ],
)
def test_a_fault_is_found(device, name, message):
    assert message in measure.measure(BROKEN[name], device).failures[0]


@pytest.mark.slow
def test_one_op_s_failure_does_not_stop_the_others(run, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command, "SPECS_MODULE", broken_specs.__name__)
    assert run("raises", "dies", "swiglu", "--report", "bug.md") == 1
    assert "1 of 3 passed" in capsys.readouterr().out
    written = (tmp_path / "bug.md").read_text()
    assert all(words in written for words in ("Traceback", "ub overflow", "died with exit code -9"))


def test_an_op_that_hangs_is_stopped(device):
    (result,) = worker.results(broken_specs.__name__, ["hangs"], device, timeout=0.5)
    assert result.failures == ["no result after 0.5 s"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rmsnorm"], f"no op named rmsnorm; choose from {SPECS[0].name}"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "npu:x"], "--device must be"),
        (["--device", "npu:99"], "torch finds no npu:99 here: install torch_npu"),
        (["--timeout", "0"], "--timeout must be"),
        (["--report", "missing/report.md"], "missing/report.md"),
    ],
)
def test_bad_arguments_get_one_message(run, capsys, arguments, message):
    with pytest.raises(SystemExit) as stopped:
        run(*arguments)
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


def time_on_a_stand_in(monkeypatch, op, torch_npu):
    """Times `op` on CPU tensors, on an "npu" whose clock moves a millisecond at each wait."""
    waits = []
    monkeypatch.setattr(torch, "npu", SimpleNamespace(synchronize=waits.append), raising=False)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: len(waits) / 1024))
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    inputs, result = op.inputs(SMALL), measure.Result(op.name)
    upstream = [torch.ones_like(y) for y in measure._forward(op.eager, inputs)]
    measure.time_op(result, op._replace(ours=op.eager), measure.Operands(inputs, upstream), SimpleNamespace(type="npu"))
    return result


def npu_rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return tuple(t.detach() for t in (*npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2))


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return gate * gate.sigmoid() * up


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    assert x.dim() == r1.dim() == r2.dim() == 4
    first, second = x.chunk(2, -1)
    return x * r1 + torch.cat((-second, first), -1) * r2


def npu_cross_entropy_loss(logits, target):
    return torch.nn.functional.cross_entropy(logits, target)[None], logits.log_softmax(-1), None, None


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "swiglu[packed]", "rope", "liger_cross_entropy"])
def test_torch_npu_s_op_is_timed_beside_ours(monkeypatch, name):
    result = time_on_a_stand_in(monkeypatch, next(op for op in SPECS if op.name == name), sys.modules[__name__])
    has_backward = name != "add_rms_norm"
    each = pytest.approx(1e6 / 1024 / 11)  # a batch of 11 calls lasts 10 ms by that clock, and ends with one wait
    assert result.times == {"ours": [each] * 2, "eager": [each] * 2, "torch_npu": [each] * (1 + has_backward)}
    assert bool(result.notes) != has_backward
    assert "torch_npu (us)" in report.summary([result], SimpleNamespace(type="npu"))


@pytest.mark.parametrize(
    ("torch_npu", "note"),
    [(SimpleNamespace(), "npu_rms_norm"), (SimpleNamespace(npu_rms_norm=lambda x, *_: (x, None)), "something else")],
)
def test_trouble_with_torch_npu_s_op_is_a_note(monkeypatch, torch_npu, note):
    result = time_on_a_stand_in(monkeypatch, next(op for op in SPECS if op.name == "rms_norm"), torch_npu)
    assert (list(result.times), result.failures) == (["ours", "eager"], [])
    assert note in result.notes[0]
