"""Routed experts. The matmuls stay transformers' own, with our activation between them and our routing around."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .._bodies import activation_of
from .._runtime import why_formula
from ..ops.experts import routed
from ..ops.glu import glu
from .flow import attributes
from .record import enter, ran, skipped
from .swap import OTHER_CALL, Forward, Left, Swap

_MOE = "transformers.integrations.moe"
_GROUPED = ("auto", "grouped_mm", "batched_mm")
_EXTRAS = ("has_bias", "has_post_expert_norm")
_KNOWN = {
    *("_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel", "act_fn", "has_gate", "is_transposed", *_EXTRAS),
    *("num_experts", "down_proj", "down_proj_bias", "gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias"),
}


@functools.cache
def _table(forward: Any, grouped: Any) -> Any:
    """The implementations among which this forward chooses, if the `grouped` one asks a module nothing new."""
    if any(getattr(function, "__globals__", None) is not vars(sys.modules[_MOE]) for function in (forward, grouped)):
        return None
    known = set() < attributes(grouped) <= _KNOWN
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") if known else None


def _is_plain(module: Any, forward: Any) -> bool:
    """Whether `forward` would now run transformers' grouped matmuls, with nothing but the gate beside them."""
    moe, name = sys.modules[_MOE], module.config._experts_implementation
    table = _table(forward, moe.grouped_mm_experts_forward)
    if name not in _GROUPED[:2] or table is None or any(getattr(module, extra, False) for extra in _EXTRAS):
        return False
    return table.get(name) is getattr(moe, f"{name}_experts_forward", False)


def _experts_forward(base: Any, fuse: bool) -> Forward:
    """transformers' matmuls over all the experts ask the module's `_apply_gate` for what lies between them."""
    plain, plain_gate = base.forward, base._apply_gate

    def _apply_gate(self: Any, both: Tensor) -> Any:
        activation = activation_of(self.act_fn) if base._apply_gate is plain_gate else None
        if not activation:
            skipped(self, "glu", "its gate has been replaced, or its activation has a hook or no kernel")
            return base._apply_gate(self, both)
        ran(self, "glu", both)
        return glu(both, activation=activation)

    def routing_obstacle(self: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> str | None:
        if named or len(inputs) != 3 or base.forward is not plain:
            return OTHER_CALL
        x, choices, shares = inputs
        if x.dim() != 2 or shares.shape != choices.shape or choices.shape[:-1] != x.shape[:1] or not choices.numel():
            return OTHER_CALL
        if not _is_plain(self, plain):
            return "its experts are more than transformers' grouped matmuls around the gate"
        return why_formula(x, shares, self.gate_up_proj, self.down_proj)

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        enter(self, "glu", "its experts_implementation does not call our activation")
        if not (fuse and self.training) or torch.compiler.is_compiling():
            return base.forward(self, *inputs, **named)
        if obstacle := routing_obstacle(self, inputs, named):
            skipped(self, "routing", obstacle)
            return base.forward(self, *inputs, **named)
        x, choices, shares = inputs
        first, second = self.gate_up_proj, self.down_proj
        ran(self, "routing", x)
        linear = functools.partial(sys.modules[_MOE]._grouped_linear, is_transposed=self.is_transposed)
        return routed(
            x, choices, shares, self.num_experts,
            lambda rows, ends: self._apply_gate(linear(rows, first, ends)),
            lambda rows, ends: linear(rows, second, ends),
        )  # fmt: skip

    vars(forward)["methods"] = {"_apply_gate": _apply_gate}
    return forward


def experts_swap(module: Any, fuse: bool) -> Swap | Left:
    gate = getattr(module, "_apply_gate", None)
    if (getattr(gate, "__module__", None), getattr(gate, "__name__", None)) != (_MOE, "_default_apply_gate"):
        return Left("its experts have a gate of their own")
    if not getattr(module, "has_gate", True):
        return Left("its experts have no gate")
    if module.config._experts_implementation not in _GROUPED:
        return Left(f"its experts_implementation is none of {', '.join(_GROUPED)}")
    if activation_of(getattr(module, "act_fn", None)) is None:
        return Left("its activation has a hook or no kernel")
    note = "with routing" if fuse and _is_plain(module, type(module).forward) else ""
    return Swap("glu", _experts_forward, (fuse,), note)
