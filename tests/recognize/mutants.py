"""Small edits to a function: a constant, a sign, an order or a cast."""

import ast
import copy
import inspect
import random
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

#: For any expression that may be a tensor.
AROUND = ("{} + 1e-6", "{} * 1.01", "-{}", "{}.detach()", "{}.bfloat16().float()", "1e4 * ({} / 1e4).tanh()")
OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}


class Mutant(NamedTuple):
    edit: str
    text: str


def _expression_edits(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value) | float(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.UnaryOp(ast.USub(), operand):
            yield operand
        case ast.BinOp(left, operator, right) if type(operator) in OTHER_OPERATOR:
            yield from (ast.BinOp(left, OTHER_OPERATOR[type(operator)](), right), ast.BinOp(right, operator, left))
        case ast.Tuple([first, second, *rest], context):
            yield ast.Tuple([second, first, *rest], context)
        case ast.Call(function, [first, second, *rest], keywords):
            yield ast.Call(function, [second, first, *rest], keywords)
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    if is_read and isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.BinOp | ast.Subscript):
        yield from (ast.parse(form.format(f"({ast.unparse(node)})"), mode="eval").body for form in AROUND)


def tree_of(function) -> ast.FunctionDef:
    """Without its decorators and its docstring."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body
    tree.decorator_list, tree.body = [], tree.body[ast.get_docstring(tree) is not None :]
    return tree


def _places(tree: ast.FunctionDef) -> list[ast.AST]:
    """Neither what is called, nor an owner such as `self` or `torch`."""
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return [node for node in nodes if node not in called and getattr(node, "id", "") not in ("self", "torch", "F")]


def mutants(function, seed: int) -> Iterator[Mutant]:
    """All of them, in a random order. Some will not run."""
    tree = tree_of(function)
    edits = [(number, new) for number, node in enumerate(_places(tree)) for new in _expression_edits(node)]
    edits += [(number, None) for number in range(len(tree.body) - 2)]
    random.Random(seed).shuffle(edits)
    for number, new in edits:
        changed = copy.deepcopy(tree)
        if new is None:
            changed.body.insert(number, changed.body.pop(number + 1))
            edit = f"statements {number} and {number + 1} in the other order"
        else:
            old = _places(changed)[number]
            edit = f"line {old.lineno}: {ast.unparse(old)} -> {ast.unparse(new)}"
            old.__class__, old.__dict__ = type(new), dict(vars(new))
        yield Mutant(edit, ast.unparse(ast.fix_missing_locations(changed)))
