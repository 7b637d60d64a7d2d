"""Convolutions and recurrences for tokens in one row: the padding is put back around the mixer's call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._recognize.mixers import MaskedInput, masked_input
from ..._recognize.probe import Function, ModuleClass

_MASKED_INPUT = "_liger_masked_input"


class PaddedCache:
    """For the empty cache that a forward makes by default. It gets the keys and values in the padded batch's shape."""

    def __init__(self, cache: Any, spread_heads: Callable[[Tensor], Tensor]) -> None:
        self.cache, self.spread_heads = cache, spread_heads

    def update(self, keys: Tensor, values: Tensor, *inputs: object, **named: object) -> tuple[Tensor, Tensor]:
        self.cache.update(self.spread_heads(keys), self.spread_heads(values), *inputs, **named)
        return keys, values


class MixerMask:
    """Takes the place of a mixer's mask in a layer's call. Like `FlatMask`, it is no record."""

    def __init__(self, mask: Any, spread: Callable[[Tensor], Tensor], gather: Callable[[Tensor], Tensor]) -> None:
        self.mask, self.spread, self.gather = mask, spread, gather

    def _padded(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.spread(x)
        outputs = {name: self.spread(each) for name, each in x.outputs.items()}  # a fused layer has projected it
        rows, length, _ = next(iter(outputs.values())).shape
        return x._replace(shape=torch.Size((rows, length, x.shape[-1])), outputs=outputs)

    def mix(self, forward: Function, module: nn.Module, names: MaskedInput, x: Any, named: dict[str, Any]) -> Tensor:
        named = {name: value.cache if type(value) is PaddedCache else value for name, value in named.items()}
        some = x if isinstance(x, Tensor) else next(iter(x.outputs.values()))
        named[names.mask] = None if self.mask is None else self.mask.to(some.device)
        return self.gather(forward(module, self._padded(x), **named))


def with_padding_back(base: ModuleClass, forward: Function) -> Function:
    """For any swap's forward. It also takes tokens in one row, if the class is a mixer that is blind to the padding."""
    names = masked_input(base.forward)
    if names is None:
        return forward

    def padding_back(self: nn.Module, *inputs: Any, **named: Any) -> object:
        mask = named.get(names.mask)
        if type(mask) is not MixerMask:
            return forward(self, *inputs, **named)
        return mask.mix(forward, self, names, inputs[0] if inputs else named.pop(names.hidden), named)

    vars(padding_back)[_MASKED_INPUT] = names
    return padding_back


def gets_padding_back(module: nn.Module) -> MaskedInput | None:
    return getattr(type(module).forward, _MASKED_INPUT, None)
