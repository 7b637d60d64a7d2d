"""Attention, and the other mixers of tokens, run their own code with a few calls changed to ours."""

import dis
import functools
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._recognize.adapters import is_linear
from ..._recognize.attention_flow import AttentionFlow, Callees, attention_flow, is_editable
from ..._recognize.attention_input import ITSELF, InputFlow, input_flow
from ..._recognize.hooks import MASK_DROPPER, RECORDER
from ..._recognize.latent_keys import makes_latent_keys
from ..._recognize.linears import fusable_projection, has_bias
from ..._recognize.premises import Premises, premises_of, premises_of_copy, verdict
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.rotary import OneTensorFormula
from ..._recognize.source import exact_tree
from ..._recognize.token_mixing import ATTENTION_FUNCTIONS, MASK
from ..._recognize.vision import attends_by_sequence
from ..._runtime import autocast_dtype
from ..._runtime.private import submodules_of
from ...fused.projection import Projection
from ...fused.with_input import WithInput
from ..record import enter, ran_without_op, skipped
from ..stack.attention import AttentionFunctions
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap, facts_of, fusable_facts
from ..wrappers import alias_for, can_redecorate, class_forward, decorators_pass_through, redecorated, with_aliases
from .attention_code import Edits, edited, method_name
from .attention_parts import METHODS, Projected, keys_method
from .causal_conv import (
    CAUSAL_CONV,
    ConvFacts,
    convolution_aliases,
    convolution_facts,
    enter_convolution,
    find_convolution,
    helper_with_layer,
)
from .norms import fusable_norm
from .rotary import takes_norms
from .rotary_calls import (
    Rotary,
    RotaryCaller,
    install_callers,
    install_rotaries,
    install_tail_rotaries,
    known_rotaries,
    rotaries_called,
    rotary_callers,
    unknown_rotaries,
)
from .vision_attention import with_joined_sequences

__all__ = ["AttentionSwap", "FusableQKV", "Projected", "find_attention", "fusable_qkv", "takes_flat_tokens"]

#: In a report: the module ran the code whose linear layers may be fused. Its layer and its adapters say if they were.
LINEAR_LAYERS = "linear layers open to fusion"


class KeyMethod(NamedTuple):
    name: str
    function: Function
    premises: Premises


class AttentionFacts(NamedTuple):
    rotaries: tuple[Rotary, ...]
    rotary_callers: tuple[RotaryCaller, ...]
    key_methods: tuple[KeyMethod, ...]
    edits: Edits | None  #: None where only globals are changed
    takes_flat_tokens: bool  #: whether it finds its attention function in a way that we can come between
    convolution: ConvFacts | None


class FusableQKV(NamedTuple):
    names: tuple[str, ...]
    projection: Projection


@functools.cache
def _asks_for_interface(code: CodeType) -> bool:
    """Whether it uses transformers' table of attention functions, and only as `table.get_interface`."""
    if ATTENTION_FUNCTIONS not in code.co_names:
        return False
    uses = itertools.pairwise(each.argval for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return {after for name, after in uses if name == ATTENTION_FUNCTIONS} == {"get_interface"}


def _key_methods(base: ModuleClass, source: Function) -> tuple[KeyMethod, ...]:
    named = {name: inspect.getattr_static(base, name, None) for name in source.__code__.co_names}
    methods = {name: each for name, each in named.items() if isinstance(each, FunctionType) and makes_latent_keys(each)}
    return tuple(KeyMethod(name, each, premises_of(each)) for name, each in methods.items())


@verdict
def _edits(
    forward: Function, rotaries: tuple[Rotary, ...], key_methods: tuple[KeyMethod, ...], *, fuse: bool, head_norms: bool
) -> Edits | None:
    source = inspect.unwrap(forward)
    tree = exact_tree(source) if fuse or head_norms else None
    if tree is None or not is_editable(tree, source.__globals__):
        return None
    callees = Callees(
        rotaries={name: 1 if isinstance(formula, OneTensorFormula) else 2 for name, formula, _ in rotaries},
        take_norms=[name for name, formula, _ in rotaries if takes_norms(formula)],
        key_methods=[method.name for method in key_methods],
    )
    of_input = input_flow(tree, source.__globals__) if fuse and decorators_pass_through(forward) else None
    return Edits(tree, attention_flow(tree, callees, head_norms=head_norms, others=fuse), of_input, all_parts=fuse)


def _our_source(source: Function, facts: AttentionFacts, *, fuse: bool) -> Function:
    namespace = source.__globals__
    joins_sequences = fuse and facts.takes_flat_tokens and attends_by_sequence(source)
    aliases = install_rotaries(namespace, facts.rotaries) | install_callers(namespace, facts.rotary_callers)
    if facts.takes_flat_tokens:
        aliases[ATTENTION_FUNCTIONS] = alias_for(ATTENTION_FUNCTIONS)
        namespace.setdefault(aliases[ATTENTION_FUNCTIONS], AttentionFunctions(namespace))
    if facts.convolution is not None:
        aliases |= convolution_aliases(source, facts.convolution)
    if facts.edits is not None:
        tail_rotaries = install_tail_rotaries(namespace, facts.rotaries) if facts.edits.flow.tail_turns else {}
        source = edited(source, facts.edits, tail_rotaries)
    return (with_joined_sequences if joins_sequences else with_aliases)(source, aliases)


@dataclass(frozen=True)
class AttentionSwap(Swap[AttentionFacts]):
    saved_as = "rope"
    fuse_projections: bool
    fuse_head_norms: bool
    has_rotary: bool = True  #: without one, it is there for its linear layers
    causal_conv: bool = False

    @property
    def switch(self) -> str:
        return "rope" if self.has_rotary else "fuse_layers"

    def recognize(self, base: ModuleClass) -> AttentionFacts | Left:
        source = inspect.unwrap(base.forward)
        rotaries, callers = (known_rotaries(source), rotary_callers(source)) if self.has_rotary else ((), ())
        if self.has_rotary and not (rotaries or callers):
            return Left(f"{unknown_rotaries(source) or 'what it calls'} is not a known rotation")
        if not can_redecorate(base.forward) or not isinstance(source, FunctionType):
            return Left(HIDDEN_BY_DECORATOR)
        methods = _key_methods(base, source) if self.fuse_projections else ()
        edits = _edits(base.forward, rotaries, methods, fuse=self.fuse_projections, head_norms=self.fuse_head_norms)
        convolution = convolution_facts(base) if self.causal_conv else None
        return AttentionFacts(rotaries, callers, methods, edits, _asks_for_interface(source.__code__), convolution)

    def premises(self, base: ModuleClass) -> Premises:
        return premises_of_copy(base)

    def attributes(self, base: ModuleClass, facts: AttentionFacts) -> dict[str, Function]:
        premises = self.premises(base)
        plain, has_rotary, switch = base.forward, self.has_rotary, self.switch
        convolves, leaves_convolution = facts.convolution is not None, convolution_facts(base) and not self.causal_conv
        redirected = redecorated(plain, _our_source(inspect.unwrap(plain), facts, fuse=self.fuse_projections))

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> object:
            if not premises.hold_for(self):
                skipped(self, switch, OTHER_CALL)
                return base.forward(self, *inputs, **named)
            if convolves and not enter_convolution(self):
                return plain(self, *inputs, **named)
            if leaves_convolution:
                skipped(self, CAUSAL_CONV, f"{CAUSAL_CONV} is off")
            if has_rotary:
                enter(self, "rope", "it did not call a rotary function that we know")
            else:
                ran_without_op(self, LINEAR_LAYERS)
            return redirected(self, *inputs, **named)

        methods = {method.__name__: method for method in METHODS}
        methods |= {method.name: keys_method(*method) for method in facts.key_methods}
        return {"forward": forward, **{method_name(name): method for name, method in methods.items()}}


def _takes_mask(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(class_forward(module)), "__code__", None)
    return code is not None and MASK in code.co_varnames[: code.co_argcount]


def _may_mix_tokens(module: nn.Module, source: Function) -> bool:
    """Attention, or the innermost module that takes the mask, as Mamba's mixer is."""
    if rotaries_called(source) or _asks_for_interface(source.__code__):
        return True
    return _takes_mask(module) and not any(_takes_mask(part) for part in module.modules() if part is not module)


def _fusable_head_norms(module: nn.Module, facts: AttentionFacts) -> list[str]:
    """Their names, if the module has any of them and all that it has are our RMSNorm."""
    parts = submodules_of(module)
    called = dict.fromkeys(facts.edits.flow.head_norms.values() if facts.edits else ())
    names = [name for name in called if parts.get(name) is not None]
    return [] if any(isinstance(fusable_norm(parts[name], torch.float32), str) for name in names) else names


def _projects_its_input(module: nn.Module, facts: AttentionFacts) -> bool:
    names = facts.edits.input.names(module) if facts.edits and facts.edits.input else ()
    return bool(names) and is_linear(submodules_of(module).get(names[0]))


def _note(module: nn.Module, swap: AttentionSwap, facts: AttentionFacts) -> str:
    flow, norms = facts.edits.flow if facts.edits else AttentionFlow(), _fusable_head_norms(module, facts)
    unknown = unknown_rotaries(inspect.unwrap(type(module).forward))
    clauses = {
        LINEAR_LAYERS: not swap.has_rotary,
        f"with {' and '.join(norms)}": norms,
        "with its gate": flow.gates,
        "with latent keys": flow.key_calls,
        f"with {CAUSAL_CONV}": facts.convolution,
        f"but not {unknown}, which is not a known rotation": unknown,
    }
    return ", ".join(clause for clause, holds in clauses.items() if holds)


def find_attention(module: nn.Module, *, fuse: bool, conv: bool = False) -> Found:
    """To be asked after the module's norms have been swapped. With `conv`, it takes a causal convolution along."""
    cls, source = type(module), inspect.unwrap(type(module).forward)
    if not isinstance(source, FunctionType) or not _may_mix_tokens(module, source):
        return None
    swap = AttentionSwap(fuse_projections=fuse, fuse_head_norms=fuse, causal_conv=conv and bool(convolution_facts(cls)))
    facts = swap.recognize(cls)
    if isinstance(facts, Left):
        left = facts if rotaries_called(source) else None
        swap = replace(swap, has_rotary=False)
        needs_other_swap = conv and not swap.causal_conv and find_convolution(module) is not None
        facts = swap.recognize(cls)
        if isinstance(facts, Left) or needs_other_swap or not _projects_its_input(module, facts):
            return left
    return replace(swap, fuse_head_norms=bool(_fusable_head_norms(module, facts)), note=_note(module, swap, facts))


def takes_flat_tokens(module: nn.Module) -> bool:
    facts = facts_of(module, AttentionSwap)
    return facts is not None and facts.takes_flat_tokens


def _why_not_first(module: nn.Module, flow: InputFlow, names: Sequence[str], projection: Projection) -> str | None:
    """Why the projections cannot come before what the forward does to its input first, or asks it."""
    if flow.maskings:
        namespace = inspect.unwrap(type(module).forward).__globals__
        for name, function, premises in flow.maskings.values():
            if namespace.get(name) is not function or not premises.hold():
                return f"{name} has been replaced"
        if has_bias(projection):
            return "attention masks its input before linear layers with biases"
    if flow.reads_dtype or ITSELF in names:
        device = submodules_of(module)[names[0]].weight.device
        if autocast_dtype(device) is not None:
            return "under autocast, attention would see its input in another dtype"
    return None


def fusable_qkv(module: nn.Module) -> FusableQKV | str:
    """The linear layers that a call would now apply to its input, or why it would not take a `Projected`."""
    facts = fusable_facts(module, AttentionSwap, harmless_hooks=(RECORDER, MASK_DROPPER))
    if isinstance(facts, str):
        return f"attention {facts}"
    if facts.convolution is not None and (obstacle := helper_with_layer(module)):
        return obstacle
    flow = facts.edits.input if facts.edits else None
    names = flow.names(module) if flow else ()
    if flow is None or not names or names[0] == ITSELF:
        return "attention does more with its input than project it"
    needs_input = names[-1] == ITSELF
    projection = fusable_projection(module, names[:-1] if needs_input else names)
    if isinstance(projection, str):
        return projection
    obstacle = _why_not_first(module, flow, names, projection)
    return obstacle or FusableQKV(names, WithInput(projection, len(names) - 1) if needs_input else projection)
