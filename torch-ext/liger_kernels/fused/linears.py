"""A projection as a node by itself, such as attention's output layer with its adapters."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from .node import Node, as_rows, of_used_layers, rows_or_zeros
from .projection import ParameterGrads, Prepared, Projection


class _Inputs(NamedTuple):
    x: Tensor
    layers: Projection


class _Saved(NamedTuple):
    x: Tensor
    layers: Prepared


class _Grads(NamedTuple):
    x: Tensor | None
    layers: ParameterGrads


@dataclass
class Linears(Node[_Inputs, _Saved]):
    wants_input_grad: bool

    def forward(self, inputs: _Inputs) -> tuple[tuple[Tensor, ...], _Saved]:
        layers = inputs.layers.prepare(inputs.x)
        return tuple(layers.outputs(inputs.x)), _Saved(inputs.x, layers)

    def backward(self, saved: _Saved, output_grads: tuple[Tensor | None, ...]) -> _Grads:
        rows = rows_or_zeros(saved.layers, output_grads)
        return _Grads(
            x=saved.layers.input_grad(rows).view(saved.x.shape) if self.wants_input_grad else None,
            layers=of_used_layers(saved.layers, output_grads, saved.layers.parameter_grads(as_rows(saved.x), rows)),
        )


def linears(x: Tensor, layers: Projection) -> list[Tensor]:
    """`Projection.forward`, for a kind whose work autograd cannot follow."""
    if dtype := rt.autocast_dtype(x.device):
        x, layers = x.to(dtype), layers.autocast(dtype, x.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or any(map(rt.wants_grad, layers.parameters()))):
        return list(Linears(wants_input_grad=x.requires_grad)(_Inputs(x, layers)))
    with torch.no_grad():
        return layers.prepare(x).outputs(x)
