import pytest

from .harness import KERNELS_OF_TRANSFORMERS, ROOT, build_project, stack_path
from .mock_hub import running_hub


@pytest.fixture
def build(tmp_path):
    return build_project(ROOT, tmp_path / "build")


@pytest.fixture(params=KERNELS_OF_TRANSFORMERS, ids="transformers-{}".format)
def stack(request):
    return stack_path(request.param)


@pytest.fixture
def hub():
    with running_hub() as server:
        yield server


@pytest.fixture
def hub_variables(hub, tmp_path):
    return hub.variables(tmp_path / "huggingface")
