"""examples/kernelize_rms_norm.py, whose class has only a placeholder for a forward."""

import re

import pytest

from .harness import PROGRAMS, PUBLISH, REPO_ID, ROOT, loader_path, python, require_publishing_client

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "kernelize_rms_norm.py"


def run_example(*arguments, **options):
    """It checks its own results. Returns the file of the package that it loaded."""
    output = python(PROGRAMS / "own_norm.py", EXAMPLE, *arguments, **options)
    shapes = re.findall(r"(?m)^(\(.*\)) on \w+: differs", output)
    assert (shapes[0], shapes[-1]) == ("(1, 1, 1, 1)", "(1, 1, 128, 1024)")
    assert re.findall(r"(?m)^launched at (.*)", output) == [f"{shape} in torch.float32: ['norm']" for shape in shapes]
    assert "liger_kernels runs" not in output
    return re.search(r"(?m)^package: (.*)", output)[1]


def test_from_a_local_build(build, stack):
    assert run_example(path=stack, LOCAL_KERNELS=f"{REPO_ID}={build}").startswith(str(build))


@pytest.mark.parametrize("release", ["0.11", "0.12", "0.15", "0.19"])
def test_from_a_namespace_of_one_s_own(build, hub_variables, release):
    require_publishing_client()
    python(PUBLISH, "--build", build, "--repo-id", "someone/norms", **hub_variables)
    arguments = "--repo-id", "someone/norms", "--trust-remote-code"
    assert "someone--norms" in run_example(*arguments, path=loader_path(release), **hub_variables)
