"""A program written against the recorded interface keeps working."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ..interface import arguments, breaks, current, recorded

ROOT = Path(__file__).parents[2]
RELEASED_FLAGS = {
    "-m liger_kernels check": "--device --report --timeout",
    "-m benchmarks": "--only --rounds --small --json --charts --load",
    "scripts/build.py": "--out",
    "scripts/publish.py": "--build --repo-id --private",
    "examples/demo.py": "--model --prompt --tokens --build",
    "examples/finetune.py": "--model --random --steps --batch --length --learning-rate --out",
}


def test_all_that_was_released_is_still_there():
    released = json.loads(Path(__file__).with_name("interface_5ea10d6.json").read_text(encoding="utf-8"))
    assert breaks(released, current()) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_a_released_script_keeps_its_flags(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "torch-ext"), prepend=":")
    usage = subprocess.check_output([sys.executable, *command.split(), "--help"], cwd=ROOT, text=True)
    assert set(RELEASED_FLAGS[command].split()) <= set(usage.split())


def test_nothing_public_has_disappeared():
    assert breaks(recorded(), current()) == []


def test_everything_public_is_recorded():
    assert current() == recorded(), "run `make interface`"


@pytest.mark.parametrize(
    "changed, complaint",
    [
        (lambda x, eps=1, more=0, *, dtype=None, most=0: 0, None),
        (lambda x, eps=1, dtype=None: 0, None),
        (None, "is gone"),
        (lambda x, eps=1: 0, "lost dtype=None"),
        (lambda x, eps=2, *, dtype=None: 0, "lost eps=1"),
        (lambda x, eps=1, *, dtype=None, more: 0, "needs more"),
        (lambda x, *, eps=1, dtype=None: 0, "order"),
        (lambda x, more=0, eps=1, *, dtype=None: 0, "order"),
    ],
)
def test_a_break_is_noticed(changed, complaint):
    found = breaks({"f": arguments(lambda x, eps=1, *, dtype=None: 0)}, {"f": arguments(changed)} if changed else {})
    assert complaint in found[0] if complaint else not found
