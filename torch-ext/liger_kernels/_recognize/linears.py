"""Whether linear layers are no more than their matmuls, and then the `Projection` that stands for them.

Each function gives that, or the reason why the layers have to be called as they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime import private, why_intercepted, why_reference
from ..fused.four_bit import FourBit, Quantized
from ..fused.gated_mlp import MLP
from ..fused.lora import Adapter, Lora
from ..fused.projection import Dense, Projection
from .adapters import LORA_OF_FOUR_BIT, active_adapters, is_four_bit, lora_kind, quantized_weight
from .checkpoints import same_in_both_forwards
from .hooks import attachment
from .probe import (
    OTHER_DTYPE,
    ModuleClass,
    UnknownForward,
    noise,
    once_for_each_class,
    run_with_matmuls,
    same,
    stand_in,
)

#: torch's own, or None if another tool had replaced it before this package was imported.
LINEAR_FORWARD = (
    nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear) else None
)


def is_torchs_linear() -> bool:
    """Whether a call of an `nn.Linear` still gets to torch's own forward, and returns what that does."""
    return nn.Linear.forward is LINEAR_FORWARD and nn.Linear.__call__ is nn.Module.__call__


def _obstacle_to_any() -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler makes its own nodes"
    if not is_torchs_linear() or not private.is_builtin_linear(nn.functional.linear):
        return "another tool has replaced torch's linear layer"
    if private.in_selective_checkpoint():
        return "a selective checkpoint's policy expects torch's own operations"
    return why_intercepted()


class _Layer(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None


def _layer(module: Any) -> _Layer | str:
    """A layer without adapters. A new way to hold a weight is recognised here. A reason follows the module's name."""
    is_plain = type(module) is nn.Linear
    if not is_plain and not (module is not None and is_four_bit(module)):
        return f"is a {type(module).__module__}.{type(module).__name__}"
    if not private.is_bare(module):
        return attachment(module) or ""
    own = private.parameters_of(module)  # FSDP1 replaces parameters with plain attributes
    weight = own.get("weight") if is_plain else quantized_weight(module)
    if isinstance(weight, str):
        return weight
    return _Layer(module.weight if weight is None else weight, own["bias"] if "bias" in own else module.bias)


def _adapters(module: nn.Module, place: int) -> list[Adapter] | str:
    active = active_adapters(module) if private.is_bare(module) else attachment(module) or ""
    if isinstance(active, str):
        return active
    adapters = []
    for adapter in active:
        a, b = _layer(adapter.a), _layer(adapter.b)
        if isinstance(a, str) or isinstance(b, str):
            return f"has a part of an adapter that {a if isinstance(a, str) else b}"
        if not (isinstance(a.weight, Tensor) and isinstance(b.weight, Tensor) and a.bias is None):
            return "has an adapter that is more than two matrices and a bias"
        adapters.append(Adapter(place, a.weight, b.weight, b.bias, adapter.scale, adapter.dropout))
    return adapters


def _lora(layers: list[_Layer], adapters: list[Adapter], *, drops_uncast_input: bool) -> Lora | str:
    weights: Any
    weights, biases = zip(*layers, strict=True)
    n_quantized = sum([isinstance(weight, Quantized) for weight in weights])
    if 0 < n_quantized < len(weights):
        return "only some of the linear layers are quantised"
    if len({matrix.dtype for adapter in adapters for matrix in (adapter.a, adapter.b)}) > 1:
        return "the adapters differ in their dtypes"
    lora = Lora((FourBit if n_quantized else Dense)(weights, biases), tuple(adapters), drops_uncast_input)
    return (adapters and why_reference(adapters[0].a, *lora.parameters())) or lora


def _projection(module: nn.Module, names: Sequence[str]) -> Projection | str:
    parts = private.submodules_of(module)
    layers: list[_Layer] = []
    adapters: list[Adapter] = []
    is_dense, kind = True, None
    for place, name in enumerate(names):
        linear: Any = parts.get(name)
        if type(linear) is not nn.Linear and (found_kind := lora_kind(linear)):
            active = _adapters(linear, place)
            if isinstance(active, str):
                return f"{name} {active}"
            adapters += active
            kind, linear = found_kind, private.submodules_of(linear)["base_layer"]
        layer = _layer(linear)
        if isinstance(layer, str):
            return f"{name} {layer}"
        layers.append(layer)
        is_dense = is_dense and type(linear) is nn.Linear
    if is_dense and not adapters:
        return Dense(*zip(*layers, strict=True))
    return _lora(layers, adapters, drops_uncast_input=kind == LORA_OF_FOUR_BIT)


@same_in_both_forwards
def fusable_projection(module: nn.Module, names: Sequence[str]) -> Projection | str:
    """For the module's parts of these names, which share an input."""
    return _obstacle_to_any() or _projection(module, names)


@same_in_both_forwards
def fusable_mlp(module: nn.Module, activation: str, *, packed: bool = False) -> MLP | str:
    gate_up = _obstacle_to_any() or _projection(module, ("gate_up_proj",) if packed else ("gate_proj", "up_proj"))
    if isinstance(gate_up, str):
        return gate_up
    down = _projection(module, ("down_proj",))
    return down if isinstance(down, str) else MLP(gate_up, down, activation)


def has_bias(projection: Projection) -> bool:
    """For what `fusable_projection` gives."""
    if isinstance(projection, Lora):
        biases = (*projection.base.biases, *(adapter.bias for adapter in projection.adapters))
        return any(bias is not None for bias in biases)
    return not isinstance(projection, Dense) or any(bias is not None for bias in projection.biases)


def _probe(cls: ModuleClass) -> str | None:
    """With its bias or without."""
    x, weight, bias = noise(2, 3, 8), noise(5, 8, seed=1), noise(5, seed=2)
    got = run_with_matmuls(cls.forward, stand_in(cls, weight=weight, bias=bias), x)
    narrow = stand_in(cls, weight=weight.bfloat16(), bias=bias.bfloat16())
    if run_with_matmuls(cls.forward, narrow, x.bfloat16()).dtype != torch.bfloat16:
        raise UnknownForward(OTHER_DTYPE)
    return "linear" if any(same(got, want, x, weight) for want in (x @ weight.T + bias, x @ weight.T)) else None


examine_linear = once_for_each_class(_probe)
