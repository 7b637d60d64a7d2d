"""Which gated MLP a class's forward is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.private import submodules_of
from ..ops._shared.activations import ACTIVATIONS
from .activations import activation_of
from .checkpoints import same_in_both_forwards
from .probe import ModuleClass, UnknownForward, noise, once_for_each_class, run, same, stand_in

_ACTIVATION_NAMES = ("act_fn", "activation_fn", "act")


class MlpFormula(NamedTuple):
    packed: bool = False  #: whether `gate_up_proj` gives both halves
    activation_name: str | None = None  #: the attribute that holds the activation
    fixed_activation: str | None = None  #: or else the one that is written into the forward

    def activation_of(self, module: nn.Module) -> str | None:
        """`glu`'s name for the activation that the module has now, or None."""
        name = self.activation_name
        return self.fixed_activation if name is None else activation_in(module, name)


@same_in_both_forwards
def activation_in(module: nn.Module, name: str) -> str | None:
    parts = submodules_of(module)
    return activation_of(parts[name] if name in parts else getattr(module, name))


def _probe(cls: ModuleClass) -> MlpFormula | None:
    x, gate, up, down = noise(2, 3, 8), noise(8, seed=1), noise(8, seed=2), noise(8, seed=3)
    dtypes: set[torch.dtype] = set()
    read: set[str] = set()

    def affine(x: Tensor, factor: Tensor = gate, term: int = 1) -> Tensor:
        dtypes.add(x.dtype)
        return x * factor.to(x.dtype) + term

    def activate(x: Tensor) -> Tensor:
        dtypes.add(x.dtype)
        return torch.tanh(x)

    module = stand_in(
        cls,
        read,
        gate_proj=affine,
        up_proj=lambda x: affine(x, up, 2),
        gate_up_proj=lambda x: torch.cat((affine(x), affine(x, up, 2)), -1),
        down_proj=lambda x: affine(x, down, 3),
        **dict.fromkeys(_ACTIVATION_NAMES, activate),
    )
    if run(cls.forward, module, x.to(torch.bfloat16)).dtype != torch.bfloat16 or dtypes != {torch.bfloat16}:
        raise UnknownForward("it changes the dtype on the way")
    got = run(cls.forward, module, x)

    def agrees(activation: Callable[[Tensor], Tensor]) -> bool:
        return same(got, activation(x * gate + 1) * (x * up + 2) * down + 3, x, gate, up, down)

    packed, attribute = "gate_up_proj" in read, next(iter(read.intersection(_ACTIVATION_NAMES)), None)
    if len(read) != 3 - packed + bool(attribute):  # it mixes attributes that stand for the same thing here
        return None
    if attribute:
        return MlpFormula(packed, activation_name=attribute) if agrees(torch.tanh) else None
    return next((MlpFormula(packed, fixed_activation=name) for name, f in ACTIVATIONS.items() if agrees(f)), None)


examine_mlp = once_for_each_class(_probe)
