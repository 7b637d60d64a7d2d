import pytest
import torch


@pytest.fixture(autouse=True)
def _empty_is_nan():
    """In this mode torch fills what `torch.empty` returns with NaN, so an element that no kernel wrote shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
