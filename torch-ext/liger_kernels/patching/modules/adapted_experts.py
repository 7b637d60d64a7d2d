"""PEFT's wrappers around fused experts. They hand their adapters' factors over, instead of changing the weights.

Without this swap the experts find the same factors in PEFT's parametrization, and use no sum either. But torch tries
each new parametrization once, which forms the whole sum of a weight and its adapter in every call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._recognize.adapters import LORA_OF_PARAMETER
from ..._recognize.expert_weights import Factors, examine_wrapper, factors_in
from ..._recognize.probe import Function, ModuleClass
from ..record import LORA, ran_without_op, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap, fusable_facts, swap_of
from .experts import ExpertsSwap, fused_output, fuses_now, weight_names


def _is_wrapper(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == LORA_OF_PARAMETER


def _unwrapped(module: Any) -> tuple[list[Any], Any]:
    """The wrappers from this one inwards, and what the last one wraps."""
    wrappers = []
    while _is_wrapper(module):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def _with_factors(wrapper: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | str:
    """The output, or why the wrapper's own forward has to run."""
    wrappers, experts = _unwrapped(wrapper)
    for inner in wrappers[1:]:
        if isinstance(reason := fusable_facts(inner, AdaptedExpertsSwap), str):
            return f"the wrapper in it {reason}"
    if isinstance(reason := fusable_facts(experts, ExpertsSwap), str):
        return f"its module of experts {reason}"
    if not fuses_now(experts):
        return "its experts are fused only in training, with fuse_layers"
    adapters: dict[str, Factors] = {}
    for each in wrappers:
        name = each.parameter_name
        if name in adapters or name not in weight_names(experts) or (factors := factors_in(each)) is None:
            return "it does not add exactly one adapter to a weight of the experts"
        adapters[name] = factors
    output = fused_output(experts, inputs, adapters)
    if not isinstance(output, str):
        for each in wrappers:
            ran_without_op(each, LORA)
    return output


@dataclass(frozen=True)
class AdaptedExpertsSwap(Swap[None]):
    saved_as = "adapted_experts"

    @property
    def switch(self) -> str:
        return "glu"

    def recognize(self, base: ModuleClass) -> Left | None:
        finding = examine_wrapper(base)
        return None if finding.formula else Left(f"its forward is not the LoRA that we know: {finding.why_unknown}")

    def attributes(self, base: ModuleClass, facts: None) -> dict[str, Function]:
        premises = self.premises(base)

        def forward(self: nn.Module, *inputs: Tensor, **named: Any) -> Tensor:
            if torch.compiler.is_compiling():
                return base.forward(self, *inputs, **named)
            output = _with_factors(self, inputs) if not named and premises.hold_for(self) else OTHER_CALL
            if not isinstance(output, str):
                return output
            skipped(self, LORA, output)
            return base.forward(self, *inputs, **named)

        return {"forward": forward}


def find_adapted_experts(module: nn.Module, *, fuse: bool) -> Found:
    if not (fuse and _is_wrapper(module) and isinstance(swap_of(_unwrapped(module)[1]), ExpertsSwap)):
        return None
    swap = AdaptedExpertsSwap(note="with its adapter's factors")
    return swap.recognize(type(module)) or swap
