"""A weight of transformers' experts as a `GroupedLinear`, with its adapter from PEFT's `target_parameters`.

PEFT wraps the experts once for each such weight. For the length of a call, the wrapper gives the weight a
parametrization, which adds the adapter to it.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .._runtime.private import is_bare, submodules_of
from ..fused.grouped_linear import GroupedLinear
from .probe import ModuleClass, noise, once_for_each_class, same, stand_in

_PARAMETRIZATION = "peft.tuners.lora.layer", "_LoraFactorsProxy"


class Factors(NamedTuple):
    """`scaling * lhs @ rhs` is added to the parameter."""

    lhs: Tensor
    rhs: Tensor
    scaling: float


def _trial() -> tuple[Tensor, Factors]:
    return nn.Parameter(noise(3, 5, 4)), Factors(noise(3, 5, 2, seed=1), noise(3, 2, 4, seed=2), 0.7)


def _is_sum(got: Tensor, weight: Tensor, factors: Factors) -> bool | None:
    lhs, rhs, scaling = factors
    return same(got, weight + scaling * lhs @ rhs, weight, lhs, rhs) or None


def _probe_parametrization(cls: ModuleClass) -> bool | None:
    weight, factors = _trial()
    proxy: Any = stand_in(cls, **factors._asdict())
    return _is_sum(cls.forward(proxy, weight), weight, factors)


class _Scales(nn.Module):
    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


def _probe_wrapper(cls: Any) -> bool | None:
    """With one active adapter. A PEFT that reads anything new is declined."""
    (weight, factors), inner = _trial(), _Scales()
    inner.weight = weight
    wrapper: Any = stand_in(
        cls,
        base_layer=inner,
        parameter_name="weight",
        num_experts=len(weight),
        lora_A={"p": None},
        active_adapters=["p", "elsewhere"],
        disable_adapters=False,
        merged=False,
        get_base_layer=lambda: inner,
        get_delta_factors={"p": factors}.get,
        _check_forward_args=lambda x: None,
        _activate_lora=lambda names: cls._activate_lora(wrapper, names),
        _remove_parametrizations=lambda: cls._remove_parametrizations(wrapper),
    )
    return _is_sum(cls.forward(wrapper, weight.new_ones(1)), weight, factors)


_examine_parametrization = once_for_each_class(_probe_parametrization)
examine_wrapper = once_for_each_class(_probe_wrapper)


def factors_in(wrapper: Any) -> Factors | None:
    """For a wrapper of a class that we know: its adapter, if a call would add exactly one now."""
    if wrapper.disable_adapters or wrapper.merged or wrapper.num_experts == 1:
        return None
    names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    return Factors(*wrapper.get_delta_factors(names[0])) if len(names) == 1 else None


def _factors_on(parametrizations: Any) -> Factors | None:
    """None for anything but one adapter that we know."""
    if len(parametrizations) != 1:
        return None
    (proxy,) = parametrizations
    cls = type(proxy)
    is_known = (cls.__module__, cls.__name__) == _PARAMETRIZATION and _examine_parametrization(cls).formula
    return Factors(proxy.lhs, proxy.rhs, proxy.scaling) if is_known and is_bare(proxy) else None


def grouped_linear_of(module: nn.Module, name: str, factors: Factors | None, *, inputs_first: bool) -> GroupedLinear:
    """With any other parametrization, the weight is the one that the module's own code would read."""
    by_name = submodules_of(module).get("parametrizations", ())
    if factors is None and name in by_name and (factors := _factors_on(by_name[name])):
        linear = GroupedLinear(by_name[name].original)
    else:
        linear = GroupedLinear(getattr(module, name))
    if factors is not None:
        linear = linear._replace(a=factors.lhs.contiguous(), b=(factors.scaling * factors.rhs).contiguous())
    return linear if inputs_first else linear.transposed()
