"""Beside flash-linear-attention, in a process of its own: transformers looks for it when a model's file is imported."""

import pytest
import torch
import triton
from packaging.version import Version

from .harness import packages, run


@pytest.mark.slow
def test_packed_qwen3_5_with_its_delta_rule(tmp_path):
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    if is_hopper and Version(triton.__version__) < Version("3.7.1"):
        pytest.skip("on Hopper, flash-linear-attention refuses a backward with this Triton")
    run("with_fla.py", tmp_path, *packages("fla"))
