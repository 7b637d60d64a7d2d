"""A model's own methods, with calls of ours in the places where they would make the host wait for the device."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._recognize.premises import premises_of_copy
from .._recognize.probe import Function, ModuleClass
from .._recognize.source import exact_tree, with_body
from .._recognize.syntax import load, names_in
from .._recognize.vision import GRID_POSITIONS, SCATTER, is_tower
from .merging import index_for, merged
from .positions import grid_positions
from .subclass import View
from .wrappers import can_redecorate, redecorated


def _for_any_self(function: Function) -> Function:
    """A forward may run on a view, but `last_step` knows the module."""

    def call(model: nn.Module | View, /, *inputs: object, **named: object) -> object:
        while isinstance(model, View):
            model = model._viewed
        return function(model, *inputs, **named)

    return call


def _name_of(function: Function) -> str:
    return f"_liger_{function.__name__}"


_OURS = {_name_of(function): _for_any_self(function) for function in (merged, index_for, grid_positions)}


class _Editor(ast.NodeTransformer):
    """Each of our functions looks at its arguments, and does what the code did unless they fit."""

    def __init__(self, *, in_tower: bool) -> None:
        self.in_tower, self.has_edited = in_tower, False

    def call(self, function: Function, place: ast.AST, *arguments: ast.expr) -> ast.Call:
        self.has_edited = True
        return ast.copy_location(ast.Call(load(_name_of(function)), [load("self"), *arguments], []), place)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if any(isinstance(each, ast.Starred) for each in node.args):
            return node
        match node:
            case ast.Call(ast.Attribute(embeddings, name), [mask, features], []) if name == SCATTER:
                return self.call(merged, node, embeddings, mask, features)
            case ast.Call(ast.Name(name), [_, *_]) if name == GRID_POSITIONS and self.in_tower:
                call = self.call(grid_positions, node, node.func, *node.args)
                call.keywords = node.keywords
                return call
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Subscript(ast.Name(rows), ast.Tuple([ast.Name() as index, *rest]) as indices, ast.Load()):
                if self.in_tower and all(isinstance(each, ast.Slice) for each in rest):
                    indices.elts[0] = self.call(index_for, index, load(rows), index)
        return node


def _edited(source: Function, *, in_tower: bool) -> Function | None:
    is_concerned = inspect.isfunction(source) and (in_tower or SCATTER in source.__code__.co_names)
    tree = exact_tree(source) if is_concerned else None
    if tree is None or [each.arg for each in tree.args.args[:1]] != ["self"] or "locals" in names_in(tree):
        return None
    editor = _Editor(in_tower=in_tower)
    body = list(map(editor.visit, copy.deepcopy(tree.body)))
    return with_body(source, body, _OURS) if editor.has_edited else None


class OwnCode:
    """One method of a class. Under torch.compile, and once the method has changed, it is the class's own."""

    def __init__(self, base: ModuleClass, name: str = "forward", *, edit: bool) -> None:
        self._owner, self._name = base, name
        plain = getattr(base, name)
        self._source = inspect.unwrap(plain)
        self._edited = _edited(self._source, in_tower=is_tower(base)) if edit and can_redecorate(plain) else None
        self._decorated = self._edited and redecorated(plain, self._edited)
        self._holds: Callable[[], bool] | None = premises_of_copy(base, name).hold if self._edited else None

    def is_edited(self) -> bool:
        return not torch.compiler.is_compiling() and self._holds is not None and self._holds()

    def method(self) -> Function:
        """With its decorators."""
        return self._decorated if self._decorated and self.is_edited() else getattr(self._owner, self._name)

    def source(self) -> Function:
        """Without them."""
        return self._edited if self._edited and self.is_edited() else self._source


def _following(code: OwnCode, plain: Function) -> Function:
    @functools.wraps(plain)
    def method(self: nn.Module, /, *inputs: Any, **named: Any) -> Any:
        return code.method()(self, *inputs, **named)

    return method


def edited_methods(base: ModuleClass) -> dict[str, Function]:
    """For a subclass: those that the forward names, if they have such a place."""
    code = getattr(inspect.unwrap(base.forward), "__code__", None)
    names = [name for name in (code.co_names if code else ()) if name != "forward"]
    methods = [name for name in names if inspect.isfunction(inspect.getattr_static(base, name, None))]
    codes = {name: OwnCode(base, name, edit=True) for name in methods}
    return {name: _following(code, getattr(base, name)) for name, code in codes.items() if code.is_edited()}
