"""What the check says of a machine's versions, read from distributions that hold nothing but metadata."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from liger_kernels._check import command, report, stack, worker
from liger_kernels._runtime import Chip

from . import machines

GOOD = {"torch": "2.9.0+cpu", "torch_npu": "2.9.0.post6", "triton": "3.2.0", "triton-ascend": "3.2.2"}
CANN_8_5 = {"torch": "2.7.1", "torch_npu": "2.7.1.post2"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(cann, distributions)` installs them in order, and gives their folder."""

    def make(cann, distributions):
        for name, version in distributions.items():
            if version:
                machines.install(tmp_path / "site", name, version)
        if cann:
            machines.install_cann(tmp_path / "cann", cann)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
        return tmp_path / "site"

    return make


def installed_in(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(site)])
        patch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if isinstance(finder, type)])
        patch.delitem(sys.modules, "triton", raising=False)
        return stack.installed()


def said(site):
    return [str(finding) for finding in stack.findings(installed_in(site))]


@pytest.mark.parametrize(
    ("cann", "distributions"),
    [
        ("9.1.0", GOOD),
        ("9.0.1", GOOD | {"torch": "2.10.0", "torch_npu": "2.10.0.post2", "triton": "", "triton-ascend": "3.2.1"}),
        ("8.5.0", CANN_8_5 | {"triton-ascend": "3.2.0"}),
    ],
)
def test_a_known_stack_gets_no_remark(machine, cann, distributions):
    assert said(machine(cann, distributions)) == []


@pytest.mark.parametrize(
    ("distributions", "message"),
    [
        (GOOD | {"torch": "2.13.0"}, "torch_npu 2.9.0.post6 is built for torch 2.9.0, not 2.13.0"),
        (GOOD | {"torch": "2.6.0", "torch_npu": "2.6.0.post5"}, "needs torch 2.7 or later, not 2.6.0"),
        (GOOD | {"torch": ""}, "torch is not installed"),
        (GOOD | {"triton-ascend": "3.2.0"}, "3.2.0 cannot build its driver against CANN 9.1.0.*triton-ascend==3.2.2"),
        (GOOD | {"triton-ascend": "3.2.0rc4"}, "3.2.0rc4 cannot build its driver"),
        (GOOD | {"triton-ascend": ""}, "no Triton with an Ascend backend.*pip uninstall.*triton-ascend==3.2.2"),
        (GOOD | {"triton-ascend": "", "triton": ""}, "no Triton with an Ascend backend is installed. Run `pip install"),
        ({"triton-ascend": "3.2.2"} | GOOD, "triton 3.2.0 has overwritten the files of triton-ascend 3.2.2"),
    ],
)
def test_a_mismatch_is_named(machine, distributions, message):
    (mismatch,) = [line for line in said(machine("9.1.0", distributions)) if line.startswith("Mismatch")]
    assert re.search(message, mismatch)


def test_files_that_left_with_upstream_triton_are_missed(machine):
    site = machine("9.1.0", GOOD | {"triton": ""})
    (site / "triton" / "_C" / "libtriton.so").unlink()
    assert said(site)[0].startswith("Mismatch: something has removed or changed the files of triton-ascend 3.2.2")


@pytest.mark.parametrize(
    ("cann", "distributions", "message"),
    [
        ("9.1.0", GOOD | {"triton-ascend": "3.6.0"}, "triton-ascend 3.6.0 on CANN 9.1.0, which takes 3.2.2"),
        ("9.1.0", GOOD | {"torch_npu": "2.9.0.post2"}, "torch_npu 2.9.0.post2 on CANN 9.1.0, which takes 2.7.1.post8"),
        ("9.1.0", GOOD | {"torch": "2.9.1"}, "built for torch 2.9.0, not 2.9.1"),
        ("9.1.0", GOOD | {"torch_npu": ""}, "no distribution named torch_npu"),
        ("10.0.RC1", GOOD, "CANN 10.0.RC1 is none of 8.5, 9.0, 9.1"),
        ("", GOOD, "CANN's version is not found"),
        ("8.5.0", GOOD | CANN_8_5 | {"triton-ascend": "3.2.0"}, "not made to share its folder with triton 3.2.0"),
    ],
)
def test_what_we_do_not_know_is_untested(machine, cann, distributions, message):
    (line,) = said(machine(cann, distributions))
    assert line.startswith("Untested: ") and message in line


@pytest.fixture
def check_on(machine, run, monkeypatch):
    """Runs the command with that stack and that kind of device. It gives the names of the ops that were started."""

    def check(kind, distributions):
        installed, started = installed_in(machine("9.1.0", distributions)), []

        def results(module, names, *_, tune):
            started.extend(names)
            yield from map(worker.Result, names)

        monkeypatch.setattr(stack, "installed", lambda: installed)
        monkeypatch.setattr(command, "default_device", lambda: SimpleNamespace(type=kind))
        monkeypatch.setattr(report, "chip", lambda device: started.append("driver") or Chip(kind, "a chip", 1, 1))
        monkeypatch.setattr(command.choices, "choices_for", lambda device: {})
        monkeypatch.setattr(worker, "results", results)
        try:
            return run("rope"), started
        except SystemExit as stopped:
            return stopped.code, started

    return check


def test_a_mismatch_stops_the_check_before_the_driver_is_built(check_on, capsys):
    assert check_on("npu", GOOD | {"triton-ascend": "3.2.0"}) == (2, [])
    assert "Mismatch: triton-ascend 3.2.0 cannot build" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "change", "line"),
    [
        ("npu", {"triton-ascend": "3.6.0"}, "- Untested: triton-ascend 3.6.0"),
        ("cpu", {"torch": "2.13.0"}, "- Mismatch: torch_npu 2.9.0.post6"),
    ],
)
def test_other_findings_are_reported_and_stop_nothing(check_on, tmp_path, kind, change, line):
    assert check_on(kind, GOOD | change) == (0, ["driver", "rope"])
    written = (tmp_path / "liger_kernels_check.md").read_text()
    assert line in written and "CANN 9.1.0" in written


def test_a_gpu_s_report_has_no_ascend_findings(check_on, capsys):
    assert check_on("cuda", {"torch": "2.13.0", "triton": "3.7.0"}) == (0, ["driver", "rope"])
    assert not re.search("Mismatch|Untested", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("version", "status", "text"), [("2.9.0", 0, "made for each other"), ("2.13.0", 2, "Mismatch: torch_npu")]
)
def test_the_script_needs_no_torch(machine, monkeypatch, version, status, text):
    monkeypatch.setenv("PYTHONPATH", str(machine("9.1.0", GOOD | {"torch": version})))
    done = subprocess.run([sys.executable, "-S", stack.__file__], capture_output=True, text=True, check=False)
    assert done.returncode == status and text in done.stdout, done.stderr


def test_the_docs_have_the_same_pairs():
    page = (Path(__file__).parents[2] / "docs" / "ascend.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| (\d+\.\d+) \| (\S+) \| (.*?) \|", page)
    assert rows == [(each.cann, each.triton_ascend, ", ".join(each.torch_npu)) for each in stack.PAIRINGS]
    assert stack.HUAWEI_INDEX in page
