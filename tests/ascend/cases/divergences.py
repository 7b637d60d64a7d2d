"""Divergences and distillation."""

import torch

from liger_kernels.nn import distillation
from liger_kernels.nn import divergences as lk

from .case import Case


def pair(new, m, n):
    return new(m, n), new(m, n, grad=False)


def heads(new, m, n):
    return new(m, 16), new(n, 16), new(m, 16, grad=False), new(n, 16, grad=False), new(m, dtype=torch.int64)


def fused_kl(new, m, n):
    return lk.liger_fused_linear_kl_div(new(m, 16), new(n, 16), new(m, n, dtype=torch.float32, grad=False))


CASES = [
    Case("divergence_kl", lambda *a: lk.liger_kl_div(*pair(*a)), [128256, 1]),
    Case("divergence_kl_terms", lambda *a: lk.liger_kl_div(*pair(*a), reduce=False, log_target=True), [50257]),
    Case("divergence_jsd", lambda *a: lk.liger_jsd(*pair(*a)), [128256, 577]),
    Case("divergence_reverse_kl", lambda *a: lk.liger_jsd(*pair(*a), beta=1), [50257]),
    Case("divergence_tvd", lambda *a: lk.liger_tvd(*pair(*a)), [50257]),
    Case("divergence_fused_kl", fused_kl, [128256]),
    Case("divergence_fused_jsd", lambda *a: lk.liger_fused_linear_jsd(*heads(*a)), [128256, 1]),
    Case("divergence_fused_forward_kl", lambda *a: lk.liger_fused_linear_jsd(*heads(*a), 0), [151936]),
    Case("divergence_fused_reverse_kl", lambda *a: lk.liger_fused_linear_jsd(*heads(*a), 1), [262144]),
    Case("divergence_hard_jsd", lambda *a: distillation.LigerFusedLinearJSDLoss()(*heads(*a)), [50257]),
    Case("divergence_hard_cosine", lambda *a: distillation.LigerFusedLinearCosineSimilarityLoss()(*heads(*a)), [50257]),
]
