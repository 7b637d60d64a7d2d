"""Modulated RMSNorm, DyT and PolyNorm: forward + backward in device time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_kernels.nn import norm_variants

from .case import LIGER, Case, Result, Settings, contenders, peer
from .step_ops import LIGER_FUNCTIONS, eager_rms_norm, race_training

EPS = 1e-6


def _race(s: Settings, ours: Any, eager: Any, inputs: list[Any], passes: int) -> Result:
    """`ours` has the name and the arguments of Liger's function. The floor is `passes` over the first input."""
    liger = peer(LIGER_FUNCTIONS, s)
    functions = contenders(s, ours, eager, **{LIGER: liger and getattr(liger, ours.__name__)})
    return race_training(s, functions, inputs, passes * inputs[0].nbytes)


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def modulated_rms_norm(per_token: bool, s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return eager_rms_norm(x, weight) * (1 + scale) + shift

    shape = 4, 4096 if per_token else 1, 3072
    inputs = [s.randn(4, 4096, 3072), s.randn(3072), s.randn(*shape), s.randn(*shape)]
    return _race(s, norm_variants.liger_modulated_rms_norm, eager, inputs, 9 if per_token else 5)


def dyt(s: Settings) -> Result:
    inputs = [s.randn(16384, 4096), s.randn(1), s.randn(4096), s.randn(4096)]
    return _race(s, norm_variants.liger_dyt, lambda x, alpha, w, b: (alpha * x).tanh() * w + b, inputs, 5)


def poly_norm(s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = x.float()
        return (sum(weight[3 - power] * _normalized(y**power) for power in (1, 2, 3)) + bias).to(x.dtype)

    bias = torch.ones((), dtype=torch.bfloat16, device=s.device, requires_grad=True)
    return _race(s, norm_variants.liger_poly_norm, eager, [s.randn(8192, 8192), s.randn(3), bias], 5)


CASES = [
    Case("ops", "Modulated RMSNorm 4 x 4096 x 3072", partial(modulated_rms_norm, False)),
    Case("ops", "Modulated RMSNorm, the same per token", partial(modulated_rms_norm, True)),
    Case("ops", "DyT 16384 x 4096", dyt),
    Case("ops", "PolyNorm 8192 x 8192", poly_norm),
]
