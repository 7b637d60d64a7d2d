"""A linear layer for each expert, with or without LoRA, on rows that are sorted by expert."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.grouped_matmul.op import grouped_matmul
from ..ops.grouped_matmul.passes import grad_like, product


class Groups(NamedTuple):
    ends: Tensor  #: where each expert's rows end
    all_rows: bool  #: whether it is known that no row lies after the last expert's


class GroupedGrads(NamedTuple):
    weight: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None


class GroupedLinear(NamedTuple):
    """Each expert's `rows @ (weight + a @ b)`. That sum, which is as large as the weight, is never formed."""

    weight: Tensor  #: (experts, inputs, outputs), with either of the last two axes innermost
    a: Tensor | None = None  #: (experts, inputs, rank)
    b: Tensor | None = None  #: (experts, rank, outputs), with the adapter's scale in it

    def transposed(self) -> "GroupedLinear":
        if self.a is None or self.b is None:
            return GroupedLinear(self.weight.mT)
        return GroupedLinear(self.weight.mT, a=self.b.mT, b=self.a.mT)

    def to(self, dtype: torch.dtype) -> "GroupedLinear":
        if self.a is None or self.b is None:
            return self if self.weight.dtype == dtype else GroupedLinear(self.weight.to(dtype))
        return GroupedLinear(self.weight.to(dtype), self.a.to(dtype), self.b.to(dtype))

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        """Outside a node."""

        def times(rows: Tensor, weight: Tensor) -> Tensor:
            return grouped_matmul(rows, weight, groups.ends, all_rows=groups.all_rows)

        output = times(rows, self.weight)
        return output if self.a is None or self.b is None else output + times(times(rows, self.a), self.b)

    # In a node

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self

    def builder(self) -> Callable[[Iterator[Any]], "GroupedLinear"]:
        return _from_saved

    def output(self, rows: Tensor, groups: Groups) -> Tensor:
        output = product(rows, self.weight, *groups)
        if self.a is None or self.b is None:
            return output
        return product(product(rows, self.a, *groups), self.b, *groups, add_to=output)

    def input_grad(self, dy: Tensor, groups: Groups) -> Tensor:
        return self.transposed().output(dy, groups)

    def needs_input(self) -> bool:
        """Whether any of its tensors wants a gradient, for which `parameter_grads` reads the rows."""
        return any(map(rt.wants_grad, self))

    def parameter_grads(self, rows: Tensor, dy: Tensor, groups: Groups) -> GroupedGrads:
        weight, a, b = self
        grads = GroupedGrads(grad_like(weight, rows, dy, *groups) if weight.requires_grad else None)
        if a is None or b is None:
            return grads
        return grads._replace(
            a=grad_like(a, rows, product(dy, b.mT, *groups), *groups) if a.requires_grad else None,
            b=grad_like(b, product(rows, a, *groups), dy, *groups) if b.requires_grad else None,
        )


def _from_saved(tensors: Iterator[Any]) -> GroupedLinear:
    return GroupedLinear(weight=next(tensors), a=next(tensors), b=next(tensors))
