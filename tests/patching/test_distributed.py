"""Sharded models against one plain model. The checks are in ranks.py."""

import importlib.util

import pytest

from ..ranks import run_ranks

PROGRAM = "tests.patching.ranks"
pytestmark = pytest.mark.slow


def test_two_ranks_over_gloo(tmp_path):
    layouts = ["ddp", "fsdp2", "fsdp2_head_alone", "fsdp2_then_patch", "fsdp2_tied_group", "fsdp2_inner_units"]
    layouts += [
        "tensor_parallel",
        "dtensor_activations",
        "fsdp1",
        "fsdp1_head_alone",
        "tiled_mlps",
        "lora_ddp",
        "lora_fsdp2",
    ]
    run_ranks(PROGRAM, tmp_path, 2, "cpu", layouts)


def test_deferred_logits_on_two_ranks_over_gloo(tmp_path):
    run_ranks(PROGRAM, tmp_path, 2, "cpu", ["deferred_ddp", "deferred_fsdp1", "deferred_fsdp2"])


@pytest.mark.gpu
def test_fsdp_on_one_gpu(tmp_path):
    run_ranks(PROGRAM, tmp_path, 1, "cuda", ["fsdp1", "fsdp1_head_alone", "fsdp2_head_alone", "lora_ddp", "lora_fsdp2"])


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="deepspeed is not installed")
def test_zero3_on_one_gpu(tmp_path):
    run_ranks(PROGRAM, tmp_path, 1, "cuda", ["zero3"])
