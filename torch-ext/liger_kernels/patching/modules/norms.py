"""RMSNorm and LayerNorm.

Each forward steps aside for a call that it was not probed with, and once another tool has given the class a new one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._recognize.activations import ACTIVATION_KEYS
from ..._recognize.norms import EPS_NAMES, NormFormula, examine_norm
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import autocast_dtype
from ..._runtime.private import submodules_of
from ...ops.norm.op import norm
from ...ops.norm.reference import Norm, NormOptions
from ..record import ran, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap, fusable_facts


def _gate_activation(module: nn.Module, formula: NormFormula) -> str | None:
    return ACTIVATION_KEYS.get(getattr(module, formula.activation_name)) if formula.activation_name else "silu"


@dataclass(frozen=True)
class RmsNormSwap(Swap[NormFormula]):
    saved_as = "rms_norm"
    with_scale: bool = True  #: the module's attribute, by which some classes have a weight or none

    def recognize(self, base: ModuleClass) -> NormFormula | Left:
        return examine_norm(base, self.with_scale).formula or Left("its forward is not a known norm")

    def attributes(self, base: ModuleClass, formula: NormFormula) -> dict[str, Function]:
        plain, n_inputs = base.forward, 2 if formula.gated else 1

        def forward(self: nn.Module, *inputs: Tensor, **named: Any) -> Tensor:
            activation = _gate_activation(self, formula)
            if named or len(inputs) != n_inputs or inputs[-1] is None or not activation or base.forward is not plain:
                skipped(self, "rms_norm", OTHER_CALL)
                return base.forward(self, *inputs, **named)
            x, gate = inputs if formula.gated else (inputs[0], None)
            weight, options = formula.of(self, x.dtype, activation)
            try:
                ran(self, "rms_norm", x, gate, weight)
                return norm(x, weight, options, gate=gate)
            except ValueError:
                skipped(self, "rms_norm", "only PyTorch broadcasts its shapes")
                return plain(self, *inputs)

        return {"forward": forward}


@dataclass(frozen=True)
class LayerNormSwap(Swap[None]):
    saved_as = "layer_norm"

    def recognize(self, base: ModuleClass) -> Left | None:
        return None if base.forward is nn.LayerNorm.forward else Left("its forward is not torch's LayerNorm")

    def attributes(self, base: ModuleClass, facts: None) -> dict[str, Function]:
        plain = base.forward

        def forward(self: nn.LayerNorm, input: Tensor) -> Tensor:
            if base.forward is not plain or input.shape[-1:] != self.normalized_shape:
                skipped(self, "layer_norm", OTHER_CALL)
                return base.forward(self, input)
            ran(self, "layer_norm", input, self.weight)
            autocast_widens = not input.is_cpu and input.dtype != torch.float64 and autocast_dtype(input.device)
            out_dtype = torch.float32 if autocast_widens else None
            options = NormOptions(self.eps, rounding="gemma", out_dtype=out_dtype, subtract_mean=True)
            return norm(input, self.weight, options, bias=self.bias)

        return {"forward": forward}


def find_norm(module: nn.Module) -> Found:
    if type(module).forward is nn.LayerNorm.forward:
        one_axis = len(vars(module)["normalized_shape"]) == 1
        return LayerNormSwap() if one_axis else Left("it normalises over several axes")
    if submodules_of(module) or not any(name in vars(module) for name in EPS_NAMES):
        return None
    swap = RmsNormSwap(with_scale=bool(getattr(module, "with_scale", True)))
    formula = swap.recognize(type(module))
    if isinstance(formula, Left):
        return formula
    if formula.activation_name and _gate_activation(module, formula) is None:
        return Left(f"no kernel has its gate's activation, {getattr(module, formula.activation_name)}")
    return swap


def fusable_norm(module: nn.Module, dtype: torch.dtype, width: int | None = None) -> Norm | str:
    """What our RMSNorm would do to an input of that dtype and width, or why this module cannot be fused as one."""
    formula = fusable_facts(module, RmsNormSwap)
    if isinstance(formula, str):
        return formula
    if formula.gated:
        return "is gated"
    rms = formula.of(module, dtype)
    fits = rms.weight is None or width is None or rms.weight.shape == (width,)
    return rms if fits else "has a weight of another shape"
