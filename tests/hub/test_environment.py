"""What set-up asks pip for, given the torch that it finds. pip itself is replaced, so nothing is downloaded."""

import subprocess
import venv

import pytest

from .harness import ROOT

SET_UP = """
import pathlib, sys, environment
environment.VENV = pathlib.Path(sys.argv[1])
environment.PYTHON = environment.VENV / "bin" / "python"
environment.install = lambda *arguments: print("install", *arguments)
environment.make_venv()
"""
TORCH = """
class accelerator:
    is_available = lambda: {device!r} != "cpu"
    current_accelerator = lambda: {device!r}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "has_triton", "expected"),
    [("cuda", True, []), ("npu", False, ["triton-ascend"]), ("cpu", True, ["torch==2.13.0", "triton==3.6.0;"])],
)
def test_only_an_accelerators_torch_is_kept(device, has_triton, expected, tmp_path):
    venv.create(tmp_path / "base", symlinks=True)
    (site,) = (tmp_path / "base" / "lib").glob("python*/site-packages")
    (site / "torch.py").write_text(TORCH.format(device=device))
    (site / "torch-2.7.1.dist-info").mkdir()
    (site / "torch-2.7.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.7.1\n")
    if has_triton:
        (site / "triton.py").touch()
    venv.create(tmp_path / "venv", symlinks=True)
    (tmp_path / "venv" / "bin" / "pip").touch()

    command = [tmp_path / "base" / "bin" / "python", "-c", SET_UP, tmp_path / "venv"]
    output = subprocess.check_output(command, env={"PYTHONPATH": str(ROOT / "scripts")}, cwd=tmp_path, text=True)
    *first, last = (line.split()[1:] for line in output.splitlines() if line.startswith("install"))
    assert [arguments[0] for arguments in first] == expected
    assert ("torch==2.7.1" in last) == (device != "cpu")
