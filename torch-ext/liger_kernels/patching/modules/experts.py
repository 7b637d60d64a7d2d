"""Routed experts. The matmuls stay transformers' own, with our activation between them and our routing around."""

import functools
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._recognize.activations import activation_of
from ..._recognize.data_flow import attributes
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import why_reference
from ...fused.experts import Routing, routed
from ...ops.glu.op import glu
from ...vendor import experts as vendor
from ..record import enter, ran, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap

#: A module of transformers that holds all of a layer's experts.
Experts: TypeAlias = Any
_MOE = "transformers.integrations.moe"
_GROUPED = ("auto", "grouped_mm")
_WITH_APPLY_GATE = (*_GROUPED, "batched_mm")
_EXTRAS = ("has_bias", "has_post_expert_norm")
_KNOWN = {
    *("_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel", "act_fn", "has_gate", "is_transposed", *_EXTRAS),
    *("num_experts", "down_proj", "down_proj_bias", "gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias"),
}


@functools.cache
def _implementations(forward: Function, grouped: Function) -> Mapping[str, Function] | None:
    """Those among which this forward chooses, if the `grouped` one asks a module nothing new."""
    if any(getattr(function, "__globals__", None) is not vars(sys.modules[_MOE]) for function in (forward, grouped)):
        return None
    known = set() < attributes(grouped) <= _KNOWN
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") if known else None


def _is_plain(module: Experts, forward: Function) -> bool:
    """Whether `forward` would now run transformers' grouped matmuls, with nothing but the gate beside them."""
    moe, name = sys.modules[_MOE], module.config._experts_implementation
    table = _implementations(forward, moe.grouped_mm_experts_forward)
    if name not in _GROUPED or table is None or any(getattr(module, extra, False) for extra in _EXTRAS):
        return False
    return table.get(name) is getattr(moe, f"{name}_experts_forward", False)


def _routing_obstacle(module: Experts, plain: Function, x: Tensor, choices: Tensor, shares: Tensor) -> str | None:
    if x.dim() != 2 or shares.shape != choices.shape or choices.shape[:-1] != x.shape[:1] or not choices.numel():
        return OTHER_CALL
    if not _is_plain(module, plain):
        return "its experts are more than transformers' grouped matmuls around the gate"
    return why_reference(x, shares, module.gate_up_proj, module.down_proj)


def _has_all_experts(module: Experts) -> bool:
    """transformers 5.17 does not say, so there any group of processes may have shared them out."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not getattr(module, "_is_expert_parallel", is_distributed)


def _routed(module: Experts, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    all_local = _has_all_experts(module)
    by_vendor = all_local and vendor.takes_weights(module.gate_up_proj, module.down_proj)
    grouped_linear = vendor.grouped_linear if by_vendor else sys.modules[_MOE]._grouped_linear
    linear = functools.partial(grouped_linear, is_transposed=module.is_transposed)
    return routed(
        x,
        Routing(choices, shares, module.num_experts, all_local),
        up=lambda rows, ends: module._apply_gate(linear(rows, module.gate_up_proj, ends)),
        down=lambda rows, ends: linear(rows, module.down_proj, ends),
    )


@dataclass(frozen=True)
class ExpertsSwap(Swap[None]):
    """transformers' matmuls over all the experts ask the module's `_apply_gate` for what lies between them."""

    saved_as = "experts"
    fuse: bool  #: whether the routing is ours in training

    @property
    def switch(self) -> str:
        return "glu"

    def recognize(self, base: ModuleClass) -> Left | None:
        gate = getattr(base, "_apply_gate", None)
        return None if _is_default_gate(gate) else Left("its experts have a gate of their own")

    def attributes(self, base: Experts, facts: None) -> dict[str, Function]:
        plain, plain_gate, fuse = base.forward, base._apply_gate, self.fuse

        def _apply_gate(self: Experts, both: Tensor) -> Tensor:
            activation = activation_of(self.act_fn) if base._apply_gate is plain_gate else None
            if not activation:
                skipped(self, "glu", "its gate has been replaced, or its activation has a hook or no kernel")
                return base._apply_gate(self, both)
            ran(self, "glu", both)
            return glu(both, activation=activation)

        def forward(self: Experts, *inputs: Tensor, **named: Any) -> Tensor:
            enter(self, "glu", "its experts_implementation does not call our activation")
            if not (fuse and self.training) or torch.compiler.is_compiling():
                return base.forward(self, *inputs, **named)
            is_usual_call = not named and len(inputs) == 3 and base.forward is plain
            if obstacle := _routing_obstacle(self, plain, *inputs) if is_usual_call else OTHER_CALL:
                skipped(self, "routing", obstacle)
                return base.forward(self, *inputs, **named)
            x, choices, shares = inputs
            ran(self, "routing", x)
            return _routed(self, x, choices, shares)

        return {"forward": forward, "_apply_gate": _apply_gate}


def _is_default_gate(gate: object) -> bool:
    return (getattr(gate, "__module__", None), getattr(gate, "__name__", None)) == (_MOE, "_default_apply_gate")


def find_experts(module: Experts, *, fuse: bool) -> Found:
    if not _is_default_gate(getattr(module, "_apply_gate", None)):
        return Left("its experts have a gate of their own")
    if not getattr(module, "has_gate", True):
        return Left("its experts have no gate")
    if module.config._experts_implementation not in _WITH_APPLY_GATE:
        return Left(f"its experts_implementation is none of {', '.join(_WITH_APPLY_GATE)}")
    if activation_of(getattr(module, "act_fn", None)) is None:
        return Left("its activation has a hook or no kernel")
    return ExpertsSwap(fuse=fuse, note="with routing" if fuse and _is_plain(module, type(module).forward) else "")
