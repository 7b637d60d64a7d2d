"""A weight of transformers' experts as a `GroupedLinear`, with its adapter from PEFT's `target_parameters`."""

from typing import Any

from torch import nn

from .._runtime.private import is_bare, submodules_of
from ..fused.grouped_linear import GroupedLinear
from .probe import ModuleClass, noise, once_for_each_class, same, stand_in

#: For the length of a call, PEFT makes this a parametrization of the weight.
_FACTORS = "peft.tuners.lora.layer", "_LoraFactorsProxy"


def _probe(cls: ModuleClass) -> bool | None:
    weight, lhs, rhs = noise(3, 5, 4), noise(3, 5, 2, seed=1), noise(3, 2, 4, seed=2)
    proxy: Any = stand_in(cls, lhs=lhs, rhs=rhs, scaling=0.7)
    return same(cls.forward(proxy, weight), weight + 0.7 * lhs @ rhs, weight, lhs, rhs) or None


_examine_factors = once_for_each_class(_probe)


def _with_adapter(parametrizations: Any) -> GroupedLinear | None:
    """In the orientation of the parameter. None for anything but one adapter that we know."""
    if len(parametrizations) != 1:
        return None
    (proxy,) = parametrizations
    cls = type(proxy)
    if (cls.__module__, cls.__name__) != _FACTORS or not is_bare(proxy) or not _examine_factors(cls).formula:
        return None
    return GroupedLinear(parametrizations.original, proxy.lhs.contiguous(), (proxy.scaling * proxy.rhs).contiguous())


def grouped_linear_of(module: nn.Module, name: str, *, inputs_first: bool) -> GroupedLinear:
    """With any other parametrization, the weight is the one that the module's own code would read."""
    by_name = submodules_of(module).get("parametrizations", ())
    linear = _with_adapter(by_name[name]) if name in by_name else None
    if linear is None:
        linear = GroupedLinear(getattr(module, name))
    return linear if inputs_first else linear.transposed()
