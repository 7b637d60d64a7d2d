"""`last_step`: what the patched forwards noted, with a reason for every kernel that did not run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from .._runtime.private import is_compiled_in_place, is_compiled_wrapper
from .instance import RULES, decide, decide_loss
from .integrations import trl
from .merging import MERGED
from .positions import ON_HOST
from .record import Step, last_step_in
from .stack.run import REPLAY
from .subclass import Left, plain_class, swap_of
from .switches import Switches, is_model, model_in, switches_of
from .wrappers import runs_class_forward

_COMPILED = "torch.compile runs it, and compiled code keeps no record"
#: A model notes these whether or not it has our loss.
_BESIDE_THE_LOSS = {MERGED, ON_HOST}


class Part(NamedTuple):
    """One kernel or fusion of one module. The model's own name is ""."""

    name: str
    class_name: str
    kernel: str
    reason: str | None = None


@dataclass
class StepReport:
    """`summary` says which step this is, or why there is none."""

    summary: str
    ran: list[Part] = field(default_factory=list)
    not_run: list[Part] = field(default_factory=list)
    compiled: list[Part] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.summary]
        for verb, parts in (("ran", self.ran), ("not run", self.not_run), ("unknown", self.compiled)):
            for part, count in Counter(part._replace(name="") for part in parts).items():
                because = f", because {part.reason}" if part.reason else ""
                lines.append(f"{verb:7} {count:4} x {part.class_name}: {part.kernel}{because}")
        return "\n".join(lines)


Notes = dict[str, str | None]  # by kernel, why it did not run or None


def _of_model(model: nn.Module, notes: Notes, step: Step, switches: Switches) -> Notes:
    if trl.head_of(model) is not None:
        return notes | (step.head_notes or {"log_probs": trl.obstacle(model, switches) or "TRL did not ask for them"})
    if notes.keys() - _BESIDE_THE_LOSS:
        return notes
    found = decide_loss(model, switches)
    if found is None:
        return notes
    kernel = "cross_entropy" if switches.cross_entropy else "fused_linear_cross_entropy"
    return notes | {kernel: found.reason if isinstance(found, Left) else "the step did not go through its forward"}


def _of_silent_module(module: nn.Module, switches: Switches, *, compiled: bool) -> Notes:
    """For a module that noted nothing."""
    if swap := swap_of(module):
        if not runs_class_forward(module):
            return {swap.switch: "kernelize or another tool has given it a forward of its own"}
        return {swap.switch: _COMPILED if compiled else "it was not called"}
    for rule in RULES:
        if (found := decide(rule, module, switches)) is not None:
            return {rule.switch: found.reason if isinstance(found, Left) else "it was added or changed after the patch"}
    return {}


def _parts(root: nn.Module, step: Step, switches: Switches) -> Iterator[Part]:
    notes_of: defaultdict[int, Notes] = defaultdict(dict)
    for (module_id, kernel), reason in step.notes.items():
        notes_of[module_id][kernel] = reason
    outermost = (module for module in root.modules() if is_compiled_in_place(module) or is_compiled_wrapper(module))
    compiled = {part for module in outermost for part in module.modules()}
    served: set[nn.Module] = set()
    for name, module in root.named_modules():
        notes = notes_of[id(module)]
        if is_model(module):
            notes = notes if module in served else _of_model(module, notes, step, switches)
            if notes and module not in served:  # Llama 4 has a whole language model inside, whose head this loss uses
                served.update(module.children())
        elif not notes:
            notes = _of_silent_module(module, switches, compiled=module in compiled)
        for kernel, reason in notes.items():
            yield Part(name, plain_class(module).__name__, kernel, reason)


def last_step(model: nn.Module) -> StepReport:
    """What ran in the model's last training step, and why anything did not. Before any training, in its last forward.

    `model` is a transformers model that `patch` or `use_kernels=True` has patched, or a wrapper of one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if model_in(model) is None:
        raise TypeError(f"model must be or hold a transformers model, and {type(model).__name__} does not")
    switches = next(filter(None, map(switches_of, filter(is_model, model.modules()))), None)
    if switches is None:
        return StepReport("No step is recorded, because the model is not patched.")
    step = last_step_in(model)
    if step is None:
        return StepReport(
            "No step is recorded: since this copy of liger_kernels patched the model, it has run only under "
            "torch.compile or not at all."
        )
    report = StepReport("The last training step:" if step.training else "The last forward, outside training:")
    for part in _parts(model, step, switches):
        if part.reason is None:
            report.ran.append(part)
        else:
            (report.compiled if part.reason == _COMPILED else report.not_run).append(part)
    if switches.replay and step.training and not any(kernel == REPLAY for _, kernel in step.notes):
        report.not_run.append(Part("", plain_class(model).__name__, REPLAY, "it ran no stack of layers that we know"))
    return report
