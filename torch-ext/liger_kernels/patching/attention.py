"""Attention runs its own code with a few names changed: the rotary function's, and those of the parts that we fuse."""

import dis
import functools
import inspect
import re
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._hooks import parameters_of
from ..ops.sublayers import Linears
from . import flow
from .blocks import rms_of
from .record import enter, ran, skipped
from .rotary import NORMED_ROPE, Unnormed, form_of, replacement, takes_norms
from .swap import OTHER_CALL, Forward, Left, Swap, alias_for, constants_of, copied, redecorated

_ROTARY_NAME = re.compile(r"apply_\w*(rotary|rope)")
# These modules hook and decorate attention, and never look at its input.
_RECORDER, _DECORATORS = "transformers.utils.output_capturing", ("transformers.utils.deprecation", "kernels.")


class Projected(NamedTuple):
    """Attention's input once the layer has applied the projections to it. `flow` knows all its uses."""

    shape: torch.Size
    outputs: dict[str, Tensor]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]


def _projection(name: str) -> Forward:
    return lambda self, x: x.outputs.pop(name) if isinstance(x, Projected) else getattr(self, name)(x)


def _head_norm(name: str) -> Forward:
    def method(self: Any, x: Tensor) -> Any:
        module = self._modules.get(name)
        rms = rms_of(module, x.dtype, x.shape[-1]) if x.dim() > 2 else "has an input without heads"
        if isinstance(rms, str) or rms[0] is None:
            skipped(self, NORMED_ROPE, f"{name} {rms if isinstance(rms, str) else 'has no weight'}")
            return getattr(self, name)(x)
        ran(module, "rms_norm", x, rms[0])
        return Unnormed(x, rms)

    return method


def _attention_forward(base: Any, rotaries: Sequence[str], projections: Sequence[str], norms: Sequence[str]) -> Forward:
    """The rotaries' aliases join the model's own globals, so that the forward still sees what others change there."""
    plain = base.forward
    source = inspect.unwrap(plain)
    aliases = {name: alias_for(f"{name}_{id(source.__globals__[name]):x}") for name in rotaries}
    for name, alias in aliases.items():
        source.__globals__.setdefault(alias, replacement(source.__globals__, name))
    aliases |= {name: f"_liger_{name}" for name in (*projections, *norms)}
    renamed = tuple(aliases.get(name, name) for name in source.__code__.co_names)
    redirected = redecorated(plain, copied(source, source.__code__.replace(co_names=renamed), source.__closure__))

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if base.forward is not plain:
            skipped(self, "rope", OTHER_CALL)
            return base.forward(self, *inputs, **named)
        enter(self, "rope", "it did not call a rotary function that we know")
        return redirected(self, *inputs, **named)

    methods = {aliases[name]: _projection(name) for name in projections}
    vars(forward)["methods"] = methods | {aliases[name]: _head_norm(name) for name in norms}
    return forward


def projections_of(module: nn.Module) -> tuple[Sequence[str], Linears] | str:
    """The names and the parameters of attention's first linear layers, or why it would not take a `Projected`."""
    constants = constants_of(module, _attention_forward, _RECORDER)
    if isinstance(constants, str):
        return f"attention {constants}"
    _, names, _ = constants
    linears = parameters_of(module, names) if names else "attention does more with its input than project it"
    return linears if isinstance(linears, str) else (names, linears)


@functools.cache
def _rotary_names(code: Any) -> list[str]:
    """Those that the code uses as globals and in no other way."""
    uses = [(each.argval, each.opname) for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    names = filter(_ROTARY_NAME.search, code.co_names)
    return [name for name in names if {use for used, use in uses if used == name} == {"LOAD_GLOBAL"}]


def attention_swap(module: nn.Module, fuse: bool) -> Swap | Left | None:
    """To be asked after the module's norms have been swapped."""
    forward: Any = type(module).forward
    source = inspect.unwrap(forward)
    names = _rotary_names(source.__code__) if isinstance(source, FunctionType) else []
    if not names:
        return None
    forms = {name: form for name in names if (form := form_of(source.__globals__.get(name)))}
    unknown = " and ".join(name for name in names if name not in forms)
    if not forms:
        return Left(f"{unknown} is not a known rotation")
    if redecorated(forward, source) is None:
        return Left("a decorator hides its forward")

    while forward is not source and forward.__globals__["__name__"].startswith(_DECORATORS):
        forward = forward.__wrapped__
    projections = flow.projections(source) if fuse and forward is source else ()
    norms = flow.head_norms(source, names[0]) if fuse and takes_norms(forms.get(names[0])) else ()
    found = [rms_of(module._modules.get(name), torch.float32) for name in norms]
    if any(isinstance(rms, str) or rms[0] is None for rms in found):
        norms = ()
    notes = [f"with {' and '.join(norms)}"] if norms else []
    notes += [f"but not {unknown}, which is not a known rotation"] if unknown else []
    return Swap("rope", _attention_forward, (tuple(forms), projections, norms), ", ".join(notes))
