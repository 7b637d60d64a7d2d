import sys
from pathlib import Path

import pytest
import torch

from liger_kernels._runtime import dispatch, graphs

from . import stand_ins

# `make setup` puts PEFT and bitsandbytes here, out of the way of the other tests. An installed copy comes first.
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


@pytest.fixture
def formulas(device, monkeypatch):
    """For a test of where tokens go, which the interpreter would only slow down. An accelerator keeps its kernels."""
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", dispatch.KERNEL_DEVICES - {"cpu"})


@pytest.fixture
def varlen(monkeypatch):
    """The number of tokens in each call of the variable-length kernel's stand-in."""
    return stand_ins.for_varlen_attention(monkeypatch)


@pytest.fixture
def captures(device, monkeypatch):
    """The pool of each capture so far."""
    if device.type not in ("cpu", "cuda"):
        pytest.skip("needs CUDA graphs or their stand-in")
    stand_ins.for_graphs_without_a_gpu(monkeypatch, device)
    pools, plain = [], graphs.GraphPool.capture
    monkeypatch.setattr(graphs.GraphPool, "capture", lambda pool, work: pools.append(pool) or plain(pool, work))
    return pools
