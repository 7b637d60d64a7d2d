"""Attention's own source, with calls of `attention_parts` in the places that its two flows name."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._recognize.attention_flow import AttentionFlow
from ..._recognize.attention_input import InputFlow
from ..._recognize.probe import Function
from ..._recognize.source import with_body
from ..._recognize.syntax import load, part_call
from . import attention_parts as parts


class Edits(NamedTuple):
    tree: ast.FunctionDef
    flow: AttentionFlow
    input: InputFlow | None  #: None if the forward takes no `Projected`
    all_parts: bool  #: whether every call of a part goes through us, so that its adapters can be fused


def method_name(name: str) -> str:
    """Of one of our functions as a method of the module, or of ours in place of one of its methods."""
    return f"_liger_{name}"


def _call(method: Function | str, *arguments: ast.expr, **named: ast.expr) -> ast.Call:
    name = method_name(method if isinstance(method, str) else method.__name__)
    keywords = [ast.keyword(keyword, value) for keyword, value in named.items()]
    return ast.Call(ast.Attribute(load("self"), name, ast.Load()), list(arguments), keywords)


class _Editor:
    """Builds a new tree, since the flows know their nodes by identity."""

    def __init__(self, edits: Edits, tail_rotaries: Mapping[str, str]) -> None:
        self.flow, self.input, self.all_parts = edits.flow, edits.input or InputFlow(), edits.all_parts
        self.tail_rotaries = tail_rotaries

    def __call__(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self, node))
        if not isinstance(node, ast.AST):
            return node
        new: Any = self.replaced(node) or type(node)(**{name: self(value) for name, value in ast.iter_fields(node)})
        ast.copy_location(new, node)
        if node in self.input.other_uses:
            new = ast.copy_location(_call(parts.input_itself, new), node)
        return ast.copy_location(_call(parts.as_tensor, new), node) if node in self.flow.settled else new

    def part_method(self, node: ast.AST) -> Function | None:
        if node in self.flow.head_norms:
            return parts.head_norm
        if node in self.flow.latent_norms:
            return parts.latent_norm
        return parts.apply_part if self.all_parts else None

    def replaced(self, node: Any) -> Any:
        flow, call = self.flow, part_call(node)
        if call and (method := self.part_method(node)):
            return _call(method, ast.Constant(call.name), self(call.argument))
        if node in self.input.maskings:
            return _call(parts.masked, self(node.func), *self(node.args))
        if gate := flow.gates.get(node):  # keywords are evaluated in the order in which they are written
            if gate.gate_is_first:
                return _call(parts.times_gate, gate=self(gate.gate), x=self(gate.x))
            return _call(parts.times_gate, x=self(gate.x), gate=self(gate.gate))
        if node in flow.reshapes:
            return _call(parts.reshaped_gate, self(node.func.value), *self(node.args))
        if split := flow.splits.get(node):
            return _call(parts.split_channels, self(split.whole), self(split.sizes))
        if node in flow.tail_turns:
            return ast.Call(load(self.tail_rotaries[node.func.id]), self(node.args), self(node.keywords))
        if node in flow.joins:
            return _call(parts.join_channels, *self(node.args[0].elts))
        if node in flow.cuts:
            return _call(parts.cut, self(node.args[0]), self(node.args[1].elts[0]), self(node.keywords[0].value))
        if node in flow.concatenations:
            return _call(parts.concatenated, self(node.args[0]), self(node.keywords[0].value))
        if node in flow.key_calls:
            return _call(node.func.attr, *self(node.args))
        return None


def edited(function: Function, edits: Edits, tail_rotaries: Mapping[str, str]) -> Function:
    """A copy of the forward with these edits. `tail_rotaries` has the global for each rotary's `tail_replacement`."""
    return with_body(function, _Editor(edits, tail_rotaries)(edits.tree.body))
