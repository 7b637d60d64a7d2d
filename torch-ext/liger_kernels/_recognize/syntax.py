"""Small questions about a piece of a syntax tree, which every reader of source shares."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from .probe import Function


class PartCall(NamedTuple):
    """`self.name(argument)`"""

    name: str
    argument: ast.expr


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def statements(tree: ast.FunctionDef) -> list[ast.stmt]:
    """Without the docstring."""
    return tree.body if ast.get_docstring(tree) is None else tree.body[1:]


def nodes_in(body: Sequence[ast.stmt]) -> list[ast.AST]:
    return [node for statement in body for node in ast.walk(statement)]


def parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def place_of(node: ast.expr | ast.stmt) -> tuple[int, int]:
    """Its line and its column."""
    return node.lineno, node.col_offset


def quoted(node: ast.AST) -> str:
    """For a report."""
    line, _, _ = ast.unparse(node).partition("\n")
    return f"`{line if len(line) <= 60 else line[:57] + '...'}`"


def names_in(tree: ast.AST) -> list[str]:
    """Of variables and of attributes, once for each use."""
    nodes = ast.walk(tree)
    return [n.id if isinstance(n, ast.Name) else n.attr for n in nodes if isinstance(n, (ast.Name, ast.Attribute))]


def variables(tree: ast.AST, context: type[ast.expr_context] = ast.Load) -> list[str]:
    """Those that it reads, or with `ast.Store` assigns to, once for each time."""
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def binds(tree: ast.AST, name: str) -> bool:
    """Whether it assigns to that variable, deletes it, or has a parameter that hides it."""
    is_hidden = any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(tree))
    return is_hidden or name in variables(tree, ast.Store) or name in variables(tree, ast.Del)


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if len(call.args) > position:
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def own_attribute(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def own_call(node: ast.AST) -> str | None:
    """The name in `self.name(...)`."""
    return own_attribute(node.func) if isinstance(node, ast.Call) else None


def part_call(node: ast.AST) -> PartCall | None:
    match node:
        case ast.Call(called, [given], []) if (name := own_attribute(called)) and not isinstance(given, ast.Starred):
            return PartCall(name, given)
    return None


def gives_self_away(tree: ast.AST) -> bool:
    """Whether it uses `self` for more than its attributes."""
    return variables(tree).count("self") > sum(own_attribute(node) is not None for node in ast.walk(tree))


def is_setting(test: ast.expr) -> bool:
    """Whether it reads only constants, and attributes of `self` and of its config."""
    match test:
        case ast.Constant() | ast.Attribute(ast.Name("self") | ast.Attribute(ast.Name("self"), "config")):
            return True
        case ast.Call(ast.Name("hasattr"), [ast.Name("self"), ast.Constant()], []):
            return True
        case ast.UnaryOp(_, operand):
            return is_setting(operand)
        case ast.BoolOp(_, operands) | ast.Tuple(operands) | ast.List(operands):
            return all(map(is_setting, operands))
        case ast.Compare(left, _, others):
            return all(map(is_setting, (left, *others)))
    return False


def as_question(settings: Sequence[ast.expr]) -> Function:
    """A function of a module, which is true if all these tests hold for it."""
    asked = " and ".join(f"({ast.unparse(test)})" for test in settings)
    return eval(f"lambda self: {asked or True}", {})
