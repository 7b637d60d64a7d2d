"""What pip's resolver would install beside us, on machines that have a stack already. It reaches no index."""

import json
import os
import subprocess
import sys
import venv

import pytest

from ..compat.harness import copy_compat
from ..hub.harness import copy_project, python
from . import machines

pytestmark = pytest.mark.slow

OURS = {"liger-kernels", "liger-kernel"}
TORCH_2_9 = [("torch", "2.9.0+cpu"), ("torch_npu", "2.9.0.post6", ["torch==2.9.0+cpu"])]
HUAWEI_TRITON = ("triton-ascend", "3.2.2", ["triton==3.2.0"])
STACKS = {
    "CANN 9.1": [*TORCH_2_9, HUAWEI_TRITON, ("triton", "3.2.0")],
    "triton removed from under triton-ascend": [*TORCH_2_9, HUAWEI_TRITON],
    "upstream Triton alone": [*TORCH_2_9, ("triton", "3.5.0")],
    "older than we need": [("torch", "2.6.0"), ("torch_npu", "2.6.0", ["torch==2.6.0"]), ("triton-ascend", "3.2.0rc4")],
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """Our two wheels, and a stand-in for what PyPI offers."""
    index, project = tmp_path_factory.mktemp("index"), copy_project(tmp_path_factory.mktemp("project"))
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    python("-m", "pip", "wheel", *offline, "--wheel-dir", index, project, copy_compat(project))
    machines.publish(index, "torch", "2.13.0", ["triton==3.7.0"])
    for name, version in [("triton", "3.2.0"), ("triton", "3.7.0"), ("triton-ascend", "3.2.0")]:
        machines.publish(index, name, version)
    for name, version in [("transformers", "5.27.0"), ("kernels", "0.19.0")]:
        machines.publish(index, name, version)
    return index


@pytest.fixture
def would_install(index, tmp_path):
    def resolve(stack, *requirements):
        venv.create(tmp_path, symlinks=True)
        (site,) = tmp_path.glob("lib/*/site-packages")
        for distribution in stack:
            machines.install(site, *distribution)
        pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin" / "python", "install", "--quiet"]
        options = ["--dry-run", "--report", "-", "--no-index", "--find-links", index]
        variables = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run([*pip, *options, *requirements], env=variables, capture_output=True, text=True)
        assert done.returncode == 0 and "does not provide the extra" not in done.stderr, done.stderr
        return {each["metadata"]["name"] for each in json.loads(done.stdout)["install"]}

    return resolve


@pytest.mark.parametrize("stack", STACKS)
def test_an_ascend_stack_stays_as_it_is(would_install, stack):
    wanted = "liger-kernels[triton-ascend,hub]", "liger-kernel"
    assert would_install(STACKS[stack], *wanted) == OURS | {"transformers", "kernels"}


def test_the_triton_extra_keeps_a_triton_that_is_there(would_install):
    assert would_install([("torch", "2.7.1"), ("triton", "3.1.0")], "liger-kernels[triton]") == {"liger-kernels"}


def test_a_bare_machine_gets_torch_and_its_triton(would_install):
    assert would_install([], "liger-kernels") == {"liger-kernels", "torch", "triton"}
