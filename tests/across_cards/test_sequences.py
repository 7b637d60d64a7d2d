"""Sequence and context parallelism, and ranks whose tokens differ. The checks are in sequence_ranks.py."""

import pytest

from ..ranks import ROOT, run_ranks

PROGRAM = "tests.across_cards.sequence_ranks"
pytestmark = pytest.mark.slow


def test_two_ranks_over_gloo(tmp_path):
    checks = [
        "ops_on_dtensors",
        "rows_that_no_rank_has",
        "results_of_collectives",
        "compiled_norm",
        "sequence_parallel",
        "fused_layer_on_shards",
        "context_parallel_alone",
        "context_parallel_without_hooks",
        "attention_that_drops_the_mask",
        "packed_rows_on_one_rank",
        "tiled_mlps_with_sequence_parallelism",
        "trainer_with_context_parallelism",
    ]
    run_ranks(PROGRAM, tmp_path, 2, "cpu", checks, path=[ROOT / "compat"])


def test_four_ranks_over_gloo(tmp_path):
    checks = [
        "ops_on_a_mesh_of_two_axes",
        "sequence_parallel_with_fsdp2",
        "context_parallel_with_fsdp2",
        "context_and_data_parallel_experts",
        "unlike_ranks",
        "tiled_mlps",
    ]
    run_ranks(PROGRAM, tmp_path, 4, "cpu", checks)


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    checks = ["ops_on_dtensors", "results_of_collectives", "sequence_parallel", "fused_layer_on_shards"]
    run_ranks(PROGRAM, tmp_path, 1, "cuda", checks)
