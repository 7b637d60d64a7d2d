"""What ran in a step, as the patched forwards note it. Compiled code notes nothing.

A step begins when the outermost patched model is called. It stays the current one after that call, since a trainer may
apply the head by itself. Decoding is bound by the host, so a call for one token without gradients is no step.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._runtime import why_reference, why_reference_on_rows

#: In a module's place: the one that last called `enter`.
CALLER = None
#: The name in a report of linear layers with adapters, where these are no part of a fused layer.
LORA = "lora"
#: By a module's id and a kernel's name: why that did not run, or None if it ran.
Notes = dict[tuple[int, str], str | None]


@dataclass
class Step:
    training: bool
    number: int = field(default_factory=itertools.count().__next__)
    notes: Notes = field(default_factory=dict)
    #: The same by the kernel's name, for a head that a trainer applies outside the model.
    head_notes: dict[str, str | None] = field(default_factory=dict)
    caller: int = 0
    is_open: bool = True

    def note(self, module: nn.Module | None, kernel: str, why_not: str | None) -> None:
        self.notes[self.caller if module is CALLER else id(module), kernel] = why_not


_current: ContextVar[Step | None] = ContextVar("liger_kernels step", default=None)
#: For each model that was the outermost in a call, its last step in training and its last other one.
_last_steps: WeakKeyDictionary[nn.Module, dict[bool, Step]] = WeakKeyDictionary()


def is_decoding(inputs: Sequence[object], named: Mapping[str, object]) -> bool:
    """For a call of a transformers model."""
    tokens = inputs[0] if inputs else named.get("input_ids")
    tokens = named.get("inputs_embeds") if tokens is None else tokens
    return not torch.is_grad_enabled() and isinstance(tokens, Tensor) and tokens.dim() > 1 and tokens.shape[1] == 1


@contextmanager
def step_of(model: nn.Module) -> Iterator[None]:
    """Begins a step, unless a model around this one has."""
    step = _current.get()
    if step is not None and step.is_open:
        yield
        return
    step = Step(training=model.training and torch.is_grad_enabled())
    _last_steps.setdefault(model, {})[step.training] = step
    _current.set(step)
    try:
        yield
    finally:
        step.is_open = False


def last_step_in(model: nn.Module) -> Step | None:
    """The last one in training, or else the last one."""
    steps = [step for module in model.modules() for step in _last_steps.get(module, {}).values()]
    return max(steps, key=lambda step: (step.training, step.number), default=None)


def forget(model: nn.Module) -> None:
    _last_steps.pop(model, None)


def open_step() -> Step | None:
    """The one that takes notes now. A checkpoint's second forward comes after the step has closed."""
    step = None if is_dynamo_compiling() else _current.get()
    return step if step is not None and step.is_open else None


def enter(module: nn.Module, kernel: str, reason: str) -> None:
    """For a kernel in a function that does not know who calls it. `reason` stands until that function notes more."""
    if step := open_step():
        step.caller = id(module)
        step.note(module, kernel, reason)


def ran(module: nn.Module | None, kernel: str, first: Tensor, *others: Tensor | None) -> None:
    """The module has given these tensors to that op, which launched its kernel unless they need the reference."""
    if step := open_step():
        step.note(module, kernel, why_reference(first, *others))


def ran_on_rows(
    module: nn.Module,
    kernel: str,
    rows: Sequence[Tensor | None],
    parameters: Sequence[Tensor | None] = (),
    *,
    elementwise: bool = False,
) -> None:
    """The same for an op that also takes DTensors whose rows are sharded."""
    if step := open_step():
        step.note(module, kernel, why_reference_on_rows(rows, parameters, elementwise=elementwise))


def ran_without_op(module: nn.Module, kernel: str) -> None:
    """For a way to run a module that no tensor can switch off."""
    if step := open_step():
        step.note(module, kernel, None)


def skipped(module: nn.Module | None, kernel: str, reason: str) -> None:
    if step := open_step():
        step.note(module, kernel, reason)


def note_head(kernel: str, reason: str | None) -> None:
    if not is_dynamo_compiling() and (step := _current.get()):
        step.head_notes[kernel] = reason
