"""A vocabulary that is sharded over ranks. The checks are in heads.py, parallel_models.py and megatron_gpt.py."""

import re
import subprocess
import sys

import pytest
import torch

from ..compat.harness import environment, packages
from ..patching.models import build
from ..ranks import ROOT, environment_of_ranks, run_ranks

pytestmark = pytest.mark.slow
PROGRAM = "tests.across_cards.program"
EVERYWHERE = ["fused_loss", "extreme_logits", "log_probs", "post_training", "traffic", "faults_raise_on_every_rank"]


def test_two_ranks_over_gloo(tmp_path):
    checks = [*EVERYWHERE, "metrics_and_token_scaling", "loss_of_logits", "sequence_sharded_input", "liger_s_functions"]
    checks += ["other_dtypes", "frozen_parts", "no_labels", "bad_arguments", "whole_reference_beside_shards"]
    checks += ["other_post_training", "count_of_grpo_s_tokens", "score_centering_gathers_the_head"]
    checks += ["smoothing_on_a_rank_without_words"]
    checks += ["tp_plan", "logits_that_are_kept", "by_torch", "compiled_model", "the_manual_s_examples", "trl_s_head"]
    checks += ["head_with_an_adapter"]
    checks += ["start_megatron", "label_smoothing", "norm_that_megatron_builds", "gpt"]
    libraries = [ROOT / "compat", environment("peft"), *packages("megatron", "trl-1.20", "datasets")]
    run_ranks(PROGRAM, tmp_path, 2, "cpu", checks, libraries)


def test_four_ranks_over_gloo(tmp_path):
    run_ranks(PROGRAM, tmp_path, 4, "cpu", [*EVERYWHERE, "with_fsdp"])


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    checks = ["wide_shard", "traffic", "fused_loss", "log_probs", "post_training", "host_never_waits", "by_torch"]
    run_ranks(PROGRAM, tmp_path, 1, "cuda", checks)


def test_the_example_under_torchrun(tmp_path):
    plain = build("llama", num_key_value_heads=2)
    plain.save_pretrained(tmp_path)
    torch.manual_seed(0)
    tokens = torch.randint(plain.config.vocab_size, (1, 6))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = [ROOT / "examples/tensor_parallel.py", "--model", tmp_path, "--tokens", "6", "--steps", "2"]
    variables = environment_of_ranks("cpu") | {"HF_HUB_OFFLINE": "1"}
    command = [*torchrun, "--nproc-per-node", "2", *example]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = map(float, re.findall(r"loss (\d+\.\d+)", done.stdout))
    assert first == pytest.approx(plain(tokens, labels=tokens).loss.item(), abs=1e-4) and second < first
    assert re.search("^ran .*: fused_linear_cross_entropy", done.stdout, re.M) and "without fusing" not in done.stderr
