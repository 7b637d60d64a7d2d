"""A patched transformers model's class: it begins a step's record, runs our loss or stack, and meets TRL's head."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._recognize.loss_flow import NO_LOSS, LossFlow, loss_flow
from .._recognize.premises import Premises, premises_of_copy
from .._recognize.probe import Function, ModuleClass
from .head.call import FUSED, UNFUSED
from .head.find import scored_head
from .head.forward import ModelOutput, forward_with_loss
from .head.weight import head_owner, linear_of
from .integrations import trl
from .own_code import OwnCode, edited_methods
from .positions import with_positions_on_host
from .record import is_decoding, step_of
from .stack.forward import forward_with_stack
from .stack.scoring import scored_by, scoring_by_arguments
from .subclass import HIDDEN_BY_DECORATOR, Found, Left, Swap, plain_class
from .switches import Switches, switches_of
from .wrappers import can_redecorate


def _forward_without_loss(base: ModuleClass, own: OwnCode, switches: Switches) -> Function:
    names = list(inspect.signature(base.forward).parameters)[1:]

    def forward(self: nn.Module, *inputs: object, **named: object) -> ModelOutput:
        arguments = dict(zip(names, inputs, strict=False)) | named if switches.skip_padding else {}
        with scored_by(scoring_by_arguments(self, arguments)):
            return own.method()(self, *inputs, **named)

    return forward


@dataclass(frozen=True)
class ModelSwap(Swap[LossFlow | None]):
    saved_as = "model"
    switches: Switches
    with_loss: bool = False
    #: Whether it is a part of another transformers model, whose forward may read its logits.
    is_part: bool = False

    @property
    def switch(self) -> str:
        if not self.with_loss:
            return "log_probs"
        return UNFUSED if self.switches.cross_entropy else FUSED

    def choices(self) -> dict[str, object]:
        return {"switches": self.switches._asdict(), "with_loss": self.with_loss, "is_part": self.is_part}

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any]) -> "ModelSwap":
        return cls(
            Switches(**choices["switches"]), with_loss=choices["with_loss"], is_part=choices.get("is_part", False)
        )

    def recognize(self, base: ModuleClass) -> LossFlow | Left | None:
        if not self.with_loss:
            return None
        if not can_redecorate(base.forward):
            return Left(HIDDEN_BY_DECORATOR)
        flow = loss_flow(base.forward)
        return Left(flow) if isinstance(flow, str) else flow

    def premises(self, base: ModuleClass) -> Premises:
        return premises_of_copy(base)

    def attributes(self, base: ModuleClass, facts: LossFlow | None) -> dict[str, object]:
        switches = self.switches
        own = OwnCode(base, edit=switches.fuse_layers)

        if facts is not None:
            keep_logits = switches.by_use_kernels or self.is_part
            inner = forward_with_loss(base, own, facts, fuse=not switches.cross_entropy, keep_logits=keep_logits)
        else:
            inner = forward_with_stack(base, own, switches) or _forward_without_loss(base, own, switches)

        def forward(self: Any, *inputs: object, **named: object) -> ModelOutput:
            if torch.compiler.is_compiling():
                return inner(self, *inputs, **named)
            if switches_of(self) != switches:  # another tool has kept this forward from before a change of the patch
                return type(self).forward(self, *inputs, **named)
            is_view = not isinstance(self, nn.Module)  # inside the step of the model that made it
            if is_view or is_decoding(inputs, named):
                return inner(self, *inputs, **named)
            with step_of(self):
                return inner(self, *inputs, **named)

        @functools.wraps(base.__init__)
        def __init__(self: nn.Module, *arguments: object, **named: object) -> None:
            """`type(model).from_pretrained(...)` makes a new model, which nobody has patched yet."""
            if type(self).__bases__ == (base,):
                self.__class__ = base
            base.__init__(self, *arguments, **named)

        def __setattr__(self: nn.Module, name: str, value: Any) -> None:
            base.__setattr__(self, name, value)
            if name == "forward" and trl.is_head(value):
                trl.take_over(self, switches)

        vars(forward)["__signature__"] = inspect.signature(inner if self.with_loss else base.forward)
        methods = {"forward": forward, "__init__": __init__, "__setattr__": __setattr__}
        without_waits = edited_methods(base) | with_positions_on_host(base) if switches.fuse_layers else {}
        return {**methods, **without_waits, "_liger_switches": switches}


def find_loss(module: nn.Module, switches: Switches) -> Found:
    owner = head_owner(module)
    if owner is None:
        return None
    flow = ModelSwap(switches, with_loss=True).recognize(plain_class(module))
    if not isinstance(flow, LossFlow):
        return None if flow == Left(NO_LOSS) and owner is not module else flow  # it leaves the loss to that model
    head = scored_head(module, flow)
    if isinstance(head, str):
        return Left(head)
    linear = linear_of(head)
    note = f"unfused while {linear}" if isinstance(linear, str) and not switches.cross_entropy else ""
    return ModelSwap(switches, with_loss=True, note=note)
