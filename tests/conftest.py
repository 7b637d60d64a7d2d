"""The same tests run on an NPU, on a GPU, and in Triton's interpreter where there is neither."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

ACCELERATED = any(hasattr(torch, kind) and getattr(torch, kind).is_available() for kind in ("npu", "cuda", "xpu"))
if not ACCELERATED:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before the package is imported
    torch.set_num_threads(1)

    from . import fast_interpreter

    fast_interpreter.install()

os.environ["LIGER_KERNELS_NPU_BACKEND"] = "ours"  # on an NPU too, the tests are of our kernels

KERNELS_CI = Path(__file__).parent / "kernels_ci"
STARTUP = Path(__file__).parent / "startup"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that have this mark")


def pytest_configure(config):
    gc.set_threshold(100_000)  # torch has so many objects that collecting more often slows every test
    # kernel-builder's test runner does not see our pyproject.toml.
    if not any(line.startswith("kernels_ci:") for line in config.getini("markers")):
        config.addinivalue_line("markers", "kernels_ci: loads a build through get_kernel")


def pytest_ignore_collect(collection_path, config):
    """pytest imports a file before it reads its marks, and kernel-builder's runner lacks what the others import."""
    if config.getoption("markexpr") == "kernels_ci" and not collection_path.is_relative_to(KERNELS_CI):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_collection_finish():
    """Any sooner, and xdist's workers would run sitecustomize.py too. Triton 3.9 lists what they leave uncollected."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(STARTUP))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    from liger_kernels import _runtime

    return _runtime.default_device()


@pytest.fixture
def launches():
    """The names of the Triton kernels launched so far in the test."""
    from .oracle import recording

    with recording() as names:
        yield names


@pytest.fixture
def target(monkeypatch):
    """`target(name, ub_bytes)` plans for that chip until the test ends."""
    from liger_kernels import _runtime

    def plan_for(name, ub_bytes=None):
        monkeypatch.setenv("LIGER_KERNELS_TARGET", name)
        if ub_bytes:
            monkeypatch.setenv("LIGER_KERNELS_UB_BYTES", str(ub_bytes))
        _runtime.reset()

    yield plan_for
    monkeypatch.undo()
    _runtime.reset()


@pytest.fixture(params=["own-tiles", "small-tiles"])
def tiling(request, target):
    """The device's own plan, then Ascend's with a buffer so small that every loop over tiles runs."""
    if request.param == "small-tiles":
        target("Ascend910B1", 8192)


@pytest.fixture
def empty_is_zero(monkeypatch):
    """For a test whose launches write nothing. torch still indexes with the places that routing leaves."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)


@pytest.fixture
def own_hooks():
    """For a test that kernelizes a model. Before kernels 0.17, all models of a family share the hooks of functions."""
    yield
    files = [file for name, file in list(sys.modules.items()) if ".modeling_" in name]
    for value in (value for file in files for value in vars(file).values()):
        if issubclass(type(value), torch.nn.Module):
            vars(value).pop("forward", None)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _empty_is_nan(request):
    """In this mode torch fills what `torch.empty` returns with NaN, so an element that no kernel wrote shows."""
    torch._C._set_deterministic_algorithms(not request.node.get_closest_marker("compiles_only"), warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
