"""What a layer computes in the place of a class: the body that it recognises there, its own for a placeholder, or
None, which stands for the class's forward as it is written.

torch.compile calls the marked functions while it traces and keeps their results, so a warning breaks no graph.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._bodies import (
    examine_activation,
    examine_linear,
    examine_loss,
    examine_mlp,
    examine_norm,
    examine_rotary,
    written_forward,
)
from ._placeholders import is_placeholder
from ._probe import Finding

Body = TypeVar("Body")
_PLACEHOLDER = Finding(None, "it is a placeholder")
_findings: dict[tuple[object, ...], Finding] = {}
_warned: set[type] = set()


@torch.compiler.assume_constant_result
def holds_a_place(cls: type) -> bool:
    return is_placeholder(written_forward(cls))


@torch.compiler.assume_constant_result
def warn_once(cls: type, reason: str) -> bool:
    """Says that the class's forward runs as written, unless that has been said. Returns whether it did."""
    if cls in _warned:
        return False
    _warned.add(cls)
    warnings.warn(f"liger_kernels runs {name_of(cls)} as it is written, without a kernel: {reason}", stacklevel=2)
    return True


def name_of(cls: Any) -> str:
    """The name of the class's forward, or of the function that kernels wrapped in it."""
    function = written_forward(cls)
    return f"{cls.__name__}.forward" if function is cls.forward else function.__name__


def _choose(examine: Callable[[Any], Finding], cls: Any, own: Body) -> Body | None:
    key = examine, cls, cls.forward  # a class may be given another forward
    finding = _findings.get(key)
    if finding is None:
        finding = _findings[key] = _PLACEHOLDER if holds_a_place(cls) else examine(cls)
    if finding is _PLACEHOLDER:
        return own
    if finding.body is None:
        warn_once(cls, finding.why_unknown)
    return finding.body


@torch.compiler.assume_constant_result
def choose_norm(cls: type, own: Body) -> Body | None:
    return _choose(examine_norm, cls, own)


@torch.compiler.assume_constant_result
def choose_rotary(cls: type, own: tuple[Any, ...]) -> tuple[Any, ...] | None:
    body = _choose(examine_rotary, cls, own)
    return _with_default_axis_of(written_forward(cls), own) if body is own else body


@functools.cache
def _with_default_axis_of(function: Callable[..., object], body: tuple[Any, ...]) -> tuple[Any, ...]:
    """A placeholder's callers rely on the `unsqueeze_dim` in its signature."""
    *formula, own_axis = body
    parameter = inspect.signature(function).parameters.get("unsqueeze_dim")
    return *formula, parameter.default if parameter and isinstance(parameter.default, int) else own_axis


@torch.compiler.assume_constant_result
def choose_mlp(cls: type, own: Body) -> Body | None:
    return _choose(examine_mlp, cls, own)


@torch.compiler.assume_constant_result
def may_replace_linear(cls: type) -> bool:
    """Only a placeholder: any other linear layer calls torch's matmul by itself."""
    return _choose(examine_linear, cls, "own") == "own"


@torch.compiler.assume_constant_result
def may_replace_loss(cls: type) -> bool:
    return _choose(examine_loss, cls, "causal") is not None


@torch.compiler.assume_constant_result
def may_replace_activation(cls: type, own: str) -> bool:
    found = _choose(examine_activation, cls, own)
    if found is not None and found != own:
        warn_once(cls, f"it computes {found}, and the layer {own}")
    return found == own
