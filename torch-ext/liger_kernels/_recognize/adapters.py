"""PEFT's LoRA layers and bitsandbytes' 4-bit ones: whether they compute what a `Lora` does, and with which tensors."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime import private
from ..fused.four_bit import Quantized
from .hooks import attachment
from .premises import is_as_shipped
from .probe import SCALES, ModuleClass, module_of_code, noise, once_for_each_class, same, stand_in

LORA = "peft.tuners.lora.layer", "Linear"
LORA_OF_FOUR_BIT = "peft.tuners.lora.bnb", "Linear4bit"
#: It changes a weight of its module's, such as the experts', and then calls that module.
LORA_OF_PARAMETER = "peft.tuners.lora.layer", "ParamWrapper"
_BITSANDBYTES = "bitsandbytes.nn.modules"


class ActiveAdapter(NamedTuple):
    a: nn.Module
    b: nn.Module
    scale: float
    dropout: float


def _is_lora(cls: ModuleClass, size: float) -> bool:
    """Two adapters and a name that the layer lacks, in each state. A PEFT that reads anything new is declined."""
    x, weight, mask = noise(2, 3, 8, scale=size), noise(5, 8, seed=1), noise(2, 3, 8, seed=2)
    a_of, b_of = (
        {"p": noise(2, 8, seed=3), "q": noise(3, 8, seed=4)},
        {"p": noise(5, 2, seed=5), "q": noise(5, 3, seed=6)},
    )
    scaling = {"p": 0.3, "q": 1.7}

    def linear(matrix: Tensor) -> object:
        layer = partial(F.linear, weight=matrix)
        vars(layer)["weight"] = matrix
        return layer

    def result(*, disabled: bool, merged: bool) -> Tensor:
        layer: Any = stand_in(
            cls,
            base_layer=linear(weight),
            lora_A={name: linear(a) for name, a in a_of.items()},
            lora_B={name: linear(b) for name, b in b_of.items()},
            lora_dropout=dict.fromkeys(scaling, mask.mul),
            lora_variant={},
            scaling=scaling,
            active_adapters=["p", "elsewhere", "q"],
            disable_adapters=disabled,
            merged=merged,
            _check_forward_args=lambda x: None,
            _cast_input_dtype=Tensor.to,
        )
        return cls.forward(layer, x)

    plain = x @ weight.T
    adapted = plain + sum(scale * (x * mask) @ a_of[name].T @ b_of[name].T for name, scale in scaling.items())
    return (
        same(result(disabled=False, merged=False), adapted, x, weight, *a_of.values(), *b_of.values())
        and same(result(disabled=True, merged=False), plain, x, weight)
        and same(result(disabled=False, merged=True), plain, x, weight)
    )


_examine_lora = once_for_each_class(lambda cls: all(_is_lora(cls, scale) for scale in SCALES) or None)


def is_adapted(module: nn.Module) -> bool:
    """Whether it is a layer of PEFT's, with any kind of adapter."""
    return "base_layer" in private.submodules_of(module)


def is_linear(module: nn.Module | None) -> bool:
    """Whether it is meant as a linear layer, quantised or adapted perhaps. That does not say what it computes."""
    return isinstance(module, nn.Linear) or (module is not None and is_adapted(module))


def lora_kind(module: nn.Module) -> tuple[str, str] | None:
    """`LORA`, `LORA_OF_FOUR_BIT`, or None for any other module."""
    kind = type(module).__module__, type(module).__name__
    return kind if kind == LORA or kind == LORA_OF_FOUR_BIT else None


def _dropout_rate(dropout: Any) -> float | str:
    if not private.is_bare(dropout):
        return f"has a dropout that {attachment(dropout)}"
    if type(dropout) is nn.Identity:
        return 0.0
    if type(dropout) is not nn.Dropout or dropout.p >= 1:
        return f"has {dropout!r} as its dropout"
    if not is_as_shipped(nn.Dropout):
        return "has a dropout whose code another tool has replaced"
    return dropout.p if dropout.training else 0.0


def active_adapters(layer: Any) -> list[ActiveAdapter] | str:
    """Those that a call of the layer would add now, or why it has to be called, worded to follow its name."""
    finding = _examine_lora(type(layer))
    if not finding.formula:
        return f"has a forward that is not the LoRA that we know: {finding.why_unknown}"
    if layer.disable_adapters:
        return "is about to unmerge its adapters" if layer.merged else []
    if layer.merged:
        return []
    if not layer.cast_input_dtype_enabled:
        return "does not cast its input"
    parts, found = private.submodules_of(layer), []
    a_of = private.submodules_of(parts["lora_A"])
    for name in layer.active_adapters:
        if name not in a_of:
            continue
        if name in layer.lora_variant:
            return f"has an adapter with PEFT's {type(layer.lora_variant[name]).__name__}"
        rate = _dropout_rate(private.submodules_of(parts["lora_dropout"])[name])
        scale = layer.scaling[name]
        if isinstance(rate, str) or not isinstance(scale, (int, float)):
            return rate if isinstance(rate, str) else f"has a {type(scale).__name__} as its scaling"
        found.append(ActiveAdapter(a_of[name], private.submodules_of(parts["lora_B"])[name], scale, rate))
    return found


def is_four_bit(module: nn.Module) -> bool:
    forward: Any = getattr(type(module), "forward", None)  # a scripted module's class has none
    return getattr(forward, "__qualname__", "") == "Linear4bit.forward" and module_of_code(forward) == _BITSANDBYTES


def quantized_weight(layer: Any) -> Quantized | str:
    """FSDP's views of the weight lack the state, so the layer holds it too."""
    weight = layer.weight
    state = getattr(weight, "quant_state", None) or layer.quant_state
    if state is None:
        return "has not been quantised yet"
    if getattr(state, "packing_format_for_cpu", False):
        return "has been repacked for inference on a CPU"
    if state.shape != torch.Size((layer.out_features, layer.in_features)):
        return "holds its weight transposed"
    return Quantized(weight, state, layer.compute_dtype)
