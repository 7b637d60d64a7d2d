"""Reading from a forward's source how values pass between the module's parts. Unreadable source means no fusion."""

import ast
import functools
import inspect
import textwrap
from typing import NamedTuple

from .probe import Function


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


def part_call(node: ast.AST) -> PartCall | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
            return PartCall(name, argument)
    return None
