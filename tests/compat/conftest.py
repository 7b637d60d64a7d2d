import pytest

from .harness import build_wheel, install


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def site(wheel, tmp_path_factory):
    """A directory for PYTHONPATH with compat installed in it. The tests' own environment never has a `liger_kernel`."""
    directory = tmp_path_factory.mktemp("site")
    install("--no-deps", "--target", directory, wheel)
    return directory
