"""Linear layers whose weights bitsandbytes holds in four bits. A weight is dequantised for one matmul at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from .projection import ParameterGrads

#: Up to here, as in decoding, bitsandbytes makes the product: it has kernels that never write the weight out.
_FEW_TOKENS = 64


class Quantized(NamedTuple):
    packed: Tensor
    state: Any  #: bitsandbytes' `QuantState`
    compute_dtype: torch.dtype | None  #: None for the input's

    def as_operand(self, x: Tensor) -> Tensor:
        return x if self.compute_dtype is None else x.to(self.compute_dtype)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed.data.view(-1, 1), self.state).to(dtype)

    def product(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, self.packed.t(), quant_state=self.state)


class FourBit(NamedTuple):
    """A `Base` for adapters. The weights never change, so autograd is not told of them."""

    weights: tuple[Quantized, ...]
    biases: tuple[Tensor | None, ...]

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.biases

    def builder(self) -> Callable[[Iterator[Any]], "FourBit"]:
        return partial(_four_bit_from, self.weights)

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "FourBit":
        return FourBit(tuple([Quantized(weight.packed, weight.state, None) for weight in self.weights]), self.biases)

    def width(self, layer: int) -> int:
        return self.weights[layer].state.shape[0]

    def add_output(self, layer: int, total: Tensor, x: Tensor, *, overwrite: bool) -> None:
        weight = self.weights[layer]
        x = weight.as_operand(x)
        if x.shape[0] > _FEW_TOKENS:
            rt.add_product(total, x, weight.matrix(x.dtype).t(), overwrite=overwrite)
        else:
            total.copy_(weight.product(x)) if overwrite else total.add_(weight.product(x))

    def add_input_grad(self, layer: int, total: Tensor, output_grad: Tensor, *, overwrite: bool) -> None:
        weight = self.weights[layer]
        output_grad = weight.as_operand(output_grad)
        rt.add_product(total, output_grad, weight.matrix(output_grad.dtype), overwrite=overwrite)

    def needs_input(self) -> bool:
        return False

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> ParameterGrads:
        pairs = zip(self.biases, output_grads, strict=True)
        return [dy.sum(0) if rt.wants_grad(bias) else None for bias, dy in pairs]

    def parameter_layers(self) -> Sequence[int]:
        return range(len(self.biases))


def _four_bit_from(weights: tuple[Quantized, ...], parameters: Iterator[Any]) -> FourBit:
    return FourBit(weights, tuple(islice(parameters, len(weights))))
