"""Tokens taken to their experts and back, around the gate.

In a model the experts' matmuls are transformers' own. Here each expert's matrices are diagonal, so that the error and
the time are those of our part.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...fused.experts import Routing, routed
from ...ops.glu.op import swiglu
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep

EXPERTS, CHOICES = 8, 2


def _inputs(new: Inputs) -> tuple[Tensor, ...]:
    """No token chooses expert 0, and the number after the last is another rank's expert."""
    tokens = new.batch * new.tokens
    choices = 1 + torch.rand(tokens, EXPERTS).topk(CHOICES).indices
    gate, up, down = (new(EXPERTS, new.hidden) for _ in range(3))
    return new(tokens, new.hidden), choices.to(new.device), new(tokens, CHOICES), gate, up, down


def _diagonals(weight: Tensor, experts: Tensor) -> Tensor:
    """Each of these experts' row of `weight`, and zeros for another rank's."""
    return (experts[..., None] == torch.arange(EXPERTS, device=weight.device)).to(weight.dtype) @ weight


def _grouped(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    experts = (torch.arange(len(rows), device=rows.device)[:, None] >= ends).sum(-1)
    return rows * _diagonals(weight, experts)


def _ours(x: Tensor, choices: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return routed(
        x,
        Routing(choices, shares, EXPERTS),
        up=lambda rows, ends: swiglu(_grouped(rows, gate, ends), _grouped(rows, up, ends)),
        down=lambda rows, ends: _grouped(rows, down, ends),
    )


def _eager(x: Tensor, choices: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    rows = x[:, None].expand(-1, CHOICES, -1)
    inner = F.silu(rows * _diagonals(gate, choices)) * (rows * _diagonals(up, choices))
    return (inner * shares[..., None] * _diagonals(down, choices)).sum(1)


SPECS = [OpSpec("patch[routed experts]", _inputs, _ours, _eager, sweep=Sweep("hidden", (128,)), benchmarks=())]
