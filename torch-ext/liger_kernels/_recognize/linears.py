"""Whether linear layers are no more than their matmuls, and then the `Projection` that stands for them.

Each function gives that, or the reason why the layers have to be called as they are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._runtime import private
from ..fused.gated_mlp import MLP
from ..fused.projection import Dense, Projection
from .hooks import attachment
from .probe import (
    OTHER_DTYPE,
    ModuleClass,
    UnknownForward,
    noise,
    once_for_each_class,
    run_with_matmuls,
    same,
    stand_in,
)

#: torch's own, or None if another tool had replaced it before this package was imported.
LINEAR_FORWARD = (
    nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear) else None
)
_CHECKPOINTED = "non-reentrant checkpointing is on"


def _obstacle_to_any() -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler makes its own nodes"
    for mode in private.torch_function_modes():
        if type(mode).__name__ != "DeviceContext":
            return "a TorchFunctionMode is active"
    if nn.Linear.forward is not LINEAR_FORWARD or not private.is_builtin_linear(nn.functional.linear):
        return "another tool has replaced torch's linear layer"
    return None


def _projection(module: nn.Module, names: Sequence[str]) -> Projection | str:
    """A new kind of linear layer is recognised here."""
    weights: list[Tensor] = []
    biases: list[Tensor | None] = []
    parts = private.submodules_of(module)
    for name in names:
        linear = parts.get(name)
        if type(linear) is not nn.Linear:
            return f"{name} is a {type(linear).__module__}.{type(linear).__name__}"
        if not private.is_bare(linear):
            return f"{name} {attachment(linear)}"
        own = private.parameters_of(linear)  # FSDP1 replaces parameters with plain attributes
        weight = own.get("weight")
        weights.append(linear.weight if weight is None else weight)
        biases.append(own["bias"] if "bias" in own else linear.bias)
    return Dense(tuple(weights), tuple(biases))


def _is_checkpointed() -> bool:
    """A checkpoint keeps nothing anyway, and its second forward stops short of the last matmul if that is apart."""
    return torch.is_grad_enabled() and private.is_checkpointed()


def fusable_projection(module: nn.Module, names: Sequence[str]) -> Projection | str:
    """For the module's parts of these names, which share an input."""
    found = _obstacle_to_any() or _projection(module, names)
    return _CHECKPOINTED if not isinstance(found, str) and _is_checkpointed() else found


def fusable_mlp(module: nn.Module, activation: str, *, packed: bool = False) -> MLP | str:
    gate_up = _obstacle_to_any() or _projection(module, ("gate_up_proj",) if packed else ("gate_proj", "up_proj"))
    if isinstance(gate_up, str):
        return gate_up
    down = _projection(module, ("down_proj",))
    if isinstance(down, str):
        return down
    return _CHECKPOINTED if _is_checkpointed() else MLP(gate_up, down, activation)


def _probe(cls: ModuleClass) -> str | None:
    """With its bias or without."""
    x, weight, bias = noise(2, 3, 8), noise(5, 8, seed=1), noise(5, seed=2)
    got = run_with_matmuls(cls.forward, stand_in(cls, weight=weight, bias=bias), x)
    narrow = stand_in(cls, weight=weight.bfloat16(), bias=bias.bfloat16())
    if run_with_matmuls(cls.forward, narrow, x.bfloat16()).dtype != torch.bfloat16:
        raise UnknownForward(OTHER_DTYPE)
    return "linear" if any(same(got, want, x, weight) for want in (x @ weight.T + bias, x @ weight.T)) else None


examine_linear = once_for_each_class(_probe)
