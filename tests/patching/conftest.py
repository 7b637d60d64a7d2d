import importlib.util
import sys
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("peft") is None:  # `make setup` puts it here, out of the way of the other tests
    sys.path.append(str(Path(__file__).parents[2] / ".envs" / "peft"))


@pytest.fixture(autouse=True)
def _no_family_stays_applied():
    from liger_kernels.patching import stop_patching_new_models

    yield
    stop_patching_new_models()


@pytest.fixture(autouse=True)
def _no_kernels_from_the_hub(monkeypatch):
    """On transformers 5.5, building Falcon-H1 would download its convolution."""
    monkeypatch.setattr("transformers.integrations.hub_kernels._HUB_KERNEL_MAPPING", {}, raising=False)


@pytest.fixture(autouse=True)
def _convolutions_in_full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
