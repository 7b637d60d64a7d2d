"""The losses on a vocabulary that is sharded over ranks. The checks are in heads.py."""

import pytest

from ..ranks import run_ranks

pytestmark = pytest.mark.slow
PROGRAM = "tests.across_cards.heads"
EVERYWHERE = ["fused_loss", "metrics_and_token_scaling", "loss_of_logits", "extreme_logits", "log_probs"]
EVERYWHERE += ["post_training", "sequence_sharded_input", "traffic", "liger_s_functions"]
MORE = ["other_dtypes", "frozen_parts", "no_labels", "bad_arguments"]


def test_two_ranks_over_gloo(tmp_path):
    run_ranks(PROGRAM, tmp_path, 2, "cpu", [*EVERYWHERE, *MORE, "faults_raise_on_every_rank", "compiled"])


def test_four_ranks_over_gloo(tmp_path):
    run_ranks(PROGRAM, tmp_path, 4, "cpu", [*EVERYWHERE, "faults_raise_on_every_rank"])


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    run_ranks(PROGRAM, tmp_path, 1, "cuda", ["wide_shard", "traffic", "fused_loss", "log_probs", "host_never_waits"])
