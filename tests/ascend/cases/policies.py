"""The preference and reinforcement losses. They find a chunk's statistics and its gradient in two launches."""

import torch

from liger_kernels.nn.grpo import liger_fused_linear_grpo, triton_grpo_loss
from liger_kernels.nn.preference import liger_fused_linear_dpo

from .case import Case


def dpo(new, rows, vocabulary):
    x, weight = new(2, rows // 2, 16), new(vocabulary, 16)
    return liger_fused_linear_dpo(x, weight, new(2, rows // 2, dtype=torch.int64), None, x, weight)[0]


def grpo(new, rows, vocabulary, frozen=False):
    head, ids = (new(1, rows, 16), new(vocabulary, 16, grad=not frozen)), new(1, rows, dtype=torch.int64)
    return liger_fused_linear_grpo(*head, ids, ids == 0, new(1, grad=False), beta=0.0, temperature=0.7)[0]


def grpo_from_logits(new, rows, vocabulary):
    ids = new(1, rows - 1, dtype=torch.int64)
    return triton_grpo_loss(new(1, rows, vocabulary), None, None, ids, new(1, grad=False), beta=0.0)[0]


CASES = [
    Case("fused_dpo", dpo, [128256, 577]),
    Case("fused_grpo", grpo, [151936, 50257]),
    Case("fused_grpo_frozen_head", lambda *a: grpo(*a, frozen=True), [151936]),
    Case("grpo_from_logits", grpo_from_logits, [151936, 50257]),
]
