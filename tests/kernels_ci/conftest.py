"""The tests that kernel-builder's runner selects. It gives them a build, torch, Triton, NumPy, kernels and pytest.

Of this repository it copies only build.toml and the Python files of torch-ext and tests.
"""

import os
import sys
from pathlib import Path

import pytest
from kernels import get_kernel

from ..hub.harness import build_project

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="package")
def source(pytestconfig, tmp_path_factory):
    """The arguments that make `kernels` load the runner's build, or in the ordinary suite a fresh one."""
    config = tomllib.loads((ROOT / "build.toml").read_text(encoding="utf-8"))["general"]
    repo_id = config["hub"]["repo-id"]
    is_runner = pytestconfig.getoption("markexpr") == "kernels_ci"
    with pytest.MonkeyPatch.context() as patch:
        if not (is_runner and f"{repo_id}=" in os.environ.get("LOCAL_KERNELS", "")):
            patch.setenv("LOCAL_KERNELS", f"{repo_id}={build_project(ROOT, tmp_path_factory.mktemp('build'))}")
        # With `version`, some releases ask the Hub for its branches even for a local build.
        yield {"repo_id": repo_id, "revision": f"v{config['version']}"}


@pytest.fixture(scope="package")
def kernel(source):
    return get_kernel(**source)
