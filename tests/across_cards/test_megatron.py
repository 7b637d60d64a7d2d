"""The modules of Liger's Megatron interface, alone. test_heads.py trains megatron-core's GPT with them."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import nn, patching

from ..oracle import check, randn


def test_the_loss_without_a_group_is_torch_s(device):
    target = torch.tensor([[1, -100], [10, 4], [0, 7]], device=device)
    check(
        lambda logits: nn.LigerVocabParallelCrossEntropy(label_smoothing=0.1)(logits, target),
        lambda logits: F.cross_entropy(logits.transpose(1, 2), target, reduction="none", label_smoothing=0.1),
        randn(3, 2, 11, device=device),
    )


def test_swiglu_and_its_fallback(device, caplog):
    x, bias = randn(3, 2, 10, device=device), randn(10, device=device)
    check(nn.LigerMegatronSwiGLU(), lambda x: F.silu(x[..., :5]) * x[..., 5:], x)
    with_fallback = nn.LigerMegatronSwiGLU(lambda *arguments: arguments)
    for _ in range(2):
        assert with_fallback(x, None, True)[1:] == (None, True, False)
    assert caplog.text.count("no kernel for fp8_input_store") == 1
    with pytest.raises(RuntimeError, match="bias needs a fallback_impl"):
        nn.LigerMegatronSwiGLU()(x, bias)


def test_a_binding_that_another_library_has_taken_stays_and_warns(monkeypatch):
    own, theirs = (type("SwiGLUFunction", (), {"__module__": home}) for home in ("megatron.core", "elsewhere"))
    bindings = {"fusions.fused_bias_swiglu": own, "transformer.mlp": own, "transformer.moe": theirs}
    modules = {path: ModuleType(path) for path in bindings}
    for path, module in modules.items():
        module.SwiGLUFunction = bindings[path]
        monkeypatch.setitem(sys.modules, f"megatron.core.{path}", module)
    monkeypatch.setitem(sys.modules, "megatron.core.fusions.fused_swiglu_triton", None)
    with pytest.warns(UserWarning, match="transformer.moe.SwiGLUFunction is another library's") as caught:
        patching.apply_liger_kernel_to_megatron(rms_norm=False, swiglu=True)
    assert len(caught) == 1
    assert modules["transformer.mlp"].SwiGLUFunction.__wrapped__ is own
    assert modules["transformer.moe"].SwiGLUFunction is theirs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LigerMegatronCrossEntropy(reduction="mean"), "reduction must be 'none', not 'mean'"),
        (lambda: nn.LigerMegatronCrossEntropy(label_smoothing=1.0), r"label_smoothing must be in \[0, 1\)"),
        (lambda: nn.LigerMegatronCrossEntropy(label_smoothing=-0.1), r"label_smoothing must be in \[0, 1\)"),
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
