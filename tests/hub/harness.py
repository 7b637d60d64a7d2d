"""Runs the scripts, and the programs beside these tests, in processes of their own."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "torch-ext"
PROGRAMS = Path(__file__).parent / "programs"
PUBLISH = ROOT / "scripts" / "publish.py"
REPO_ID = "kernels-community/liger_kernels"
KERNELS_OF_TRANSFORMERS = {"5.27": "0.19", "5.17": "0.16"}


def unavailable(reason):
    """Skip for want of an environment or the network, except in CI, which must have both."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def release(distribution):
    return tuple(int(part) for part in version(distribution).split(".")[:2])


def stack_path(transformers):
    """The directories to put on PYTHONPATH for this release of transformers and its release of kernels."""
    kernels = KERNELS_OF_TRANSFORMERS[transformers]
    if version("transformers").startswith(f"{transformers}.") and version("kernels").startswith(f"{kernels}."):
        return []
    overlay = ROOT / ".envs" / f"transformers-{transformers}"
    if not overlay.is_dir():
        unavailable(f"transformers {transformers} with kernels {kernels} is not installed; `make setup` installs it")
    return [overlay]


def loader_path(kernels):
    """The directories to put on PYTHONPATH for a release of kernels that has a list under environments/."""
    directory = ROOT / ".envs" / f"kernels-{kernels}"
    if not (directory / ".ready").exists():
        unavailable(f"kernels {kernels} is not installed; `make hub-environments` installs it")
    return [directory]


def require_publishing_client():
    if release("huggingface_hub") < (2, 0):
        unavailable("publishing to a kernel repo needs huggingface_hub 2")


def python(*arguments, path=(), cwd=None, fails=False, **variables):
    """Run Python and return all that it printed. It has no Hub unless HF_ENDPOINT or HF_HUB_OFFLINE is given.

    A variable that is given as None is unset.
    """
    env = {name: value for name, value in os.environ.items() if name not in ("LOCAL_KERNELS", "KERNELS_CACHE")}
    inherited = [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    env["PYTHONPATH"] = os.pathsep.join([*map(str, path), *inherited])
    env["HF_HUB_OFFLINE"] = "0" if "HF_ENDPOINT" in variables else "1"
    if not torch.accelerator.is_available():
        env["TRITON_INTERPRET"] = "1"
    env = {name: str(value) for name, value in (env | variables).items() if value is not None}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True, timeout=900
    )
    output = result.stdout + result.stderr
    assert (result.returncode != 0) == fails, output
    return output


def copy_project(destination):
    """A copy of what the builds read, for a test to edit."""
    for name in ("scripts", "torch-ext"):
        shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("build.toml", "pyproject.toml", "CARD.md", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, destination)
    return destination


def build_project(project, out):
    python(project / "scripts" / "build.py", "--out", out)
    return out


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
