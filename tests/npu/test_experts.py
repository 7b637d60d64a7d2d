"""Experts with biases, clamps and adapters on the stand-in, and Llama 4's: with either backend, no costly op."""

import pytest
import torch

from ..fused.test_routed_experts import results, with_everything
from ..oracle import recording
from ..patching.models import batch_of, build, outcome
from . import fused_ops
from .costs import costly_ops
from .test_steps import PADDED, assert_as_good_as_plain, patched

BF16, NPU = torch.bfloat16, torch.device("npu", 0)


@pytest.mark.parametrize("name", ["ours", "torch_npu"])
def test_no_op_of_the_experts_is_costly(backend, name):
    backend(name)
    ours, formula, arguments = with_everything("no up", NPU, BF16)
    with costly_ops() as costly, recording() as launched, fused_ops.calls() as calls:
        got = results(ours, arguments)
    assert not costly
    assert ("npu_grouped_matmul" in calls) == ("grouped_gemm_kernel" not in launched) == (name == "torch_npu")
    for mine, exact in zip(got, results(formula, [each.float() for each in arguments]), strict=True):
        assert (mine.cpu() - exact.cpu()).norm() <= 0.03 * exact.cpu().norm()


@pytest.mark.parametrize(("name", "implementation"), [("gpt_oss", "grouped_mm"), ("llama4_text", "eager")])
def test_a_step(backend, name, implementation):
    backend(None)
    ours = patched(plain := build(name, experts=implementation, output_router_logits=False))
    assert {"expert_gate_kernel", "npu_grouped_matmul"} <= assert_as_good_as_plain(ours, plain, batch_of(*PADDED))
    assert outcome(ours, "routing") == "ran"
