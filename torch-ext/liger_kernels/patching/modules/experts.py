"""The experts of transformers' experts interface: all of them fused in training, and otherwise their gate."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._recognize.checkpoints import same_in_both_forwards, why_not_training
from ..._recognize.dense_experts import examine_experts
from ..._recognize.expert_weights import Factors, grouped_linear_of
from ..._recognize.gates import MOE, gate_of
from ..._recognize.premises import Premises, is_as_shipped, premises_of_copy, verdict
from ..._recognize.probe import Function, ModuleClass, module_of_code
from ..._recognize.source import attributes
from ..._runtime import why_reference
from ...fused.routed_experts import Experts, Routing, routed_experts
from ...ops.expert_gate.reference import Gate
from ...ops.glu.op import glu
from ..record import LORA, enter, ran, ran_without_op, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap, plain_class, swap_of

#: A module of transformers that holds all of a layer's experts.
ExpertsModule: TypeAlias = Any
_GROUPED = ("auto", "grouped_mm")
_WITH_APPLY_GATE = (*_GROUPED, "batched_mm")
_KNOWN = {
    *("_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel", "act_fn", "num_experts"),
    *("has_bias", "has_gate", "has_post_expert_norm", "is_transposed"),
    *("down_proj", "down_proj_bias", "gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias"),
}
_NEEDS_ROUTING = "its gate is fused only with the routing"
_NO_INTERFACE = "its experts do not go through transformers' experts interface"


@verdict
def _implementations(forward: Function, grouped: Function) -> Mapping[str, Function] | None:
    """Those among which this forward chooses, if the `grouped` one asks a module nothing new."""
    if any(getattr(function, "__globals__", None) is not vars(sys.modules[MOE]) for function in (forward, grouped)):
        return None
    known = set() < attributes(grouped) <= _KNOWN and is_as_shipped(grouped)
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") if known else None


def _is_grouped(module: ExpertsModule, forward: Function) -> bool:
    """Whether `forward` would now run transformers' grouped matmuls."""
    moe, name = sys.modules[MOE], module.config._experts_implementation
    table = _implementations(forward, moe.grouped_mm_experts_forward)
    return name in _GROUPED and table is not None and table.get(name) is getattr(moe, f"{name}_experts_forward", False)


def _has_all_experts(module: ExpertsModule) -> bool:
    """transformers 5.17 does not say, so there any group of processes may have shared them out."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not getattr(module, "_is_expert_parallel", is_distributed)


@same_in_both_forwards
def _gate_now(module: ExpertsModule) -> Gate | str:
    """What lies between the matmuls, or why that has to be called."""
    if "_apply_gate" in vars(module) or module_of_code(type(module)._apply_gate) != __name__:
        return "its gate has been replaced"
    base: ExpertsModule = plain_class(module)
    return gate_of(module, base._apply_gate)


def weight_names(module: ExpertsModule) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _experts_of(module: ExpertsModule, gate: Gate | str, adapters: Mapping[str, Factors]) -> Experts:
    (up, down), has_gate, has_bias = weight_names(module), getattr(module, "has_gate", True), module.has_bias
    return Experts(
        up=grouped_linear_of(module, up, adapters.get(up), inputs_first=module.is_transposed),
        down=grouped_linear_of(module, down, adapters.get(down), inputs_first=module.is_transposed),
        gate=gate if isinstance(gate, Gate) else module._apply_gate if has_gate else module.act_fn,
        up_bias=getattr(module, f"{up}_bias") if has_bias else None,
        down_bias=module.down_proj_bias if has_bias else None,
        norm=module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None,
    )


def _call_obstacle(module: ExpertsModule, x: Tensor, choices: Tensor, shares: Tensor) -> str | None:
    if x.dim() != 2 or shares.shape != choices.shape or choices.shape[:-1] != x.shape[:1] or not choices.numel():
        return OTHER_CALL
    is_grouped = _is_grouped(module, plain_class(module).forward)
    return None if is_grouped else "its experts are more than transformers' grouped matmuls"


def _experts_obstacle(module: ExpertsModule, experts: Experts, x: Tensor, chosen: Routing) -> str | None:
    if reason := why_reference(x, chosen.shares, *experts.tensors()):
        return reason
    if len(experts.up.weight) != module.num_experts:
        return "its weights are for another number of experts than it has"
    if experts.norm is not None and experts.down_bias is not None:
        return "its experts have a norm after a bias"
    if not chosen.all_local and (experts.norm is not None or not isinstance(experts.gate, Gate)):
        return "its own gate or norm would be given unwritten rows for the experts of other ranks"
    return None


def fuses_now(module: ExpertsModule) -> bool:
    swap = swap_of(module)
    return isinstance(swap, ExpertsSwap) and swap.fuse and not why_not_training(module)


def fused_output(module: ExpertsModule, inputs: tuple[Tensor, ...], adapters: Mapping[str, Factors]) -> Tensor | str:
    """Of patched experts, with these adapters on the weights that they name; or why transformers has to compute it."""
    if obstacle := _call_obstacle(module, *inputs) if len(inputs) == 3 else OTHER_CALL:
        return obstacle
    (x, choices, shares), gate = inputs, _gate_now(module)
    experts, chosen = _experts_of(module, gate, adapters), Routing(choices, shares, _has_all_experts(module))
    if obstacle := _experts_obstacle(module, experts, x, chosen):
        return obstacle
    ran_without_op(module, "routing")
    skipped(module, "glu", gate) if isinstance(gate, str) else ran_without_op(module, "glu")
    if experts.up.a is not None or experts.down.a is not None:
        ran_without_op(module, LORA)
    return routed_experts(x, experts, chosen)


def _suits_glu(gate: Gate | str) -> bool:
    return isinstance(gate, Gate) and gate.packing == "halves" and not gate.up_offset


@dataclass(frozen=True)
class ExpertsSwap(Swap[None]):
    """Where transformers' own matmuls run, they ask the module's `_apply_gate` for what lies between them."""

    saved_as = "experts"
    fuse: bool  #: whether the routing and the matmuls are ours in training

    @property
    def switch(self) -> str:
        return "glu"

    def recognize(self, base: ModuleClass) -> Left | None:
        return None if MOE in sys.modules and hasattr(base, "_apply_gate") else Left(_NO_INTERFACE)

    def premises(self, base: ModuleClass) -> Premises:
        return premises_of_copy(base)

    def attributes(self, base: ExpertsModule, facts: None) -> dict[str, Function]:
        premises = self.premises(base)
        fuse = self.fuse

        def _apply_gate(self: ExpertsModule, both: Tensor) -> Tensor:
            gate = gate_of(self, base._apply_gate)
            if isinstance(gate, str) or gate.activation is None or not _suits_glu(gate):
                skipped(self, "glu", gate if isinstance(gate, str) else _NEEDS_ROUTING)
                return base._apply_gate(self, both)
            ran(self, "glu", both)
            return glu(both, activation=gate.activation, limit=gate.limit)

        def forward(self: ExpertsModule, *inputs: Tensor, **named: Any) -> Tensor:
            enter(self, "glu", "its experts_implementation does not call our activation")
            if not fuse or torch.compiler.is_compiling() or why_not_training(self):
                return base.forward(self, *inputs, **named)
            output = fused_output(self, inputs, {}) if not named and premises.hold_for(self) else OTHER_CALL
            if not isinstance(output, str):
                return output
            skipped(self, "routing", output)
            return base.forward(self, *inputs, **named)

        return {"forward": forward, "_apply_gate": _apply_gate}


def find_experts(module: ExpertsModule, *, fuse: bool) -> Found:
    cls = type(module)
    if not (MOE in sys.modules and hasattr(cls, "_apply_gate") and hasattr(module, "config")):
        is_its_blocks = fuse and examine_experts(cls).formula  # see dense_experts.py
        return None if is_its_blocks else Left(_NO_INTERFACE)
    if module.config._experts_implementation not in _WITH_APPLY_GATE:
        return Left(f"its experts_implementation is none of {', '.join(_WITH_APPLY_GATE)}")
    gate = gate_of(module, cls._apply_gate)
    if fuse and _is_grouped(module, cls.forward):
        return ExpertsSwap(fuse=fuse, note="with routing" if isinstance(gate, Gate) else f"routing alone, since {gate}")
    if _suits_glu(gate):
        return ExpertsSwap(fuse=fuse)
    return Left(gate if isinstance(gate, str) else _NEEDS_ROUTING)
