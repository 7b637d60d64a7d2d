"""The class of a patched transformers model: it begins a step's record, runs our loss, and notices TRL's head."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from .integrations import trl
from .loss import _loss_forward
from .record import step_of
from .swap import Forward, Swap
from .switches import Switches, switches_of


def _model_forward(base: Any, switches: Switches, with_loss: bool) -> Forward:
    def without_loss(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        return base.forward(self, *inputs, **named)

    inner = _loss_forward(base, not switches.cross_entropy, switches.by_use_kernels) if with_loss else without_loss

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(self, *inputs, **named)
        if switches_of(self) != switches:  # another tool has kept this forward from before an unpatch or a new patch
            return type(self).forward(self, *inputs, **named)
        if not isinstance(self, nn.Module):  # a view, inside the step of the model that made it
            return inner(self, *inputs, **named)
        with step_of(self):
            return inner(self, *inputs, **named)

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if name == "forward" and trl.is_head(value):
            trl.take_over(self, switches)

    @functools.wraps(base.__init__)
    def __init__(self: nn.Module, *arguments: Any, **named: Any) -> None:
        """`type(model).from_pretrained(...)` makes a new model, which nobody has patched yet."""
        if type(self).__bases__ == (base,):
            self.__class__ = base
        base.__init__(self, *arguments, **named)

    vars(forward)["__signature__"] = inspect.signature(inner if with_loss else base.forward)
    vars(forward)["methods"] = {"__init__": __init__, "__setattr__": __setattr__, "_liger_switches": switches}
    return forward


def model_swap(switches: Switches, *, with_loss: bool = False) -> Swap:
    return Swap("log_probs", _model_forward, (switches, with_loss))
