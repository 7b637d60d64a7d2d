import sys

import pytest

from liger_kernels import _runtime

from ..patching import conftest as _finds_peft  # noqa: F401
from ..routes.conftest import _no_family_stays_applied, _stock_table  # noqa: F401

collect_ignore_glob = [] if "tests.npu.plugin" in sys.modules else ["test_*.py"]


@pytest.fixture(params=["", "transfer_to_npu"])
def _either_way(request):
    """Without the import that many NPU scripts begin with, and with it."""
    from .device import transfer_to_npu

    if request.param:
        with transfer_to_npu():
            yield
    else:
        yield


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """`backend(name)` sets it for every job until the test ends. None leaves the choice to an owner's defaults."""

    def choose(name):
        monkeypatch.setenv("LIGER_KERNELS_TUNING", str(tmp_path / "tuning.json"))
        monkeypatch.setenv("LIGER_KERNELS_NPU_BACKEND", name or "")
        _runtime.reset()

    yield choose
    monkeypatch.undo()
    _runtime.reset()
