"""A projection that also hands its input on, for attention that has other uses for the norm's output."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .projection import ParameterGrads, Prepared, Projection


class WithInput(NamedTuple):
    """A `Projection` whose last layer is the identity."""

    layers: Projection

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.layers.parameters()

    def why_reference(self) -> str | None:
        return self.layers.why_reference()

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "WithInput":
        return WithInput(self.layers.autocast(dtype, input_dtype))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [*self.layers.forward(x), x]

    def prepare(self, x: Tensor) -> "_PreparedWithInput":
        return _PreparedWithInput(self.layers.prepare(x))


class _PreparedWithInput(NamedTuple):
    layers: Prepared

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.layers.parameters()

    def builder(self) -> Callable[[Iterator[Any]], "_PreparedWithInput"]:
        layers = self.layers.builder()
        return lambda tensors: _PreparedWithInput(layers(tensors))

    def width(self, layer: int) -> int:
        return self.layers.width(layer)

    def outputs(self, x: Tensor, *, out: Tensor | None = None) -> list[Tensor]:
        return [*self.layers.outputs(x, out=out), x]

    def input_grad(self, output_grads: Sequence[Tensor]) -> Tensor:
        *of_layers, of_input = output_grads
        return self.layers.input_grad(of_layers).add_(of_input)

    def needs_input(self) -> bool:
        return self.layers.needs_input()

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> ParameterGrads:
        return self.layers.parameter_grads(x, output_grads[:-1])
