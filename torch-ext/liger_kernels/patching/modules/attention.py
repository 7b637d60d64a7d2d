"""Attention runs its own code with a few names changed: the rotary function's, and those of the parts that we fuse."""

import dis
import functools
import inspect
import itertools
import re
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._recognize import attention_flow
from ..._recognize.adapters import is_adapted
from ..._recognize.hooks import RECORDER
from ..._recognize.linears import fusable_projection
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.rotary import RotaryFormula, rotary_formula
from ..._recognize.token_mixing import ATTENTION_FUNCTIONS
from ..._recognize.vision import attends_by_sequence
from ..._runtime.private import submodules_of
from ...fused.projection import Projection
from ..record import LORA, enter, ran, skipped
from ..stack.attention import AttentionFunctions
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap, facts_of, fusable_facts
from ..wrappers import alias_for, can_redecorate, decorators_pass_through, redecorated, with_aliases
from .norms import fusable_norm
from .rotary import NORMED_ROPE, PendingNorm, replacement, takes_norms
from .vision_attention import with_joined_sequences

_ROTARY_NAME = re.compile(r"apply_\w*(rotary|rope)")


class Projected(NamedTuple):
    """Attention's input once the layer has applied the projections to it.

    `attention_flow.projections` has seen that it has no other use.
    """

    shape: torch.Size
    outputs: dict[str, Tensor]

    def size(self, axis: int | None = None) -> torch.Size | int:
        return self.shape if axis is None else self.shape[axis]


class Rotary(NamedTuple):
    name: str  #: among the globals of the model's file
    formula: RotaryFormula


class AttentionFacts(NamedTuple):
    rotaries: tuple[Rotary, ...]
    projections: tuple[str, ...]  #: the parts that a layer may apply in its stead
    head_norms: tuple[str, ...]  #: the parts that join the rotation
    other_parts: tuple[str, ...]  #: those that it only applies to one tensor, such as its output layer
    takes_flat_tokens: bool  #: whether it finds its attention function in a way that we can come between


class FusableQKV(NamedTuple):
    names: tuple[str, ...]
    projection: Projection


def _projection_method(name: str) -> Function:
    def method(self: nn.Module, x: Tensor | Projected) -> Tensor:
        if isinstance(x, Projected):
            return x.outputs.pop(name)
        part = submodules_of(self).get(name)
        if part is None or type(part) is nn.Linear or not is_adapted(part):
            return (getattr(self, name) if part is None else part)(x)
        projection = fusable_projection(self, (name,))
        if isinstance(projection, str):
            skipped(part, LORA, projection)
            return part(x)
        ran(part, LORA, x)
        (output,) = projection.forward(x)
        return output

    return method


def _head_norm_method(name: str) -> Function:
    def method(self: nn.Module, x: Tensor) -> Tensor | PendingNorm:
        module: Any = submodules_of(self).get(name)
        rms = fusable_norm(module, x.dtype, x.shape[-1]) if x.dim() > 2 else "has an input without heads"
        if isinstance(rms, str) or rms.weight is None:
            skipped(self, NORMED_ROPE, f"{name} {rms if isinstance(rms, str) else 'has no weight'}")
            return getattr(self, name)(x)
        ran(module, "rms_norm", x, rms.weight)
        return PendingNorm(x, rms.weight, rms.options)

    return method


@functools.cache
def _rotary_names(code: CodeType) -> list[str]:
    """Those that the code uses as globals and in no other way."""
    uses = [(each.argval, each.opname) for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    names = filter(_ROTARY_NAME.search, code.co_names)
    return [name for name in names if {use for used, use in uses if used == name} == {"LOAD_GLOBAL"}]


def _rotaries_called(forward: Function) -> dict[str, RotaryFormula | None]:
    source = inspect.unwrap(forward)
    names = _rotary_names(source.__code__) if isinstance(source, FunctionType) else []
    return {name: rotary_formula(source.__globals__.get(name)) for name in names}


def _asks_for_interface(code: CodeType) -> bool:
    """Whether it uses transformers' table of attention functions, and only as `table.get_interface`."""
    uses = itertools.pairwise(each.argval for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return {after for name, after in uses if name == ATTENTION_FUNCTIONS} == {"get_interface"}


def _unknown(rotaries: dict[str, RotaryFormula | None]) -> str:
    return " and ".join(name for name, formula in rotaries.items() if formula is None)


@dataclass(frozen=True)
class AttentionSwap(Swap[AttentionFacts]):
    saved_as = "rope"
    fuse_projections: bool
    fuse_head_norms: bool

    def recognize(self, base: ModuleClass) -> AttentionFacts | Left:
        called, source = _rotaries_called(base.forward), inspect.unwrap(base.forward)
        rotaries = tuple(Rotary(name, formula) for name, formula in called.items() if formula is not None)
        if not rotaries:
            return Left(f"{_unknown(called) or 'what it calls'} is not a known rotation")
        if not can_redecorate(base.forward):
            return Left(HIDDEN_BY_DECORATOR)
        fuses_projections = self.fuse_projections and decorators_pass_through(base.forward)
        first_name, first_formula = next(iter(called.items()))
        fuses_norms = self.fuse_head_norms and first_formula is not None and takes_norms(first_formula)
        projections = attention_flow.projections(source) if fuses_projections else ()
        head_norms = tuple(attention_flow.head_norms(source, first_name) or ()) if fuses_norms else ()
        applied = attention_flow.applied_parts(source) if self.fuse_projections else ()
        others = tuple(name for name in applied if name not in (*projections, *head_norms))
        return AttentionFacts(rotaries, projections, head_norms, others, _asks_for_interface(source.__code__))

    def attributes(self, base: ModuleClass, facts: AttentionFacts) -> dict[str, Function]:
        """The rotaries' aliases join the model's own globals, so the forward still sees what others change there."""
        plain, source = base.forward, inspect.unwrap(base.forward)
        namespace, aliases = source.__globals__, {}
        for name, formula in facts.rotaries:
            aliases[name] = alias_for(f"{name}_{id(namespace[name]):x}")
            namespace.setdefault(aliases[name], replacement(namespace, name, formula))
        if facts.takes_flat_tokens:
            aliases[ATTENTION_FUNCTIONS] = alias_for(ATTENTION_FUNCTIONS)
            namespace.setdefault(aliases[ATTENTION_FUNCTIONS], AttentionFunctions(namespace))
        aliases |= {name: f"_liger_{name}" for name in (*facts.projections, *facts.head_norms, *facts.other_parts)}
        joins_sequences = self.fuse_projections and facts.takes_flat_tokens and attends_by_sequence(source)
        redirected = redecorated(plain, (with_joined_sequences if joins_sequences else with_aliases)(source, aliases))

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> object:
            if base.forward is not plain:
                skipped(self, "rope", OTHER_CALL)
                return base.forward(self, *inputs, **named)
            enter(self, "rope", "it did not call a rotary function that we know")
            return redirected(self, *inputs, **named)

        methods = {aliases[name]: _projection_method(name) for name in (*facts.projections, *facts.other_parts)}
        methods |= {aliases[name]: _head_norm_method(name) for name in facts.head_norms}
        return {"forward": forward, **methods}


def _is_weighted_norm(module: Any) -> bool:
    rms = fusable_norm(module, torch.float32)
    return not isinstance(rms, str) and rms.weight is not None


def find_attention(module: nn.Module, *, fuse: bool) -> Found:
    """To be asked after the module's norms have been swapped."""
    called = _rotaries_called(type(module).forward)
    if not called:
        return None
    facts = AttentionSwap(fuse_projections=fuse, fuse_head_norms=fuse).recognize(type(module))
    if isinstance(facts, Left):
        return facts
    norms = [submodules_of(module).get(name) for name in facts.head_norms]
    fuses_norms = bool(norms) and all(map(_is_weighted_norm, norms))
    notes = [f"with {' and '.join(facts.head_norms)}"] if fuses_norms else []
    notes += [f"but not {unknown}, which is not a known rotation"] if (unknown := _unknown(called)) else []
    return AttentionSwap(fuse_projections=fuse, fuse_head_norms=fuses_norms, note=", ".join(notes))


def takes_flat_tokens(module: nn.Module) -> bool:
    facts = facts_of(module, AttentionSwap)
    return facts is not None and facts.takes_flat_tokens


def fusable_qkv(module: nn.Module) -> FusableQKV | str:
    """Attention's first linear layers, or why it would not take a `Projected`."""
    facts = fusable_facts(module, AttentionSwap, harmless_hooks=RECORDER)
    if isinstance(facts, str):
        return f"attention {facts}"
    if not facts.projections:
        return "attention does more with its input than project it"
    projection = fusable_projection(module, facts.projections)
    return projection if isinstance(projection, str) else FusableQKV(facts.projections, projection)
