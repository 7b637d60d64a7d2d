"""What a test module here needs. Without it the module is skipped with the reason, or fails with CI=true."""

import importlib.util

import pytest

from liger_kernels._runtime.language import INTERPRETED

from . import environments


def require(condition, what):
    if not condition:
        if environments.IN_CI:
            pytest.fail(f"CI=true, and this needs {what}", pytrace=False)
        pytest.skip(f"NOT CHECKED: this needs {what}", allow_module_level=True)


def environment(name):
    require(environments.installed(name), f".envs/{name}, which `make ascend` installs where it can")
    return environments.ENVS / name


def triton_backend(name):
    found = importlib.util.find_spec("triton") and importlib.util.find_spec(f"triton.backends.{name}")
    require(found and not INTERPRETED, f"Triton's {name} backend and TRITON_INTERPRET=0, as under `make ascend`")


def ascend_compilers():
    for version in environments.COMPILERS:
        environment(f"ascendnpu-ir-{version}")
    triton_backend("ascend")
