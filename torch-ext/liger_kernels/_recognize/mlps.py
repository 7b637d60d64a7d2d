"""Which gated MLP a class's forward is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.private import submodules_of
from ..ops._shared.activations import ACTIVATIONS
from .activations import activation_of
from .checkpoints import same_in_both_forwards
from .gates import ClampsSeen
from .premises import premises_of
from .probe import (
    SCALES,
    ModuleClass,
    UnknownForward,
    any_function,
    noise,
    once_for_each_class,
    run_as_is,
    same,
    stand_in,
)

_ACTIVATION_NAMES = ("act_fn", "activation_fn", "act", "activation")
_LIMIT_NAMES = ("limit", "swiglu_limit")
_LIMIT = 0.75  # small enough to show in the result


class LinearNames(NamedTuple):
    first: tuple[str, ...]  #: the gate's and up's, or the one layer that gives both
    down: str


_USUAL_NAMES = LinearNames(("gate_proj", "up_proj"), "down_proj"), LinearNames(("gate_up_proj",), "down_proj")
#: A name only tells where to look. The probe shows whether the layer has that role.
LINEAR_NAMES = *_USUAL_NAMES, LinearNames(("w1", "w3"), "w2"), LinearNames(("input_linear",), "output_linear")


class MlpFormula(NamedTuple):
    linears: LinearNames = _USUAL_NAMES[0]
    packed: bool = False  #: whether one layer gives both halves
    is_usual: bool = True  #: whether it has the usual names and no clamp
    activation_name: str | None = None  #: the attribute that holds the activation
    fixed_activation: str | None = None  #: or else the one that is written into the forward
    limit_name: str | None = None  #: the attribute with the bound of `glu`'s clamps
    methods: tuple[str, ...] = ()  #: those of the class that the forward calls

    def activation_of(self, module: nn.Module) -> str | None:
        """`glu`'s name for the activation that the module has now, or None."""
        name = self.activation_name
        return self.fixed_activation if name is None else activation_in(module, name)


@same_in_both_forwards
def activation_in(module: nn.Module, name: str) -> str | None:
    parts = submodules_of(module)
    return activation_of(parts[name] if name in parts else getattr(module, name))


def _formulas(cls: ModuleClass, any_form: bool, scale: float) -> list[MlpFormula]:
    """Those that agree with the forward on inputs of that size. Small ones do not tell all activations apart."""
    x, gate, up, down = noise(2, 3, 8, scale=scale), noise(8, seed=1), noise(8, seed=2), noise(8, seed=3)
    bias = min(scale, 1.0)  # a larger one would hide a small term
    dtypes: set[torch.dtype] = set()
    read: set[str] = set()

    def affine(x: Tensor, factor: Tensor = gate, term: float = bias) -> Tensor:
        dtypes.add(x.dtype)
        return x * factor.to(x.dtype) + term

    def activate(x: Tensor) -> Tensor:
        dtypes.add(x.dtype)
        return any_function(x)

    def both(x: Tensor) -> Tensor:
        return torch.cat((affine(x), affine(x, up, 2 * bias)), -1)

    namings = LINEAR_NAMES if any_form else _USUAL_NAMES
    offered: dict[str, object] = dict.fromkeys(_ACTIVATION_NAMES, activate)
    offered |= dict.fromkeys(_LIMIT_NAMES if any_form else (), _LIMIT)
    for names in namings:
        first = (both,) if len(names.first) == 1 else (affine, lambda x: affine(x, up, 2 * bias))
        offered |= dict(zip(names.first, first, strict=True)) | {names.down: lambda x: affine(x, down, 3 * bias**2)}
    module: Any = stand_in(cls, read, **offered)
    with ClampsSeen():
        if run_as_is(cls.forward, module, x.to(torch.bfloat16)).dtype != torch.bfloat16 or dtypes != {torch.bfloat16}:
            raise UnknownForward("it changes the dtype on the way")
    with ClampsSeen() as clamps:
        got = run_as_is(cls.forward, module, x)
    limit = clamps.limit()

    def agrees(activation: Callable[[Tensor], Tensor]) -> bool:
        gated, other = x * gate + bias, x * up + 2 * bias
        if limit is not None:
            gated, other = gated.clamp(max=limit), other.clamp(-limit, limit)
        return same(got, activation(gated) * other * down + 3 * bias**2, x, gate, up, down)

    activation_name, limit_name = (next(iter(read.intersection(n)), None) for n in (_ACTIVATION_NAMES, _LIMIT_NAMES))
    read_linears = read - {activation_name, limit_name}
    linears = next((names for names in namings if read_linears == {*names.first, names.down}), None)
    if linears is None or limit != (limit_name and _LIMIT):  # it mixes attributes, or has a bound of its own
        return []
    packed, is_usual = len(linears.first) == 1, linears in _USUAL_NAMES and limit is None
    formula = MlpFormula(
        linears, packed, is_usual, activation_name, limit_name=limit_name, methods=premises_of(cls).methods
    )
    if activation_name:
        return [formula] if agrees(any_function) else []
    return [formula._replace(fixed_activation=name) for name, f in ACTIVATIONS.items() if agrees(f)]


def _probe(cls: ModuleClass, any_form: bool = False) -> MlpFormula | None:
    """Without `any_form`, only an MLP with the usual names and no clamp."""
    first, *others = (_formulas(cls, any_form, scale) for scale in SCALES)
    return next((formula for formula in first if all(formula in each for each in others)), None)


examine_mlp = once_for_each_class(_probe)
