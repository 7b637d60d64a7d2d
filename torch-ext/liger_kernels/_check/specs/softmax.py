"""Softmax and sparsemax."""

import torch
from torch import Tensor

from ...nn.softmax import liger_softmax, liger_sparsemax
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep, wide
from .norms import matrices

_WIDTHS = Sweep("hidden", (4096, 1, 577, 32768))


def _coarse(new: Inputs) -> tuple[Tensor]:
    """Values that add up exactly. Sparsemax's gradient jumps where rounding moves an entry across the threshold."""
    return ((new.rows(new.hidden).detach() * 32).round().div(32).requires_grad_(),)


def _sparsemax(x: Tensor) -> Tensor:
    """Algorithm 1 of Martins and Astudillo, 2016."""
    ordered = wide(x).sort(descending=True).values
    support = 1 + torch.arange(1, x.shape[-1] + 1, device=x.device) * ordered > ordered.cumsum(-1)
    threshold = ((ordered * support).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
    return (x - threshold).relu().to(x.dtype)


SPECS = [
    OpSpec(
        "liger_softmax",
        inputs=lambda new: (new.rows(new.hidden),),
        ours=liger_softmax,
        eager=lambda x: x.softmax(-1),
        sweep=_WIDTHS,
        benchmarks=matrices("Softmax", (16384, 4096), (4096, 128256)),
    ),
    OpSpec("liger_sparsemax", _coarse, liger_sparsemax, _sparsemax, sweep=_WIDTHS, benchmarks=()),
]
