"""RMSNorm and LayerNorm.

Each forward steps aside for a call that it was not probed with, and once another tool has given the class a new one, or
another helper.
"""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._recognize.activation_keys import ACTIVATION_KEYS
from ..._recognize.norms import EPS_NAMES, NormFormula, examine_norm
from ..._recognize.premises import is_as_shipped
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import autocast_dtype, has_shape
from ..._runtime.private import submodules_of
from ...ops.norm.op import norm
from ...ops.norm.reference import Norm, NormOptions
from ..record import ran_on_rows, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap, fusable_facts, swap_of

_REFUSED = "only PyTorch takes its shapes, its tensors or its eps"
_OTHER_EPS = "has an eps that is a tensor, or negative"


class RowNorm(NamedTuple):
    """An RMSNorm or a LayerNorm, as the norm's kernel takes it."""

    weight: Tensor | None
    options: NormOptions
    bias: Tensor | None = None


def switch_of(norm: NormOptions | NormFormula) -> str:
    """Its name in `patch` and in the reports."""
    return "layer_norm" if norm.subtract_mean else "rms_norm"


def _gate_activation(module: nn.Module, formula: NormFormula) -> str | None:
    return ACTIVATION_KEYS.get(getattr(module, formula.activation_name)) if formula.activation_name else "silu"


@dataclass(frozen=True)
class RmsNormSwap(Swap[NormFormula]):
    """A norm that its model's author has written out, which may also be a LayerNorm without a bias."""

    saved_as = "rms_norm"
    settings = ("with_scale",)
    with_scale: bool = True  #: the module's attribute, by which some classes have a weight or none
    is_layer_norm: bool = field(default=False, compare=False)

    @property
    def switch(self) -> str:
        return "layer_norm" if self.is_layer_norm else "rms_norm"

    def recognize(self, base: ModuleClass) -> NormFormula | Left:
        return examine_norm(base, self.with_scale, True).formula or Left("its forward is not a known norm")

    def attributes(self, base: ModuleClass, formula: NormFormula) -> dict[str, Function]:
        premises = self.premises(base)
        plain, n_inputs, kernel = base.forward, 2 if formula.gated else 1, switch_of(formula)

        def forward(self: nn.Module, *inputs: Tensor, **named: Any) -> Tensor:
            activation = _gate_activation(self, formula)
            if named or len(inputs) != n_inputs or inputs[-1] is None or not activation or not premises.hold_for(self):
                skipped(self, kernel, OTHER_CALL)
                return base.forward(self, *inputs, **named)
            x, gate = inputs if formula.gated else (inputs[0], None)
            try:
                weight, options = formula.of(self, x.dtype, activation)
                ran_on_rows(self, kernel, (x, gate), (weight,))
                return norm(x, weight, options, gate=gate)
            except (TypeError, ValueError):
                skipped(self, kernel, _REFUSED)
                return plain(self, *inputs)

        return {"forward": forward}


def _layer_norm_options(module: Any, x: Tensor | None, dtype: torch.dtype) -> NormOptions:
    autocast_widens = x is not None and not x.is_cpu and dtype != torch.float64 and autocast_dtype(x.device)
    return NormOptions(
        module.eps, rounding="gemma", out_dtype=torch.float32 if autocast_widens else None, subtract_mean=True
    )


@dataclass(frozen=True)
class LayerNormSwap(Swap[None]):
    saved_as = "layer_norm"

    def recognize(self, base: ModuleClass) -> Left | None:
        is_torchs = base.forward is nn.LayerNorm.forward and is_as_shipped(base)
        return None if is_torchs else Left("its forward is not torch's LayerNorm")

    def attributes(self, base: ModuleClass, facts: None) -> dict[str, Function]:
        premises = self.premises(base)

        def forward(self: nn.LayerNorm, input: Tensor) -> Tensor:
            if not premises.hold_for(self) or not has_shape(input) or input.shape[-1:] != self.normalized_shape:
                skipped(self, "layer_norm", OTHER_CALL)
                return base.forward(self, input)
            weight = self.weight  # a parametrization computes it at each reading
            try:
                ran_on_rows(self, "layer_norm", (input,), (weight,))
                return norm(input, weight, _layer_norm_options(self, input, input.dtype), bias=self.bias)
            except (TypeError, ValueError):
                skipped(self, "layer_norm", _REFUSED)
                return base.forward(self, input)

        return {"forward": forward}


def find_norm(module: nn.Module) -> Found:
    if type(module).forward is nn.LayerNorm.forward:
        one_axis = len(vars(module)["normalized_shape"]) == 1
        if not one_axis:
            return Left("it normalises over several axes")
        return LayerNormSwap().recognize(type(module)) or LayerNormSwap()
    if submodules_of(module).keys() - {"parametrizations"} or not any(name in vars(module) for name in EPS_NAMES):
        return None
    if hasattr(type(module), "with_scale"):
        return Left("its with_scale is its class's, and could change unseen")
    swap = RmsNormSwap(with_scale=bool(getattr(module, "with_scale", True)))
    formula = swap.recognize(type(module))
    if isinstance(formula, Left):
        return formula
    if formula.activation_name and _gate_activation(module, formula) is None:
        return Left(f"no kernel has its gate's activation, {getattr(module, formula.activation_name)}")
    return replace(swap, is_layer_norm=formula.subtract_mean)


#: Its weight is computed at each reading, and a fusion that reads it may yet give way to the module.
_PARAMETRIZED = "has a parametrization"


def is_norm(module: nn.Module) -> bool:
    return isinstance(swap_of(module), (RmsNormSwap, LayerNormSwap))


def _is_fixed(eps: float) -> bool:
    return isinstance(eps, (float, Real)) and eps >= 0


def fusable_norm(
    module: nn.Module, dtype: torch.dtype, width: int | None = None, *, may_center: bool = False
) -> Norm | str:
    """What our RMSNorm would do to an input of that dtype and width, or why this module cannot be fused as one.

    With `may_center`, one that subtracts the mean is taken too.
    """
    formula = fusable_facts(module, RmsNormSwap)
    if isinstance(formula, str):
        return formula
    if formula.subtract_mean and not may_center:
        return "subtracts the mean"
    if formula.gated:
        return "is gated"
    if submodules_of(module):
        return _PARAMETRIZED
    rms = formula.of(module, dtype)
    if not _is_fixed(rms.options.eps):
        return _OTHER_EPS
    fits = rms.weight is None or width is None or rms.weight.shape == (width,)
    return rms if fits else "has a weight of another shape"


def fusable_row_norm(module: Any, x: Tensor | None, dtype: torch.dtype) -> RowNorm | str:
    """The same for torch's LayerNorm too. The input has that dtype, and x's shape and device if there is an x."""
    if not isinstance(module, nn.LayerNorm) or not isinstance(swap_of(module), LayerNormSwap):
        rms = fusable_norm(module, dtype, None if x is None else x.shape[-1], may_center=True)
        return rms if isinstance(rms, str) else RowNorm(*rms)
    if why_not := fusable_facts(module, LayerNormSwap):
        return why_not
    if submodules_of(module):
        return _PARAMETRIZED
    if x is not None and x.shape[-1:] != module.normalized_shape:
        return "has another shape"
    if not _is_fixed(module.eps):
        return _OTHER_EPS
    return RowNorm(module.weight, _layer_norm_options(module, x, dtype), module.bias)
