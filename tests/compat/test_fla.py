"""Beside flash-linear-attention, in a process of its own: transformers looks for it when a model's file is imported."""

import pytest

from .harness import packages, run


@pytest.mark.slow
def test_packed_qwen3_5_with_its_delta_rule(tmp_path):
    run("with_fla.py", tmp_path, *packages("fla"))
