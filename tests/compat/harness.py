"""Installs compat, and runs the programs beside these tests against it."""

import os
import shutil
import sys
from pathlib import Path

from ..hub.harness import ROOT, SOURCE, python, release, unavailable

PROGRAMS = Path(__file__).parent / "programs"


def pip(*arguments, interpreter=sys.executable):
    return python("-m", "pip", "--python", interpreter, "--disable-pip-version-check", "--no-cache-dir", *arguments)


def install(*arguments, **options):
    return pip("install", "--no-index", "--no-build-isolation", *arguments, **options)


def copy_compat(directory):
    """pip builds inside the source tree, so it gets a copy."""
    if release("setuptools") < (77, 0):
        unavailable("building the package offline needs setuptools 77")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    return shutil.copytree(ROOT / "compat", directory / "compat", ignore=leftovers)


def build_wheel(directory):
    pip("wheel", "--no-index", "--no-build-isolation", "--wheel-dir", directory, copy_compat(directory))
    (path,) = directory.glob("*.whl")
    return path


def environment(name):
    if not (ROOT / ".envs" / name / ".ready").exists():
        unavailable(f".envs/{name} is not installed; `make compat-environments` installs it")
    return ROOT / ".envs" / name


def packages(*names):
    return [environment(name) / "site-packages" for name in names]


def run(program, directory, *path, arguments=()):
    """Runs a program offline and on one device, with all that it writes kept in `directory`."""
    caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), directory / "cache")
    one_device = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    variables = {"OMP_NUM_THREADS": 1, **caches, **one_device}
    return python(PROGRAMS / program, *arguments, path=[ROOT, SOURCE, *path], cwd=directory, **variables)
