"""A layer's second half as one node."""

import torch.nn.functional as F
from torch import Tensor

from ...fused.gated_mlp import MLP, residual_mlp
from ...fused.projection import dense
from ...ops.norm.reference import Norm, NormOptions
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep
from .norms import EPS, eager_rms_norm


def _mlp_inputs(new: Inputs) -> tuple[Tensor, ...]:
    shapes = (new.intermediate, new.hidden), (new.intermediate, new.hidden), (new.hidden, new.intermediate)
    weights = (new(*shape, scale=shape[1] ** -0.5) for shape in shapes)
    return new.rows(new.hidden), new.rows(new.hidden), new(new.hidden), *weights


def _ours(x: Tensor, residual: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return residual_mlp(x, residual, Norm(weight, NormOptions(EPS)), MLP(dense(gate, up), dense(down), "silu"))


def _eager(x: Tensor, residual: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    summed = x + residual
    y = eager_rms_norm(summed, weight)
    return summed + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


SPECS = [
    OpSpec("patch[residual + norm + MLP]", _mlp_inputs, _ours, _eager, sweep=Sweep("hidden", (128,)), benchmarks=()),
]
