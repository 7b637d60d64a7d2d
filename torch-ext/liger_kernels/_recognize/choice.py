"""What a Hub layer computes in the place of a class: the formula that it recognises there, its `own` for a placeholder,
or None, which stands for the class's forward as it is written.

torch.compile calls the marked functions while it traces and keeps their results, so a warning breaks no graph.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .activations import examine_activation
from .convolutions import ConvFormula, examine_convolution, examine_update
from .linears import examine_linear
from .mlps import MlpFormula, examine_mlp
from .norms import NormFormula, examine_norm
from .placeholders import is_placeholder
from .premises import Premises, is_as_shipped, premises_of, verdict
from .probe import Finding, Formula, Function, ModuleClass, home_of, written_forward
from .rotary import TableFormula, examine_rotary

_PACKAGE, _, _ = __name__.rpartition("._recognize")
_KNOWN_LOSSES = (
    ("transformers.loss.loss_utils", "ForCausalLMLoss"),
    (f"{_PACKAGE}.losses.causal_lm", "LigerForCausalLMLoss"),
)
_PLACEHOLDER: Finding[Any] = Finding(None, "it is a placeholder")
#: As `verdict` would keep them. Its call would show in a layer's time for one token.
_findings: dict[tuple[object, ...], tuple[Premises | None, Finding[Any]]] = {}
_NOT_ASKED = None, _PLACEHOLDER
_warned: set[type] = set()


@torch.compiler.assume_constant_result
def holds_a_place(cls: ModuleClass) -> bool:
    return is_placeholder(written_forward(cls))


@torch.compiler.assume_constant_result
def warn_once(cls: ModuleClass, reason: str) -> bool:
    """Says that the class's forward runs as written, unless that has been said. Returns whether it did."""
    if cls in _warned:
        return False
    _warned.add(cls)
    warnings.warn(f"liger_kernels runs {name_of(cls)} as it is written, without a kernel: {reason}", stacklevel=2)
    return True


def name_of(cls: ModuleClass) -> str:
    """The name of the class's forward, or of the function that kernels wrapped in it."""
    function = written_forward(cls)
    return f"{cls.__name__}.forward" if function is cls.forward else function.__name__


def _choose(examine: Callable[[ModuleClass], Finding[Formula]], cls: ModuleClass, own: Formula) -> Formula | None:
    premises, finding = _findings.get((examine, cls), _NOT_ASKED)
    if premises is None or not premises.hold():
        premises, finding = premises_of(cls), _PLACEHOLDER if holds_a_place(cls) else examine(cls)
        _findings[examine, cls] = premises, finding
    if finding is _PLACEHOLDER:
        return own
    if finding.formula is None:
        warn_once(cls, finding.why_unknown)
    return finding.formula


@torch.compiler.assume_constant_result
def choose_norm(cls: ModuleClass, own: NormFormula) -> NormFormula | None:
    return _choose(examine_norm, cls, own)


@torch.compiler.assume_constant_result
def choose_rotary(cls: ModuleClass, own: TableFormula) -> TableFormula | None:
    formula = _choose(examine_rotary, cls, own)
    return _with_default_axis_of(written_forward(cls), own) if formula is own else formula


@verdict
def _with_default_axis_of(function: Function, formula: TableFormula) -> TableFormula:
    """A placeholder's callers rely on the `unsqueeze_dim` in its signature."""
    parameter = inspect.signature(function).parameters.get("unsqueeze_dim")
    return (
        formula._replace(default_axis=parameter.default)
        if parameter and isinstance(parameter.default, int)
        else formula
    )


@torch.compiler.assume_constant_result
def choose_mlp(cls: ModuleClass, own: MlpFormula) -> MlpFormula | None:
    return _choose(examine_mlp, cls, own)


def _examine_convolution(cls: ModuleClass) -> Finding[ConvFormula]:
    return examine_convolution(written_forward(cls))


@torch.compiler.assume_constant_result
def choose_convolution(cls: ModuleClass, own: ConvFormula) -> ConvFormula | None:
    return _choose(_examine_convolution, cls, own)


def _examine_update(cls: ModuleClass) -> Finding[ConvFormula]:
    return examine_update(written_forward(cls))


@torch.compiler.assume_constant_result
def choose_update(cls: ModuleClass, own: ConvFormula) -> ConvFormula | None:
    return _choose(_examine_update, cls, own)


@torch.compiler.assume_constant_result
def may_replace_linear(cls: ModuleClass) -> bool:
    """Only a placeholder: any other linear layer calls torch's matmul by itself."""
    return _choose(examine_linear, cls, "own") == "own"


def _examine_loss(cls: ModuleClass) -> Finding[str]:
    """A loss has special cases, such as ignored labels, so no trial could prove two the same."""
    if home_of(written_forward(cls)) in _KNOWN_LOSSES and is_as_shipped(cls):
        return Finding("causal")
    return Finding(None, "it is not transformers' ForCausalLMLoss, and a trial cannot prove two losses the same")


@torch.compiler.assume_constant_result
def may_replace_loss(cls: ModuleClass) -> bool:
    return _choose(_examine_loss, cls, "causal") is not None


@torch.compiler.assume_constant_result
def may_replace_activation(cls: ModuleClass, own: str) -> bool:
    found = _choose(examine_activation, cls, own)
    if found is not None and found != own:
        warn_once(cls, f"it computes {found}, and the layer {own}")
    return found == own
