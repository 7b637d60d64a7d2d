import threading

import pytest

from .harness import KERNELS_OF_TRANSFORMERS, ROOT, build_project, stack_path
from .mock_hub import TOKEN, MockHub


@pytest.fixture
def build(tmp_path):
    return build_project(ROOT, tmp_path / "build")


@pytest.fixture(params=KERNELS_OF_TRANSFORMERS, ids="transformers-{}".format)
def stack(request):
    return stack_path(request.param)


@pytest.fixture
def hub():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub_variables(hub, tmp_path):
    """The environment that points a process at the mock, with an empty cache and none of the user's tokens."""
    home = tmp_path / "huggingface"
    return {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": home,
        "HF_HUB_CACHE": home / "hub",
        "HF_HUB_DISABLE_TELEMETRY": "0",  # With telemetry off, kernels 0.16 sends a malformed User-Agent.
        "no_proxy": "127.0.0.1",
    }
