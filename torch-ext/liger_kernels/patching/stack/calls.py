"""The calls of a backbone's forward that are put off until all of them are known.

`_recognize/layer_stack.py` has seen that their results have no other use than the next of these calls.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._recognize.between_layers import filters_nothing
from ..._recognize.probe import Function
from ..._runtime.private import tree_map_only
from .masks import MASK_TYPES, Mask, PendingMask


class Interlude(NamedTuple):
    """A method of the backbone's that changes the hidden states after a layer."""

    method: Function
    inputs: tuple[Any, ...]  #: after the hidden states
    named: dict[str, Any]

    def run(self, x: Tensor) -> Tensor:
        return self.method(x, *self.inputs, **self.named)


class LayerCall(NamedTuple):
    layer: nn.Module
    inputs: tuple[Any, ...]  #: after the hidden states
    named: dict[str, Any]
    returns_tuple: bool
    interludes: tuple[Interlude, ...] = ()

    def with_arguments(self, change: Callable[[str | None, Any], object]) -> "LayerCall":
        """`change` gets each one's keyword, or None, and its value."""
        inputs = tuple([change(None, value) for value in self.inputs]) if self.inputs else ()
        named = {name: change(name, value) for name, value in self.named.items()}
        return LayerCall(self.layer, inputs, named, self.returns_tuple, self.interludes)

    def with_masks(self, make: Callable[[Mask], object]) -> "LayerCall":
        return self.with_arguments(lambda _, value: make(value) if type(value) in MASK_TYPES else value)

    def hidden_in(self, output: Any) -> Tensor:
        return output[0] if self.returns_tuple else output

    def run(self, x: Tensor) -> Tensor:
        """The layer, without the interludes."""
        return self.hidden_in(self.layer(x, *self.inputs, **self.named))


def masks_in(calls: Sequence[LayerCall]) -> list[Mask]:
    """Each once."""
    named = {value: None for call in calls for value in call.named.values() if type(value) in MASK_TYPES}
    return list(named | {value: None for call in calls for value in call.inputs if type(value) in MASK_TYPES})


def through_layers(x: Tensor, calls: Sequence[LayerCall], made: Mapping[Mask, object]) -> Tensor:
    """As the backbone would have run them, with what each mask has been made into."""
    for layer, inputs, named, returns_tuple, interludes in calls:
        inputs = inputs and tuple(made[value] if type(value) in MASK_TYPES else value for value in inputs)
        x = layer(
            x, *inputs, **{name: made[each] if type(each) in MASK_TYPES else each for name, each in named.items()}
        )
        x = x[0] if returns_tuple else x
        for interlude in interludes:
            x = interlude.run(x)
    return x


class PendingLayers(NamedTuple):
    """The hidden states before the first layer, and the calls that they are still to go through."""

    x: Tensor
    calls: tuple[LayerCall, ...]


Hidden = Tensor | PendingLayers


class LayerStandIn:
    def __init__(self, layer: nn.Module, n_results: int | None) -> None:
        self._layer, self._n_results = layer, n_results

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)

    def __call__(self, hidden: Hidden, /, *inputs: Any, **named: Any) -> PendingLayers | list[PendingLayers]:
        x, calls = hidden if isinstance(hidden, PendingLayers) else (hidden, ())
        pending = PendingLayers(x, (*calls, LayerCall(self._layer, inputs, named, self._n_results is not None)))
        return pending if self._n_results is None else [pending] * self._n_results


def pending_interlude(method: Function, hidden: Hidden, /, *inputs: Any, **named: Any) -> Hidden:
    if not isinstance(hidden, PendingLayers):
        return method(hidden, *inputs, **named)
    *earlier, last = hidden.calls
    interludes = (*last.interludes, Interlude(method, inputs, named))
    return PendingLayers(hidden.x, (*earlier, last._replace(interludes=interludes)))


def pending_filter(method: Function, n_results: int, hidden: Hidden, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
    """Gemma 4 has such a method, to drop the positions whose logits are not asked for. Then the layers so far run."""
    x, calls = hidden if isinstance(hidden, PendingLayers) else (hidden, ())

    def with_masks(mask: Callable[[PendingMask], object]) -> tuple[Any, ...]:
        return tree_map_only(PendingMask, mask, inputs)

    square = torch.empty(len(x), 1, x.shape[1], x.shape[1], device="meta")
    possible = with_masks(lambda _: None), with_masks(lambda _: square)
    if all(filters_nothing(method, n_results, (x, *each), named) for each in possible):
        return hidden, *inputs[: n_results - 1]
    made = cache(lambda mask: mask.made())
    others = with_masks(made)
    return method(through_layers(x, calls, {mask: made(mask) for mask in masks_in(calls)}), *others, **named)
