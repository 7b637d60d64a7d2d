"""Gated MLPs and squared ReLU."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..._recognize.activations import activation_of
from ..._recognize.adapters import is_adapted
from ..._recognize.linears import fusable_mlp, fusable_projection
from ..._recognize.mlps import LINEAR_NAMES, MlpFormula, examine_mlp
from ..._recognize.premises import is_as_shipped
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import has_shape
from ..._runtime.private import parameters_of, submodules_of
from ...fused.gated_mlp import MLP, gated_mlp
from ...ops.glu.op import activated, glu
from ..record import LORA, ran_on_rows, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap, fusable_facts, swap_of
from .experts import find_experts

_BAD_LIMIT = "its limit is not a positive number"
_NOT_SUBMODULES = "its linear layers are not all submodules"


def _has_kernels_limit(module: nn.Module, formula: MlpFormula) -> bool:
    if formula.limit_name is None:
        return True
    limit = getattr(module, formula.limit_name)
    return type(limit) in (float, int) and 0 < limit < math.inf


def _limit_of(module: nn.Module, formula: MlpFormula) -> float | None:
    return None if formula.limit_name is None else float(getattr(module, formula.limit_name))


def _for_node(module: nn.Module, formula: MlpFormula, activation: str) -> MLP | str:
    if formula.is_usual:
        return fusable_mlp(module, activation, packed=formula.packed)
    if not _has_kernels_limit(module, formula):
        return _BAD_LIMIT
    gate_up = fusable_projection(module, formula.linears.first)
    if isinstance(gate_up, str):
        return gate_up
    down = fusable_projection(module, (formula.linears.down,))
    return down if isinstance(down, str) else MLP(gate_up, down, activation, _limit_of(module, formula))


@dataclass(frozen=True)
class MlpSwap(Swap[MlpFormula]):
    saved_as = "glu"
    fuse: bool  #: whether the linear layers join the activation in one node

    def recognize(self, base: ModuleClass) -> MlpFormula | Left:
        return examine_mlp(base, True).formula or Left("its forward is not a known gated MLP")

    def attributes(self, base: ModuleClass, formula: MlpFormula) -> dict[str, Function]:
        premises = self.premises(base)
        plain, fuse = base.forward, self.fuse

        def forward(self: nn.Module, *inputs: Tensor, **named: Any) -> Tensor:
            activation = formula.activation_of(self)
            is_probed = not named and len(inputs) == 1 and has_shape(inputs[0])
            if not is_probed or activation is None or not premises.hold_for(self):
                skipped(self, "glu", OTHER_CALL if activation else "its activation has a hook or no kernel")
                return base.forward(self, *inputs, **named)
            (x,) = inputs
            if not _has_kernels_limit(self, formula):
                skipped(self, "glu", _BAD_LIMIT)
                return plain(self, x)
            parts = submodules_of(self)
            if fuse:
                mlp = _for_node(self, formula, activation)
                if not isinstance(mlp, str):
                    ran_on_rows(self, "glu", (x,))
                    return gated_mlp(x, mlp)
                if any(part is not None and is_adapted(part) for part in parts.values()):
                    skipped(self, LORA, mlp)
            first, down = formula.linears
            if first[0] not in parts or first[-1] not in parts or down not in parts:
                skipped(self, "glu", _NOT_SUBMODULES)
                return plain(self, x)
            gate, up = parts[first[0]](x), None if formula.packed else parts[first[1]](x)
            ran_on_rows(self, "glu", (gate, up), elementwise=not formula.packed)
            return parts[down](glu(gate, up, activation=activation, limit=_limit_of(self, formula)))

        return {"forward": forward}


@dataclass(frozen=True)
class ReluSquaredSwap(Swap[None]):
    saved_as = "relu_squared"

    def recognize(self, base: ModuleClass) -> Left | None:
        """Its class is one of transformers' that are known by name."""
        return None if is_as_shipped(base) else Left("its forward has been changed")

    def attributes(self, base: ModuleClass, facts: None) -> dict[str, Function]:
        premises = self.premises(base)

        def forward(self: nn.Module, input: Tensor) -> Tensor:
            if not premises.hold_for(self) or not has_shape(input) or not input.dim():
                skipped(self, "relu_squared", OTHER_CALL)
                return base.forward(self, input)
            ran_on_rows(self, "relu_squared", (input,), elementwise=True)
            return activated(input, "relu2")

        return {"forward": forward}


def find_mlp(module: nn.Module, *, fuse: bool) -> Found:
    if activation_of(module) == "relu2":
        return ReluSquaredSwap()
    if "down_proj" in parameters_of(module):
        return find_experts(module, fuse=fuse)
    parts = submodules_of(module).keys()
    if "down_proj" not in parts and not any(parts >= {*names.first, names.down} for names in LINEAR_NAMES):
        return None
    swap = MlpSwap(fuse=fuse)
    formula = swap.recognize(type(module))
    if isinstance(formula, Left):
        return formula
    if not parts >= {*formula.linears.first, formula.linears.down}:
        return Left(_NOT_SUBMODULES)
    if formula.activation_name and formula.activation_of(module) is None:
        return Left(
            f"its activation, {type(getattr(module, formula.activation_name)).__name__}, has a hook or no kernel"
        )
    return swap


def is_gated_mlp(module: nn.Module) -> bool:
    return isinstance(swap_of(module), MlpSwap)


def as_fusable_mlp(module: nn.Module) -> MLP | str:
    """Our gated MLP as a node takes it, or why this module cannot be fused as one."""
    formula = fusable_facts(module, MlpSwap)
    if isinstance(formula, str):
        return f"the MLP {formula}"
    activation = formula.activation_of(module)
    if activation is None:
        return "the MLP's activation has a hook or no kernel"
    return _for_node(module, formula, activation)
