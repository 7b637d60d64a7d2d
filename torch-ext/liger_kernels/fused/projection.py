"""What a node needs from the linear layers that it multiplies by."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt

#: One for each of a projection's `parameters`, in their order. None where no gradient is wanted.
ParameterGrads = Sequence[Tensor | None]


class Projection(Protocol):
    """Linear layers that share an input, such as q, k and v."""

    def parameters(self) -> tuple[Tensor | None, ...]:
        """Every tensor that may want a gradient."""

    def why_reference(self) -> str | None:
        """Why a node cannot take those tensors."""

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "Projection":
        """The same layers with their matmuls in `dtype`, for an input that had `input_dtype` before it was cast."""

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each layer's output, outside a node."""

    def prepare(self, x: Tensor) -> "Prepared":
        """In a node: the part of the forward whose results the backward reads. It has none of the large matmuls."""


class Prepared(Protocol):
    """A projection that has seen its input, and what a node saves of it. The backward's arguments are matrices."""

    def parameters(self) -> tuple[Tensor | None, ...]:
        """The tensors to save."""

    def builder(self) -> Callable[[Iterator[Any]], "Prepared"]:
        """A function that makes it again for the backward, from an iterator of those tensors. It holds none of them."""

    def width(self, layer: int) -> int:
        """Of its output."""

    def outputs(self, x: Tensor, *, out: Tensor | None = None) -> list[Tensor]:
        """The rest of the forward. `out` is for a single layer and a matrix x."""

    def input_grad(self, output_grads: Sequence[Tensor]) -> Tensor:
        """A new tensor, which the node may overwrite."""

    def needs_input(self) -> bool:
        """Whether `parameter_grads` reads x."""

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> ParameterGrads:
        """Those of the `Projection`'s parameters."""


class Dense(NamedTuple):
    """Plain `nn.Linear` layers: a `Projection`, which is `Prepared` as it is, and a `Base` for adapters."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    #: In the backward: which parameters wanted their gradients when the forward ran. That may have changed since.
    wanted: tuple[bool, ...] = ()

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.weights + self.biases

    def why_reference(self) -> str | None:
        return rt.why_not_operands(*self.weights, *self.biases)

    def builder(self) -> Callable[[Iterator[Any]], "Dense"]:
        return partial(
            _dense_from, tuple([tensor is not None and tensor.requires_grad for tensor in self.parameters()])
        )

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "Dense":
        if all(tensor is None or tensor.dtype == dtype for tensor in self.parameters()):
            return self
        return self.builder()(None if tensor is None else tensor.to(dtype) for tensor in self.parameters())

    def forward(self, x: Tensor) -> list[Tensor]:
        return [F.linear(x, weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True)]

    def replica(self, shards: rt.RowShards) -> "Dense":
        return self.builder()(map(shards.replica, self.parameters()))

    def prepare(self, x: Tensor) -> "Dense":
        return self

    def outputs(self, x: Tensor, *, out: Tensor | None = None) -> list[Tensor]:
        if out is None:
            return self.forward(x)
        (weight,), (bias,) = self.weights, self.biases
        return [torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)]

    def width(self, layer: int) -> int:
        return self.weights[layer].shape[0]

    def add_output(self, layer: int, total: Tensor, x: Tensor, *, overwrite: bool) -> None:
        rt.add_product(total, x, self.weights[layer].t(), overwrite=overwrite)

    def add_input_grad(self, layer: int, total: Tensor, output_grad: Tensor, *, overwrite: bool) -> None:
        rt.add_product(total, output_grad, self.weights[layer], overwrite=overwrite)

    def input_grad(self, output_grads: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
        (first_grad, first_weight), *others = zip(output_grads, self.weights, strict=True)
        total = torch.mm(first_grad, first_weight, out=out)
        for grad, weight in others:
            rt.add_product(total, grad, weight)
        return total

    def needs_input(self) -> bool:
        return any(self.wanted[: len(self.weights)])

    def parameter_grads(
        self, x: Tensor | None, output_grads: Sequence[Tensor], *, add_to: ParameterGrads | None = None
    ) -> ParameterGrads:
        """`add_to` is the result for other rows, which is changed in place."""
        totals, wanted = iter(add_to or ()), iter(self.wanted)
        grads: list[Tensor | None] = []
        for dy in output_grads:  # the weights'
            total = next(totals, None)
            if next(wanted):
                assert x is not None
                if total is None:
                    total = torch.mm(dy.t(), x)
                else:
                    rt.add_product(total, dy.t(), x)
            grads.append(total)
        for dy in output_grads:  # the biases'
            total = next(totals, None)
            if next(wanted):
                total = dy.sum(0) if total is None else total.add_(dy.sum(0))
            grads.append(total)
        return grads


def _dense_from(wanted: tuple[bool, ...], parameters: Iterator[Any]) -> Dense:
    n_layers = len(wanted) // 2
    return Dense(tuple(islice(parameters, n_layers)), tuple(islice(parameters, n_layers)), wanted)


def dense(*weights: Tensor) -> Dense:
    """Layers without biases."""
    return Dense(weights, biases=(None,) * len(weights))
