"""Modulated RMSNorm, DyT, PolyNorm, GroupNorm and squared ReLU."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...nn.rows import liger_relu_squared
from ...ops.norm_variants import formula, liger_dyt, liger_group_norm, liger_poly_norm, modulated_rms_norm
from ..inputs import Inputs
from .op import Op


def _modulated_inputs(per_token: bool, new: Inputs) -> tuple[Tensor, ...]:
    shape = new.batch, new.tokens if per_token else 1, new.hidden
    return new.rows(new.hidden), new(new.hidden), new(*shape), new(*shape)


def _modulated(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return formula(x, weight, shift, scale, ("modulated", 1e-6, 0.0, True, 1))


def _group_inputs(new: Inputs) -> tuple[Any, ...]:
    channels = new.kv_heads * new.heads
    return new(new.batch, channels, new.hidden), new(channels), new(channels), channels, new.kv_heads, 1e-6


OPS = [
    Op("modulated_rms_norm", partial(_modulated_inputs, False), modulated_rms_norm, _modulated),
    Op("modulated_rms_norm[per token]", partial(_modulated_inputs, True), modulated_rms_norm, _modulated),
    # A lone scalar's gradient may cancel to less than its rounding, so these cut their parameters from one tensor.
    Op(
        "liger_dyt",
        lambda new: (new.rows(new.hidden), new(2 * new.hidden + 1)),
        lambda x, p: liger_dyt(x, p[-1], *p[:-1].chunk(2)),
        lambda x, p: (p[-1] * x).tanh() * p[:-1].chunk(2)[0] + p[:-1].chunk(2)[1],
    ),
    Op(
        "liger_poly_norm",
        lambda new: (new.rows(new.intermediate), new(4)),
        lambda x, p: liger_poly_norm(x, p[:3], p[3]),
        lambda x, p: formula(x, p[:3], p[3], None, ("poly", 1e-6, 0.0, False, 1)),
    ),
    Op("liger_group_norm", _group_inputs, liger_group_norm, lambda x, w, b, _, n, eps: F.group_norm(x, n, w, b, eps)),
    Op("liger_relu_squared", lambda new: (new.rows(new.intermediate),), liger_relu_squared, lambda x: x.relu() ** 2),
]
