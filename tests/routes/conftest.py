import kernels
import pytest
import transformers
from transformers.integrations import hub_kernels

from ..patching.conftest import _no_family_stays_applied  # noqa: F401
from ..patching.models import build
from .stock import STOCK_NORM


@pytest.fixture(autouse=True)
def _stock_table(monkeypatch, device, own_hooks):
    """transformers maps RMSNorm to another publisher's layer, and whatever a test registers ends with the test."""
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", {"RMSNorm": {device.type: STOCK_NORM}})
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield
    if hasattr(transformers.PreTrainedModel, "_liger_kernels_on"):
        transformers.PreTrainedModel._liger_kernels_on = None


@pytest.fixture
def saved(tmp_path, device):
    """`saved(name)` gives a plain model, and a function that loads it as users do."""

    def save(name="qwen3", experts="eager", **changes):
        plain = build(name, device, experts, **changes)
        plain.save_pretrained(tmp_path / name)

        def load(use_kernels=True, **options):
            options = {"device_map": device, "experts_implementation": experts} | options
            return type(plain).from_pretrained(tmp_path / name, use_kernels=use_kernels, **options)

        return plain, load

    return save
