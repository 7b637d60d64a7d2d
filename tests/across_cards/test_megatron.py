"""The modules of Liger's Megatron interface, alone. test_heads.py trains megatron-core's GPT with them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import nn

from ..oracle import check, randn


def test_the_loss_without_a_group_is_torch_s(device):
    target = torch.tensor([[1, -100], [10, 4], [0, 7]], device=device)
    check(
        lambda logits: nn.LigerVocabParallelCrossEntropy(label_smoothing=0.1)(logits, target),
        lambda logits: F.cross_entropy(logits.transpose(1, 2), target, reduction="none", label_smoothing=0.1),
        randn(3, 2, 11, device=device),
    )


def test_swiglu_and_its_fallback(device):
    x, bias = randn(3, 2, 10, device=device), randn(10, device=device)
    check(nn.LigerMegatronSwiGLU(), lambda x: F.silu(x[..., :5]) * x[..., 5:], x)
    _, *passed_on = nn.LigerMegatronSwiGLU(lambda *arguments: arguments)(x, None, True)
    assert passed_on == [None, True, False]
    with pytest.raises(RuntimeError, match="bias needs a fallback_impl"):
        nn.LigerMegatronSwiGLU()(x, bias)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LigerMegatronCrossEntropy(reduction="mean"), "reduction must be"),
        (lambda: nn.LigerMegatronCrossEntropy(label_smoothing=1.0), "label_smoothing must be"),
        (lambda: nn.LigerMegatronCrossEntropy(label_smoothing_mode="local"), "label_smoothing_mode must be"),
        (lambda: nn.LigerMegatronCrossEntropy()(torch.ones(2, 3), torch.ones(2).long()), "must be 3-D"),
        (lambda: nn.LigerMegatronCrossEntropy()(torch.ones(1, 1, 3), torch.tensor([[3]])), "target holds 3"),
        (lambda: nn.LigerMegatronCrossEntropy()(torch.ones(1, 1, 3), torch.tensor([[0]]), 2), "tp_group must be"),
        (lambda: nn.LigerMegatronRMSNorm(SimpleNamespace(normalization="LayerNorm"), 8), "config.normalization"),
        (lambda: nn.LigerMegatronSwiGLU()(torch.ones(2, 3)), "even last axis"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
