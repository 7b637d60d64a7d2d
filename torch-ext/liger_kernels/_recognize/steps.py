"""A forward as a straight list of steps, for one module's settings.

Each call and each operator becomes an assignment to a name of its own, in the order in which Python runs them. So the
uses of a value are the uses of its name. A branch on the module's settings is taken. Any other branch, and whatever
else is no plain assignment, stays one step as it was written.
"""

import ast
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from .._runtime.private import submodules_of
from .premises import verdict
from .probe import Function
from .source import exact_tree
from .syntax import (
    as_question,
    gives_self_away,
    is_setting,
    load,
    names_in,
    nodes_in,
    own_attribute,
    own_call,
    statements,
    store,
    variables,
)

# They bind or capture names in ways of their own.
_UNFOLLOWED = (
    *(ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.FunctionDef, ast.AsyncFunctionDef),
    *(ast.ClassDef, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.ExceptHandler, ast.Match, ast.Delete),
)
_READERS_OF_LOCALS = frozenset(("locals", "vars", "dir", "eval", "exec", "super", "f_locals"))


class Steps(NamedTuple):
    body: list[ast.stmt]
    conditions: list[ast.expr]  #: on `self`. The steps are the forward's if these hold, asked in this order


@verdict
def followed_source(function: Function) -> ast.FunctionDef | None:
    """None unless every use of a local variable can be seen in it, and it assigns to nothing of `self`."""
    tree = exact_tree(function)
    if tree is None or function.__code__.co_freevars or function.__code__.co_varnames[:1] != ("self",):
        return None
    for node in nodes_in(tree.body):
        if isinstance(node, _UNFOLLOWED) or (isinstance(node, ast.Name) and node.id in _READERS_OF_LOCALS):
            return None
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store) and "self" in names_in(node):
            return None
        if isinstance(node, ast.Assign) and ast.unparse(node.value) == "self":
            return None
    return tree


class _Reader:
    def __init__(self, function: Function, tree: ast.FunctionDef, module: nn.Module) -> None:
        self.module, self.steps, self.numbers = module, Steps([], []), itertools.count()
        self.locals = function.__code__.co_varnames
        #: For each variable that has a value, that value's name.
        self.values = {node.arg: node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
        #: The names that only some calls give a value. No second variable ever stands for one of them.
        self.unsure: set[str] = set()

    def new_name(self, variable: str = "value") -> str:
        return f"{variable}#{next(self.numbers)}"  # which no name in the source can be

    def renamed(self, tree: ast.AST) -> ast.AST:
        """Changes it in place. A variable without a value gets a name that has none."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in self.locals:
                node.id = self.values.get(node.id) or self.new_name(node.id)
        return tree

    def add(self, step: ast.stmt, place: ast.AST) -> None:
        self.steps.body.append(ast.fix_missing_locations(ast.copy_location(step, place)))

    def named(self, value: ast.expr) -> ast.Name:
        """Computes it now."""
        if isinstance(value, ast.Name) and value.id not in self.unsure and ("#" in value.id or value.id in self.locals):
            return value
        name = self.new_name()
        self.add(ast.Assign([store(name)], value), value)
        return load(name)

    def settings_may_have_changed(self) -> bool:
        """Through one of the module's own methods, or through a function that was given the module."""
        called = set(map(own_call, nodes_in(self.steps.body)))
        return not called <= {None, *submodules_of(self.module)} or any(map(gives_self_away, self.steps.body))

    def outcome(self, test: ast.expr) -> bool | None:
        """None for a test that has to wait for the call."""
        if not is_setting(test) or self.settings_may_have_changed():
            return None
        try:
            holds = bool(as_question([test])(self.module))
        except Exception:  # the forward raises it too, if it gets that far
            return None
        self.steps.conditions.append(test if holds else ast.UnaryOp(ast.Not(), test))
        return holds

    def operands(self, nodes: Sequence[ast.expr]) -> Iterator[ast.expr]:
        """Each as a name, a constant or an attribute. One that comes before a call is read before it."""
        for position, node in enumerate(nodes):
            value = self.flat(node)
            precedes_call = any(isinstance(n, ast.Call) for later in nodes[position + 1 :] for n in ast.walk(later))
            stays = isinstance(value, ast.Constant) or (isinstance(value, ast.Attribute) and not precedes_call)
            yield value if stays else self.named(value)

    def flat(self, node: ast.expr) -> ast.expr:
        """Its last operation, once those before that are steps."""
        match node:
            case ast.IfExp(test, body, other) if (holds := self.outcome(test)) is not None:
                return self.flat(body if holds else other)
            case ast.BinOp(left, _, right):
                node.left, node.right = self.operands((left, right))
            case ast.Tuple(elements) if not any(isinstance(each, ast.Starred) for each in elements):
                node.elts = list(self.operands(elements))
            case ast.Attribute(ast.Call() | ast.BinOp() | ast.Name() as owner) if own_attribute(node) is None:
                node.value = self.named(self.flat(owner))
            case ast.Subscript(ast.Call() as owner):
                node.value = self.named(self.flat(owner))
                self.renamed(node.slice)
            case ast.Call(called, positional, keywords) if not any(isinstance(n, ast.Starred) for n in positional):
                called = self.flat(called)
                node.func = called if isinstance(called, (ast.Name, ast.Attribute)) else self.named(called)
                values = list(self.operands([*positional, *(keyword.value for keyword in keywords)]))
                node.args = values[: len(positional)]
                for keyword, value in zip(keywords, values[len(positional) :], strict=True):
                    keyword.value = value
            case _:
                self.renamed(node)
        return node

    def as_written(self, statement: ast.stmt) -> None:
        """A variable that it may assign to goes on under a new name."""
        for variable in dict.fromkeys(variables(statement, ast.Store)):
            old = self.values.get(variable)
            if old in self.unsure:
                continue
            new = self.values[variable] = self.new_name(variable)
            if old is None:
                self.unsure.add(new)
            else:
                self.add(ast.Assign([store(new)], load(old)), statement)
        self.renamed(statement)
        self.add(statement, statement)

    def read(self, body: Sequence[ast.stmt]) -> bool:
        """Whether it returns."""
        for statement in body:
            match statement:
                case ast.If(test, first, other) if (holds := self.outcome(test)) is not None:
                    if self.read(first if holds else other):
                        return True
                case ast.Return(ast.expr() as value):
                    self.add(ast.Return(self.named(self.flat(value))), statement)
                    return True
                case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                    name = self.named(self.flat(value)).id
                    self.values |= dict.fromkeys(map(ast.unparse, targets), name)
                case ast.Assign([ast.Tuple(elements)], value) if all(isinstance(each, ast.Name) for each in elements):
                    value, assigned = self.flat(value), list(map(ast.unparse, elements))
                    names = list(map(self.new_name, assigned))
                    self.add(ast.Assign([ast.Tuple([store(name) for name in names], ast.Store())], value), statement)
                    self.values |= dict(zip(assigned, names, strict=True))
                case _:
                    self.as_written(statement)
        return False


def steps_of(function: Function, module: nn.Module) -> Steps:
    """For a function that has a `followed_source`."""
    tree = copy.deepcopy(followed_source(function))
    assert tree is not None
    reader = _Reader(function, tree, module)
    reader.read(statements(tree))
    return reader.steps
