"""pip, in an environment of its own, with the real Liger-Kernel as the other distribution."""

import subprocess
import venv
import zipfile
from importlib.metadata import distributions

import pytest

from ..hub.harness import copy_project, python, read_files
from .harness import copy_compat, environment, install

pytestmark = pytest.mark.slow


def test_each_distribution_replaces_the_other_whole(wheel, tmp_path):
    (upstream,) = environment("liger-wheel").glob("*.whl")
    venv.create(tmp_path / "venv")
    interpreter = tmp_path / "venv" / "bin" / "python"
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")

    def installed(path):
        install("--no-deps", "--no-compile", path, interpreter=interpreter)
        (distribution,) = distributions(path=[str(packages)])
        with zipfile.ZipFile(path) as archive:
            expected = {name: archive.read(name) for name in archive.namelist() if name.startswith("liger_kernel/")}
        assert {f"liger_kernel/{k}": v for k, v in read_files(packages / "liger_kernel").items()} == expected
        return distribution.version

    assert installed(upstream) == "0.8.7"
    assert installed(wheel) == "0.8.7+compat"
    alone = subprocess.run([interpreter, "-I", "-c", "import liger_kernel"], capture_output=True, text=True)
    assert "pip install . ./compat" in alone.stderr
    assert installed(upstream) == "0.8.7"


def test_one_command_installs_both(tmp_path):
    project, site = copy_project(tmp_path / "project"), tmp_path / "site"
    install("--no-deps", "--target", site, project, copy_compat(project))
    assert {distribution.name for distribution in distributions(path=[str(site)])} == {"liger-kernel", "liger-kernels"}
    (site / "liger_kernel" / "ops" / "__pycache__").mkdir(parents=True)  # as an uninstalled Liger may leave it
    code = "import sys; from liger_kernel.ops import rope_forward as f; print(sys.modules[f.__module__].__file__)"
    assert str(site / "liger_kernels") in python("-c", code, path=[site], cwd=tmp_path)
