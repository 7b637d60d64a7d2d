"""Linear layers with LoRA adapters: each gives `base(x) + scale * b(a(dropout(x)))`, summed over its adapters.

The low-rank product is written first and the base's matmul adds onto it, so no pass exists only to add or to scale.
Without dropout, the adapters of all the layers share one matmul for their A matrices, in each direction.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _runtime as rt
from .dropout import Dropouts, Masks, dropped
from .linears import linears
from .node import as_rows
from .projection import ParameterGrads


class Base(Protocol):
    """The layers under the adapters. A method that a `Projection` or a `Prepared` has means the same here."""

    @property
    def biases(self) -> tuple[Tensor | None, ...]: ...

    def parameters(self) -> tuple[Tensor | None, ...]: ...

    def builder(self) -> Callable[[Iterator[Any]], "Base"]: ...

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "Base": ...

    def width(self, layer: int) -> int: ...

    def add_output(self, layer: int, total: Tensor, x: Tensor, *, overwrite: bool) -> None:
        """Without the bias."""

    def add_input_grad(self, layer: int, total: Tensor, output_grad: Tensor, *, overwrite: bool) -> None: ...

    def needs_input(self) -> bool: ...

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> ParameterGrads: ...

    def parameter_layers(self) -> Sequence[int]: ...


class Adapter(NamedTuple):
    layer: int  #: which of the base's
    a: Tensor  #: (rank, inputs)
    b: Tensor  #: (outputs, rank)
    bias: Tensor | None  #: b's
    scale: float
    dropout: float = 0.0


class Lora(NamedTuple):
    """A `Projection`. The adapters have one dtype, and are in their layers' order. A 4-bit base may have none."""

    base: Base
    adapters: tuple[Adapter, ...]
    #: Under autocast, whether dropout would get the input as it comes. Otherwise it gets it in the adapters' dtype.
    drops_uncast_input: bool = False
    #: Under autocast, that of the low-rank matmuls, which is otherwise the adapters' own, and the input's before.
    autocast_dtype: torch.dtype | None = None
    input_dtype: torch.dtype | None = None

    def parameters(self) -> tuple[Tensor | None, ...]:
        tensors = self.base.parameters()
        for adapter in self.adapters:
            tensors += adapter.a, adapter.b, adapter.bias
        return tensors

    def why_reference(self) -> None:
        """Never: it has no other way to run, so layers whose adapters a node cannot take are left to PEFT."""

    def autocast(self, dtype: torch.dtype, input_dtype: torch.dtype) -> "Lora":
        return Lora(self.base.autocast(dtype, input_dtype), self.adapters, self.drops_uncast_input, dtype, input_dtype)

    def forward(self, x: Tensor) -> list[Tensor]:
        return linears(x, self)

    def prepare(self, x: Tensor) -> "_PreparedLora":
        return _PreparedLora(self.base, x.shape[-1], _low_rank(self, as_rows(x)) if self.adapters else None)


class _Slot(NamedTuple):
    """An adapter without its tensors."""

    layer: int
    rank: int
    scale: float
    dropout: float
    wants_a_grad: bool
    wants_b_grad: bool
    wants_bias_grad: bool


class _Facts(NamedTuple):
    slots: list[_Slot]
    ranks: list[int]
    grad_dtype: torch.dtype  #: the adapters' own
    dropouts: Dropouts | None


def _parts(joined: Tensor, ranks: list[int], axis: int) -> Sequence[Tensor]:
    return (joined,) if len(ranks) == 1 else joined.split_with_sizes(ranks, axis)


@dataclass(slots=True)
class _LowRank:
    """The adapters' half of one call. Its tensors have the dtype of the low-rank matmuls."""

    facts: _Facts
    a: Tensor  #: the adapters' A matrices, one below another
    bs: list[Tensor]
    low: Tensor  #: their products with the input, side by side
    #: With dropout, one of these two is kept. A CUDA graph cannot set the generator back, so there it is the masks.
    random_state: Tensor | None = None
    masks: Masks | None = None
    biases: Sequence[Tensor | None] = ()  #: in the forward
    low_grad: Tensor | None = None  #: in the backward, once it has been computed

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.a, self.low, self.random_state, *self.bs, *(self.masks or ())

    def builder(self) -> Callable[[Iterator[Any]], "_LowRank"]:
        return partial(_low_rank_from, self.facts, len(self.masks or ()))

    def of_each(self, joined: Tensor, axis: int) -> Sequence[Tensor]:
        return _parts(joined, self.facts.ranks, axis)

    def cast(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.a.dtype else x.to(self.a.dtype)

    def add_outputs(self, totals: Sequence[Tensor], is_blank: list[bool]) -> None:
        lows = self.of_each(self.low, 1)
        for slot, low, b, bias in zip(self.facts.slots, lows, self.bs, self.biases, strict=True):
            rt.add_product(totals[slot.layer], low, b.t(), overwrite=is_blank[slot.layer], scale=slot.scale)
            is_blank[slot.layer] = False
            if bias is not None:
                totals[slot.layer].add_(bias, alpha=slot.scale)

    def _low_grad(self, output_grads: Sequence[Tensor]) -> Tensor:
        if self.low_grad is None:
            self.low_grad = torch.empty_like(self.low)
            for slot, part, b in zip(self.facts.slots, self.of_each(self.low_grad, 1), self.bs, strict=True):
                rt.add_product(part, self.cast(output_grads[slot.layer]), b, overwrite=True, scale=slot.scale)
        return self.low_grad

    def _masks(self, dropouts: Dropouts) -> Masks:
        if self.masks is None:
            assert self.random_state is not None
            self.masks = dropouts.draw_again(self.random_state)
        return self.masks

    def input_grad(self, output_grads: Sequence[Tensor]) -> Tensor:
        low_grad, dropouts = self._low_grad(output_grads), self.facts.dropouts
        if dropouts is None:
            return torch.mm(low_grad, self.a)
        each = zip(
            self.of_each(low_grad, 1), self.of_each(self.a, 0), self._masks(dropouts), dropouts.rates, strict=True
        )
        terms = (dropped(torch.mm(part, a), mask, rate) for part, a, mask, rate in each)
        total = next(terms)
        for term in terms:
            total.add_(term)
        return total

    def needs_input(self) -> bool:
        return any(slot.wants_a_grad for slot in self.facts.slots)

    def _a_grads(self, x: Tensor, low_grad: Tensor) -> Sequence[Tensor]:
        joined, dropouts = torch.empty_like(self.a, dtype=self.facts.grad_dtype), self.facts.dropouts
        grads = self.of_each(joined, 0)
        if dropouts is None:
            rt.add_product(joined, low_grad.t(), x, overwrite=True)
            return grads
        each = zip(grads, self.of_each(low_grad, 1), self._masks(dropouts), dropouts.rates, strict=True)
        for grad, part, mask, rate in each:
            rt.add_product(grad, part.t(), dropped(x, mask, rate), overwrite=True)
        return grads

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> list[Tensor | None]:
        slots, dtype = self.facts.slots, self.facts.grad_dtype
        a_grads: Sequence[Tensor | None] = [None] * len(slots)
        if self.needs_input():
            assert x is not None
            a_grads = self._a_grads(self.cast(x), self._low_grad(output_grads))
        grads: list[Tensor | None] = []
        for slot, a_grad, low, b in zip(slots, a_grads, self.of_each(self.low, 1), self.bs, strict=True):
            dy, b_grad = output_grads[slot.layer], None
            if slot.wants_b_grad:
                b_grad = torch.empty_like(b, dtype=dtype)
                rt.add_product(b_grad, self.cast(dy).t(), low, overwrite=True, scale=slot.scale)
            bias_grad = rt.wide_sum(dy, 0, dtype).mul_(slot.scale) if slot.wants_bias_grad else None
            grads += a_grad if slot.wants_a_grad else None, b_grad, bias_grad
        return grads


def _low_rank_from(facts: _Facts, n_masks: int, tensors: Iterator[Any]) -> _LowRank:
    a, low, random_state = islice(tensors, 3)
    bs, masks = list(islice(tensors, len(facts.slots))), list(islice(tensors, n_masks))
    return _LowRank(facts, a, bs, low, random_state, masks or None)


def _facts(lora: Lora, x: Tensor) -> _Facts:
    slots = [
        _Slot(layer, a.shape[0], scale, dropout, a.requires_grad, b.requires_grad, rt.wants_grad(bias))
        for layer, a, b, bias, scale, dropout in lora.adapters
    ]
    own_dtype, rates, dropouts = lora.adapters[0].a.dtype, tuple([slot.dropout for slot in slots]), None
    if any(rates):
        dtype = lora.input_dtype if lora.drops_uncast_input and lora.input_dtype else own_dtype
        dropouts = Dropouts(rates, x.shape, dtype, x.device)
    return _Facts(slots, [slot.rank for slot in slots], own_dtype, dropouts)


def _matrices(adapters: Sequence[Adapter], ranks: list[int], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """In `dtype`, by one launch at most: the A matrices one below another, and each B."""
    own_as, own_bs = [adapter.a for adapter in adapters], [adapter.b for adapter in adapters]
    first = own_as[0]
    if first.dtype == dtype:
        return first if len(own_as) == 1 else torch.cat(own_as), own_bs
    a = first.new_empty(sum(ranks), first.shape[1], dtype=dtype)
    bs = [torch.empty_like(b, dtype=dtype) for b in own_bs]
    rt.private.copy_all([*_parts(a, ranks, axis=0), *bs], own_as + own_bs)
    return a, bs


def _low_rank(lora: Lora, x: Tensor) -> _LowRank:
    facts = _facts(lora, x)
    a, bs = _matrices(lora.adapters, facts.ranks, lora.autocast_dtype or facts.grad_dtype)
    low = a.new_empty(x.shape[0], a.shape[0])
    low_rank = _LowRank(facts, a, bs, low, biases=[adapter.bias for adapter in lora.adapters])
    x = low_rank.cast(x)
    if facts.dropouts is None:
        rt.add_product(low, x, a.t(), overwrite=True)
        return low_rank
    if rt.may_wait(x.device):
        low_rank.random_state, masks = facts.dropouts.draw_repeatably()
    else:
        masks = low_rank.masks = facts.dropouts.draw()
    each = zip(low_rank.of_each(low, 1), low_rank.of_each(a, 0), masks, facts.dropouts.rates, strict=True)
    for part, matrix, mask, rate in each:
        rt.add_product(part, dropped(x, mask, rate), matrix.t(), overwrite=True)
    return low_rank


class _PreparedLora(NamedTuple):
    base: Base
    input_width: int
    low_rank: _LowRank | None

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.base.parameters() + (() if self.low_rank is None else self.low_rank.tensors())

    def builder(self) -> Callable[[Iterator[Any]], "_PreparedLora"]:
        base, width = self.base.builder(), self.input_width
        low_rank = None if self.low_rank is None else self.low_rank.builder()
        return lambda tensors: _PreparedLora(base(tensors), width, low_rank(tensors) if low_rank else None)

    def width(self, layer: int) -> int:
        return self.base.width(layer)

    def outputs(self, x: Tensor, *, out: Tensor | None = None) -> list[Tensor]:
        base, lead, rows = self.base, x.shape[:-1], as_rows(x)
        layers = range(len(base.biases))
        outputs = [x.new_empty(*lead, base.width(layer)) for layer in layers] if out is None else [out]
        totals, is_blank = [as_rows(output) for output in outputs], [bias is None for bias in base.biases]
        for total, bias in zip(totals, base.biases, strict=True):
            if bias is not None:
                total.copy_(bias)
        if self.low_rank is not None:
            self.low_rank.add_outputs(totals, is_blank)
        for layer in layers:
            base.add_output(layer, totals[layer], rows, overwrite=is_blank[layer])
        return outputs

    def input_grad(self, output_grads: Sequence[Tensor]) -> Tensor:
        first, is_blank = output_grads[0], self.low_rank is None
        if self.low_rank is None:
            total = first.new_empty(first.shape[0], self.input_width)
        else:
            total = self.low_rank.input_grad(output_grads).to(first.dtype)
        for layer, grad in enumerate(output_grads):
            self.base.add_input_grad(layer, total, grad, overwrite=is_blank and layer == 0)
        return total

    def needs_input(self) -> bool:
        return self.base.needs_input() or (self.low_rank is not None and self.low_rank.needs_input())

    def parameter_grads(self, x: Tensor | None, output_grads: Sequence[Tensor]) -> ParameterGrads:
        of_adapters = [] if self.low_rank is None else self.low_rank.parameter_grads(x, output_grads)
        return [*self.base.parameter_grads(x, output_grads), *of_adapters]

    def parameter_layers(self) -> Sequence[int]:
        slots = [] if self.low_rank is None else self.low_rank.facts.slots
        return [*self.base.parameter_layers(), *(slot.layer for slot in slots for _ in ("a", "b", "bias"))]
