"""Reading from a forward's source how values pass between the module's parts. Unreadable source means no fusion."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from .probe import Function

# Expressions that may skip or repeat a part of themselves, or bind a name.
_INDIRECT = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.NamedExpr, ast.comprehension)


class PartCall(NamedTuple):
    """`self.name(argument)`"""

    name: str
    argument: ast.expr


def names_in(tree: ast.AST) -> list[str]:
    """Of variables and of attributes, once for each use."""
    nodes = ast.walk(tree)
    return [n.id if isinstance(n, ast.Name) else n.attr for n in nodes if isinstance(n, (ast.Name, ast.Attribute))]


@functools.cache
def source_tree(function: Function) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, TypeError):
        return None
    is_current = set(names_in(tree)).issuperset(function.__code__.co_names)  # the file may have changed since import
    return tree if is_current and isinstance(tree, ast.FunctionDef) and len(tree.args.args) > 1 else None


def attributes(function: Function) -> set[str]:
    """The names in every `self.name`."""
    nodes = ast.walk(tree) if (tree := source_tree(function)) else ()
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}


def statements(tree: ast.FunctionDef) -> list[ast.stmt]:
    return tree.body if ast.get_docstring(tree) is None else tree.body[1:]


def opening_assignments(tree: ast.FunctionDef) -> Iterator[ast.Assign]:
    """The assignments that run first, whatever the input."""
    for statement in statements(tree):
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return
        if any(isinstance(node, _INDIRECT) for node in ast.walk(statement)):
            return
        yield statement


class Values(ast.NodeTransformer):
    """What each variable holds, as an expression of the parameters. One value is always the same node."""

    def __init__(self) -> None:
        self.of: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.of.setdefault(node.id, node)

    def read(self, expression: ast.expr) -> ast.expr:
        return self.visit(ast.parse(ast.unparse(expression), mode="eval").body)  # a copy: the visit changes it

    def assign(self, statement: ast.Assign) -> bool:
        """False for a target that is more than a name or a tuple of names."""
        value, (target,) = self.read(statement.value), statement.targets
        if isinstance(target, ast.Name):
            self.of[target.id] = value
            return True
        elements = target.elts if isinstance(target, ast.Tuple) else []
        names = [element.id for element in elements if isinstance(element, ast.Name)]
        if not names or len(names) < len(elements):
            return False
        self.of |= {name: ast.Subscript(value, ast.Constant(i)) for i, name in enumerate(names)}
        return True


def part_call(node: ast.AST) -> PartCall | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
            return PartCall(name, argument)
    return None


def returned_value(tree: ast.FunctionDef) -> ast.expr | None:
    """For a function that is only assignments and a return."""
    opening, values = list(opening_assignments(tree)), Values()
    match statements(tree)[len(opening) :]:
        case [ast.Return(ast.expr() as result)] if all(map(values.assign, opening)):
            return values.read(result)
    return None
