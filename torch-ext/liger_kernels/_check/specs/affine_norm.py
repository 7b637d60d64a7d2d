"""Modulated RMSNorm and DyT."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...ops.affine_norm.op import liger_dyt, modulated_rms_norm
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep, wide
from .norms import EPS


def _modulated_inputs(new: Inputs, *, per_token: bool) -> tuple[Tensor, ...]:
    shape = new.batch, new.tokens if per_token else 1, new.hidden
    return new.rows(new.hidden), new(new.hidden), new(*shape), new(*shape)


def _modulated(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normed = F.rms_norm(wide(x), weight.shape, eps=EPS).to(x.dtype)
    return (normed * wide(weight) * (1 + wide(scale)) + shift).to(x.dtype)


def _dyt_parameters(joined: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A lone scalar's gradient may cancel to less than its rounding, so all three are cut from one tensor."""
    gamma, beta = joined[:-1].chunk(2)
    return joined[-1], gamma, beta


def _dyt(x: Tensor, joined: Tensor) -> Tensor:
    alpha, gamma, beta = _dyt_parameters(joined)
    return (alpha * x).tanh() * gamma + beta


SPECS = [
    OpSpec(
        "modulated_rms_norm",
        inputs=partial(_modulated_inputs, per_token=False),
        ours=modulated_rms_norm,
        eager=_modulated,
        sweep=Sweep("hidden", (3072,)),
        benchmarks=(),
    ),
    OpSpec(
        "modulated_rms_norm[per token]",
        inputs=partial(_modulated_inputs, per_token=True),
        ours=modulated_rms_norm,
        eager=_modulated,
        sweep=Sweep("hidden", (3072, 128, 577)),
        benchmarks=(),
    ),
    OpSpec(
        "liger_dyt",
        inputs=lambda new: (new.rows(new.hidden), new(2 * new.hidden + 1)),
        ours=lambda x, joined: liger_dyt(x, *_dyt_parameters(joined)),
        eager=_dyt,
        sweep=Sweep("hidden", (4096,)),
        benchmarks=(),
    ),
]
