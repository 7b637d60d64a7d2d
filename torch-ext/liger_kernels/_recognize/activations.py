"""Which of the kernels' activations a module or a class is. Every answer is `glu`'s name for it."""

from functools import partial
from types import BuiltinFunctionType, MethodType

import torch
from torch import Tensor, nn

from .._runtime.private import is_bare
from ..ops._shared.activations import ACTIVATIONS
from .hooks import is_watched
from .premises import is_as_shipped
from .probe import (
    OTHER_DTYPE,
    SCALES,
    ModuleClass,
    UnknownForward,
    home_of,
    noise,
    once_for_each_class,
    original_function,
    run,
    same,
    stand_in,
)

_KNOWN_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_KNOWN_CLASSES = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLUSquaredActivation": "relu2",
    "Sigmoid": "sigmoid",
}
#: torch's own, or None if another tool had replaced it before this package was imported.
_GELU = nn.functional.gelu if isinstance(nn.functional.gelu, BuiltinFunctionType) else None
_TANH_FORM = {"approximate": "tanh"}


def _probe(cls: ModuleClass) -> str | None:
    function = original_function(cls)
    module_name, class_name = home_of(function or cls.forward)
    if module_name in _KNOWN_MODULES and class_name in _KNOWN_CLASSES and is_as_shipped(function or cls):
        return _KNOWN_CLASSES[class_name]

    def trial(x: Tensor) -> Tensor:
        return run(function, x) if function else run(cls.forward, stand_in(cls), x)

    if trial(noise(2, 8, dtype=torch.bfloat16)).dtype != torch.bfloat16:
        raise UnknownForward(OTHER_DTYPE)
    inputs = [noise(3, 5, 16, scale=scale) for scale in SCALES]
    return next((name for name, f in ACTIVATIONS.items() if all(same(trial(x), f(x), x) for x in inputs)), None)


examine_activation = once_for_each_class(_probe)


def _has_unknown_forward(module: nn.Module) -> bool:
    """One from accelerate or from kernels computes the same as the class's."""
    is_layer = hasattr(type(module), "kernel_layer_name") and isinstance(module.forward, MethodType)
    return "forward" in module.__dict__ and "_hf_hook" not in module.__dict__ and not is_layer


def holds_another_function(module: nn.Module, activation: str | None) -> bool:
    """transformers' GELUs call what their constructor has put in `act`: torch's function, or a method of their own."""
    if "act" not in module.__dict__:
        return False
    act = module.act
    if isinstance(act, partial):
        return not (activation == "gelu_tanh" and act.func is _GELU and act.keywords == _TANH_FORM)
    if isinstance(act, MethodType):
        return act.__func__ is not getattr(type(module), f"_{activation}_python", None) or not is_as_shipped(
            act.__func__
        )
    return not (activation == "gelu" and act is _GELU)


def activation_of(function: object) -> str | None:
    """For an activation module of torch or transformers, if nobody has hooked or changed it."""
    if function is nn.functional.silu:
        return "silu" if is_as_shipped(function) else None
    cls = type(function)
    if cls.__module__ not in _KNOWN_MODULES or not isinstance(function, nn.Module) or not is_as_shipped(cls):
        return None
    if not is_bare(function) and (is_watched(function) or _has_unknown_forward(function)):
        return None
    if cls is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    activation = _KNOWN_CLASSES.get(cls.__name__)
    return None if "act" in function.__dict__ and holds_another_function(function, activation) else activation
