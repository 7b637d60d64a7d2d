"""Which `Gate` the experts of transformers have between their matmuls."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._shared.activations import ACTIVATIONS
from ..ops.expert_gate.reference import Gate, Packing, gated
from .activations import activation_of
from .premises import is_as_shipped, verdict
from .probe import OTHER_DTYPE, SCALES, Finding, Function, OnlyKnownOps, UnknownForward, examine, noise, same, stand_in
from .source import attributes

MOE = "transformers.integrations.moe"
_NO_KERNEL = "its activation has a hook or no kernel"
_PACKINGS: tuple[Packing, ...] = ("halves", "interleaved")
_UP_OFFSETS = 0.0, 1.0
#: The attributes that a gate reads, by name: a number, or `glu`'s name for an activation.
_Settings = tuple[tuple[str, float | str], ...]


class ClampsSeen(OnlyKnownOps):
    """Also allows clamps between numbers, and notes those. A trial alone would miss one that its inputs never reach."""

    def __init__(self) -> None:
        super().__init__(also=("clamp",))
        self.bounds: list[tuple[Any, ...]] = []

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func.overloadpacket is torch.ops.aten.clamp:
            if func is not torch.ops.aten.clamp.default:
                raise UnknownForward("it clamps to a tensor")
            self.bounds.append((*args[1:], None, None)[:2])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def limit(self) -> float | None:
        """L, if there was one clamp to at most L and one to within L of zero. None if there was no clamp."""
        if not self.bounds:
            return None
        limit = self.bounds[0][1]
        is_pair = limit and len(self.bounds) == 2 and set(self.bounds) == {(None, limit), (-limit, limit)}
        if not is_pair or not 0 < limit < float("inf"):
            raise UnknownForward("it clamps in another way than the kernels")
        return float(limit)


def _probe(function: Function, settings: _Settings) -> Gate | None:
    offered = {name: ACTIVATIONS[value] if isinstance(value, str) else value for name, value in settings}
    module: Any = stand_in(type("Experts", (), {"gate": function}), **offered)
    apply_gate, narrow = module.gate, noise(2, 8, dtype=torch.bfloat16)
    with ClampsSeen() as clamps:
        if apply_gate(narrow).dtype != torch.bfloat16:
            raise UnknownForward(OTHER_DTYPE)
    limit = clamps.limit()
    trials = [
        *(noise(6, 32, scale=scale) for scale in SCALES),
        *([] if limit is None else [limit * noise(6, 32, seed=1)]),
    ]

    def agrees(gate: Gate, both: Tensor) -> bool:
        return same(apply_gate(both), gated(both, gate), both)

    forms = itertools.product(ACTIVATIONS, _PACKINGS, _UP_OFFSETS)
    gates = (Gate(activation, packing, limit, offset) for activation, packing, offset in forms)
    return next((gate for gate in gates if all(agrees(gate, both) for both in trials)), None)


@verdict
def _examine(function: Function, settings: _Settings) -> Finding[Gate]:
    return examine(_probe, function, settings)


@verdict
def _names_read(function: Function) -> list[str]:
    return sorted(attributes(function))


def _is_default(function: object) -> bool:
    home = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return home == (MOE, "_default_apply_gate") and is_as_shipped(function)


def gate_of(module: nn.Module, function: Function) -> Gate | str:
    """What that `_apply_gate` computes with the attributes that the module has now, or why we cannot tell."""
    has_gate = getattr(module, "has_gate", True)
    if _is_default(function) or not has_gate:
        activation = activation_of(getattr(module, "act_fn", None))
        return Gate(activation, "halves" if has_gate else "gate alone") if activation else _NO_KERNEL
    if torch.compiler.is_compiling():
        return "the compiler fuses a gate of its own"
    settings: list[tuple[str, float | str]] = []
    for name in _names_read(function):
        value: Any = getattr(module, name, None)
        if type(value) in (int, float):
            settings.append((name, value))
        elif activation := activation_of(value):
            settings.append((name, activation))
        elif isinstance(value, nn.Module):
            return _NO_KERNEL
    finding = _examine(function, tuple(settings))
    return finding.formula or f"its gate is its own: {finding.why_unknown}"
