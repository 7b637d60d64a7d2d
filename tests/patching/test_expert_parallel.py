"""Experts that transformers has shared out over two ranks. The checks are in expert_ranks.py."""

import pytest

from ..ranks import run_ranks


@pytest.mark.slow
def test_two_ranks_over_gloo(tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    run_ranks("tests.patching.expert_ranks", tmp_path, 2, "cpu", ["every_layout"])
