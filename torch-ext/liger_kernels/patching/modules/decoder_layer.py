"""A layer runs its own code, taken apart into steps, with a fusion in the place of some that follow each other."""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._recognize.activations import activation_of
from ..._recognize.adapters import is_adapted
from ..._recognize.checkpoints import output_is_unread
from ..._recognize.layer_flow import FusedStep, Part, with_fusions
from ..._recognize.premises import Premises, premises_of_copy
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.source import with_body
from ..._recognize.steps import followed_source, steps_of
from ..._recognize.syntax import as_question, gives_self_away, load, own_attribute, own_call, store, variables
from ..._runtime.private import submodules_of
from ..record import skipped
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap, View, fusable_facts, plain_class, swap_of
from ..wrappers import can_redecorate, decorators_pass_through, redecorated
from .layer_fusions import function_for, name_now
from .mlps import MlpSwap, is_gated_mlp
from .norms import LayerNormSwap, RmsNormSwap, is_norm

_NOTHING_TO_FUSE = "none of its norms is our kernel, without a hook, and next to an addition, a projection or an MLP"


def _parts_of(layer: nn.Module) -> dict[str, Part]:
    modules = {name: module for name, module in submodules_of(layer).items() if module is not None}
    has_glu = any(map(is_gated_mlp, modules.values()))  # else that switch may be off

    def described(module: nn.Module) -> Part:
        if is_norm(module):
            return Part("torch's LayerNorm" if isinstance(swap_of(module), LayerNormSwap) else "norm")
        if is_gated_mlp(module):
            return Part("mlp")
        if has_glu and activation_of(module):
            return Part("activation")
        if swap_of(module) is None:  # it is never given anything but a tensor
            return Part("other")
        _, first, *_ = *inspect.signature(type(module).forward).parameters, "", ""
        return Part("other", input_name=first)

    return {name: described(module) for name, module in modules.items()}


def _releasing(steps: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Each value is dropped after its last use. The source drops one by giving its variable another."""
    last_use = {name: step for step in steps for name in (*variables(step), *variables(step, ast.Store)) if "#" in name}
    for step in steps:
        yield step
        done: list[ast.expr] = [store(name) for name, last in last_use.items() if last is step]
        if done and not isinstance(step, ast.Return):
            yield ast.copy_location(ast.Assign(done, ast.Constant(None)), step)


class _Variant(NamedTuple):
    """The forward for the layers with parts of certain classes, and with certain settings."""

    has_settings: Callable[[nn.Module], object]
    forward: Function | None  #: None if nothing is fused


def _variant(source: Function, layer: nn.Module, is_unread: Callable[[nn.Module], bool]) -> _Variant:
    steps = steps_of(source, layer)
    body: list[ast.stmt] = []
    fusions: dict[str, Function] = {}
    for step in with_fusions(steps.body, _parts_of(layer)):
        if not isinstance(step, FusedStep):
            body.append(step)
            continue
        fusions[name := f"fusion {len(fusions)}"] = function_for(step.fusion, is_unread)
        inputs: list[ast.expr] = [load(value) if value else ast.Constant(None) for value in ("self", *step.inputs)]
        outputs: list[ast.expr] = [store(value) for value in step.outputs]
        target = ast.Tuple(outputs, ast.Store()) if len(outputs) > 1 else outputs[0]
        body.append(ast.copy_location(ast.Assign([target], ast.Call(load(name), inputs, [])), step.replaced[-1]))
    forward = with_body(source, list(_releasing(body)), fusions) if fusions else None
    return _Variant(as_question(steps.conditions), forward)


def _for_compiler(module: nn.Module) -> Function:
    """The module's plain forward if it is our RMSNorm or gated MLP and may be fused, and else the module."""
    if isinstance(fusable_facts(module, RmsNormSwap), str) and isinstance(fusable_facts(module, MlpSwap), str):
        return module
    return partial(plain_class(module).forward, module)


class LayerFacts(NamedTuple):
    only_called: tuple[str, ...]  #: the attributes for which any function can stand in


@dataclass(frozen=True)
class LayerSwap(Swap[LayerFacts]):
    saved_as = "fuse_layers"

    def recognize(self, base: ModuleClass) -> LayerFacts | Left:
        tree = followed_source(inspect.unwrap(base.forward))
        if tree is None:
            return Left("its forward has no source, or one in which values cannot be followed")
        if not can_redecorate(base.forward):
            return Left(HIDDEN_BY_DECORATOR)
        uses = Counter(map(own_attribute, ast.walk(tree)))
        calls = Counter(map(own_call, ast.walk(tree)))
        only_called = tuple(name for name in calls if name is not None and calls[name] == uses[name])
        return LayerFacts(() if gives_self_away(tree) else only_called)

    def premises(self, base: ModuleClass) -> Premises:
        return premises_of_copy(base)

    def attributes(self, base: ModuleClass, facts: LayerFacts) -> dict[str, Function]:
        premises = self.premises(base)
        plain, source = base.forward, inspect.unwrap(base.forward)
        passes_output_on = decorators_pass_through(plain)
        #: By the names and the classes of a layer's parts.
        variants: dict[tuple[object, ...], list[_Variant]] = {}

        def is_unread(self: nn.Module) -> bool:
            return passes_output_on and output_is_unread(self, forward)

        def layer(self: nn.Module, *inputs: Any, **named: Any) -> object:
            parts = submodules_of(self)
            if torch.compiler.is_compiling():  # it joins norms, activations and additions, but not across our ops
                replaced = {name: _for_compiler(parts[name]) for name in facts.only_called if name in parts}
                return source(View(self, replaced) if replaced else self, *inputs, **named)
            known = variants.setdefault((*parts, *map(type, parts.values())), [])
            for variant in known:
                if variant.has_settings(self):
                    break
            else:
                known.append(variant := _variant(source, self, is_unread))
            if variant.forward is None:
                skipped(self, "fuse_layers", _NOTHING_TO_FUSE)
            return (variant.forward or source)(self, *inputs, **named)

        decorated = redecorated(plain, layer)

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> object:
            if not premises.hold_for(self):
                skipped(self, "fuse_layers", OTHER_CALL)
                return base.forward(self, *inputs, **named)
            return decorated(self, *inputs, **named)

        return {"forward": forward}


def _is_known_as_layer(module: nn.Module) -> bool:
    return not {"input_layernorm", "post_attention_layernorm", "norm1"}.isdisjoint(submodules_of(module))


def _may_be_layer(module: nn.Module) -> bool:
    """Whether it has one of our norms, and a block such as attention or an MLP."""
    parts = [part for part in submodules_of(module).values() if part is not None]
    return any(map(is_norm, parts)) and any(submodules_of(part) and not is_adapted(part) for part in parts)


def find_layer(module: nn.Module) -> Found:
    """To be asked after the module's parts have been swapped. The report names only known layers as left."""
    left: Found = None
    if _may_be_layer(module):
        facts = LayerSwap().recognize(type(module))
        if isinstance(facts, Left):
            left = facts
        else:
            steps = steps_of(inspect.unwrap(type(module).forward), module)
            fused = [step for step in with_fusions(steps.body, _parts_of(module)) if isinstance(step, FusedStep)]
            if names := dict.fromkeys(filter(None, (name_now(step, module) for step in fused))):
                return LayerSwap(note=", ".join(names))
    return (left or Left(_NOTHING_TO_FUSE)) if _is_known_as_layer(module) else None
