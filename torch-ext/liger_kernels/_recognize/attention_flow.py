"""What attention does with its input and its parts, read from its forward's source."""

import ast
from collections import Counter
from typing import NamedTuple

from .data_flow import Values, names_in, opening_assignments, part_call, source_tree
from .probe import Function


class HeadNorms(NamedTuple):
    q_norm: str
    k_norm: str


def _used_once(tree: ast.FunctionDef) -> set[str]:
    return {name for name, count in Counter(names_in(tree)).items() if count == 1}


def projections(function: Function) -> tuple[str, ...]:
    """The parts that attention applies to its input at once, if it asks that input for nothing else but its shape."""
    tree = source_tree(function)
    if tree is None:
        return ()
    own, once, nodes = tree.args.args[1].arg, _used_once(tree), list(ast.walk(tree))

    def is_input(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == own

    calls = [part_call(node) for statement in opening_assignments(tree) for node in ast.walk(statement)]
    names = tuple(call.name for call in calls if call and is_input(call.argument) and call.name in once)
    shapes = [n for n in nodes if isinstance(n, ast.Attribute) and is_input(n.value) and n.attr in ("shape", "size")]
    return names if len(names) + len(shapes) == sum(map(is_input, nodes)) else ()


def applied_parts(function: Function) -> tuple[str, ...]:
    """The names that stand once in the source, and there as `self.name(argument)`."""
    tree = source_tree(function)
    if tree is None:
        return ()
    once, calls = _used_once(tree), map(part_call, ast.walk(tree))
    return tuple(
        call.name for call in calls if call and call.name in once and not isinstance(call.argument, ast.Starred)
    )


def _without_transpose(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
            return inner
    return node


def head_norms(function: Function, rotary: str) -> HeadNorms | None:
    """The two parts whose results go to `rotary` as q and k, transposed at most, and go nowhere else."""
    tree, values = source_tree(function), Values()
    if tree is None:
        return None
    earlier: list[ast.expr] = []
    for statement in opening_assignments(tree):
        if not values.assign(statement):
            return None
        match statement:
            case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Call(ast.Name(name))) if name == rotary:
                break
        earlier += values.of.values()
    else:
        return None
    match values.of[q]:
        case ast.Subscript(ast.Call(_, [q_argument, k_argument, cos, sin], keywords)):
            q_normed, k_normed = _without_transpose(q_argument), _without_transpose(k_argument)
        case _:
            return None
    q_norm, k_norm = part_call(q_normed), part_call(k_normed)
    if q_norm is None or k_norm is None or not _used_once(tree).issuperset([rotary, q_norm.name, k_norm.name]):
        return None
    normed = [q_argument, k_argument, q_normed, k_normed]
    others: list[ast.AST] = [value for value in earlier if value not in normed]
    others += [value for name, value in values.of.items() if name not in (q, k)]
    others += [cos, sin, *keywords, q_norm.argument, k_norm.argument]
    has_other_use = any(node in normed for value in others for node in ast.walk(value))
    return None if has_other_use else HeadNorms(q_norm.name, k_norm.name)
