"""Models with the causal convolution on the stand-in."""

import pytest
import torch

import liger_kernels as lk

from ..patching.models import batch_of, build
from .costs import costly_ops
from .test_steps import WHOLE, assert_as_good_as_plain, patched


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hybrid_model(dtype):
    plain = build("falcon_h1").to(dtype)
    assert "window_kernel" in assert_as_good_as_plain(patched(plain), plain, batch_of(*WHOLE))


def test_boundaries_cost_no_wait(launches):
    x, weight = torch.randn(1, 6, 3).to("npu").mT, torch.randn(3, 4).to("npu").requires_grad_()
    offsets, seq_idx = torch.tensor([0, 2, 6]).int().to("npu"), torch.tensor([[0, 0, 1, 1, 1, 1]]).to("npu")
    with costly_ops() as costly:
        got = lk.layers.LigerCausalConv1d()(x, weight, cu_seq_lens_q=offsets)
        want = lk.causal_conv1d(x, weight, seq_idx=seq_idx)
        want.sum().backward()
    assert not costly and launches.count("window_kernel") == 3
    assert torch.equal(got.cpu(), want.cpu())
