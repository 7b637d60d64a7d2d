"""A norm after a sublayer, with the residual's addition and the layer's scale."""

import torch
from torch import Tensor

from ...ops.norm.op import norm_add
from ...ops.norm.reference import NormOptions
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep, wide
from .norms import EPS, eager_rms_norm

_FACTOR = 0.75


def _inputs(new: Inputs) -> tuple[Tensor, ...]:
    return new.rows(new.hidden), new.rows(new.hidden), new(new.hidden)


def _scaled(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    options = NormOptions(EPS, weight_offset=1.0, rounding="gemma")
    return norm_add(x, residual, weight, options, x.new_full((1,), _FACTOR))


def _eager_scaled(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    normed = wide(x) * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + EPS)
    return (residual + (normed * (1 + wide(weight))).to(x.dtype)) * _FACTOR


SPECS = [
    OpSpec(
        "patch[norm + residual]",
        _inputs,
        ours=lambda x, residual, weight: norm_add(x, residual, weight, NormOptions(EPS)),
        eager=lambda x, residual, weight: residual + eager_rms_norm(x, weight),
        sweep=Sweep("hidden", (4096, 577)),
        benchmarks=(),
    ),
    OpSpec(
        "patch[norm + residual + scale]",
        _inputs,
        ours=_scaled,
        eager=_eager_scaled,
        sweep=Sweep("hidden", (2560, 577, 5376)),
        benchmarks=(),
    ),
]
