"""Norms beyond RMSNorm and LayerNorm, and squared ReLU: forward + backward in device time."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels.nn import functional, norm_variants, rows

from .case import LIGER, Case, Result, Settings, contenders, peer
from .ops import LIGER_FUNCTIONS, eager_rms_norm, race_training

EPS = 1e-6


def _race(s: Settings, ours: Any, eager: Any, inputs: list[Any], passes: int) -> Result:
    """`ours` has the name and the arguments of Liger's function. The floor is `passes` over the first input."""
    liger = peer(LIGER_FUNCTIONS, s)
    functions = contenders(s, ours, eager, **{LIGER: liger and getattr(liger, ours.__name__)})
    return race_training(s, functions, inputs, passes * inputs[0].nbytes)


def _normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def add_rms_norm(s: Settings) -> Result:
    def eager(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x + residual
        return eager_rms_norm(total, weight), total

    inputs = [s.randn(16384, 4096), s.randn(16384, 4096), s.randn(4096), EPS]
    return _race(s, functional.liger_fused_add_rms_norm, eager, inputs, 8)


def modulated_rms_norm(per_token: bool, s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return eager_rms_norm(x, weight) * (1 + scale) + shift

    shape = 4, 4096 if per_token else 1, 3072
    inputs = [s.randn(4, 4096, 3072), s.randn(3072), s.randn(*shape), s.randn(*shape)]
    return _race(s, norm_variants.liger_modulated_rms_norm, eager, inputs, 9 if per_token else 5)


def group_norm(shape: tuple[int, ...], s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, bias: Tensor, channels: int, groups: int, eps: float) -> Tensor:
        return F.group_norm(x, groups, weight, bias, eps)

    inputs = [s.randn(*shape), s.randn(shape[1]), s.randn(shape[1]), s.size(shape[1]), s.size(32), EPS]
    return _race(s, norm_variants.liger_group_norm, eager, inputs, 5)


def dyt(s: Settings) -> Result:
    inputs = [s.randn(16384, 4096), s.randn(1), s.randn(4096), s.randn(4096)]
    return _race(s, norm_variants.liger_dyt, lambda x, alpha, w, b: (alpha * x).tanh() * w + b, inputs, 5)


def poly_norm(s: Settings) -> Result:
    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = x.float()
        return (sum(weight[3 - power] * _normalized(y**power) for power in (1, 2, 3)) + bias).to(x.dtype)

    bias = torch.ones((), dtype=torch.bfloat16, device=s.device, requires_grad=True)
    return _race(s, norm_variants.liger_poly_norm, eager, [s.randn(8192, 8192), s.randn(3), bias], 5)


def squared_relu(s: Settings) -> Result:
    return _race(s, rows.liger_relu_squared, lambda x: F.relu(x).square(), [s.randn(8192, 16384)], 5)


# A diffusion UNet's outer and inner levels, and its VAE's last.
IMAGES = [(16, 320, 64, 64), (32, 1280, 16, 16), (2, 128, 512, 512)]
CASES = [
    Case("ops", "Add + RMSNorm 16384 x 4096", add_rms_norm),
    Case("ops", "Modulated RMSNorm 4 x 4096 x 3072", partial(modulated_rms_norm, False)),
    Case("ops", "Modulated RMSNorm, the same per token", partial(modulated_rms_norm, True)),
    *(Case("ops", f"GroupNorm {' x '.join(map(str, shape))}", partial(group_norm, shape)) for shape in IMAGES),
    Case("ops", "DyT 16384 x 4096", dyt),
    Case("ops", "PolyNorm 8192 x 8192", poly_norm),
    Case("ops", "Squared ReLU 8192 x 16384", squared_relu),
]
