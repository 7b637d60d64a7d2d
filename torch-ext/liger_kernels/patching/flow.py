"""Reading from a forward's source how values pass between the module's parts. Unreadable source means no fusion."""

import ast
import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

# Expressions that may skip or repeat a part of themselves, or bind a name.
_INDIRECT = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.NamedExpr, ast.comprehension)


class Layout(NamedTuple):
    """The parts' names in `h = x + after_attention(attention(norm(x), ...)); h + after_mlp(mlp(mlp_norm(h)))`."""

    norm: str
    attention: str
    after_attention: str | None
    mlp_norm: str
    mlp: str
    after_mlp: str | None
    keyword: str | None  #: of attention's input, or None if that goes by position
    passed: tuple[tuple[str, str], ...]  #: attention's other keywords, each with the layer's parameter that it gets
    passes_rest: bool  #: whether attention also gets the layer's `**kwargs`
    paired: bool  #: whether attention returns a pair, of which the first is its output


@functools.cache
def _tree(function: Any) -> Any:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, TypeError):
        return None
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    current = names.issuperset(function.__code__.co_names)  # the file may have changed since its import
    return tree if current and isinstance(tree, ast.FunctionDef) and len(tree.args.args) > 1 else None


def attributes(function: Any) -> set[str]:
    """The names in every `self.name`."""
    nodes = ast.walk(tree) if (tree := _tree(function)) else ()
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}


def _opening(tree: ast.FunctionDef) -> Iterator[Any]:
    """The assignments that run first, whatever the input."""
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return
        if any(isinstance(node, _INDIRECT) for node in ast.walk(statement)):
            return
        yield statement


class _Values(ast.NodeTransformer):
    """What each variable holds, as an expression of the parameters. One value is always the same node."""

    def __init__(self) -> None:
        self.of: dict[str, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.of.setdefault(node.id, node)

    def read(self, expression: ast.expr) -> Any:
        return self.visit(ast.parse(ast.unparse(expression), mode="eval").body)  # a copy: the visit changes it

    def assign(self, statement: ast.Assign) -> bool:
        value, target = self.read(statement.value), statement.targets[0]
        if isinstance(target, ast.Name):
            self.of[target.id] = value
            return True
        names: Any = target.elts if isinstance(target, ast.Tuple) else ()
        if not names or not all(isinstance(name, ast.Name) for name in names):
            return False
        self.of |= {name.id: ast.Subscript(value, ast.Constant(i)) for i, name in enumerate(names)}
        return True


def _part_call(node: Any) -> tuple[str, Any] | None:
    """The name and the argument in `self.name(argument)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
            return name, argument
    return None


def _used_once(tree: ast.FunctionDef) -> set[str]:
    uses = Counter(getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree))
    return {name for name, count in uses.items() if count == 1}


def _parts_between(node: Any, start: Any) -> tuple[list[str], Any]:
    """The parts that are applied one to another's result, innermost first, and what is left inside them."""
    names: list[str] = []
    while node is not start and (call := _part_call(node)):
        names.insert(0, call[0])
        node = call[1]
    return names, node


def layer_layout(function: Any) -> Layout | None:
    """For a forward that is exactly a pre-norm transformer layer."""
    tree, values = _tree(function), _Values()
    if tree is None or tree.args.vararg or tree.args.kwonlyargs or tree.args.posonlyargs:
        return None
    opening = list(_opening(tree))
    rest = tree.body[len(opening) + (ast.get_docstring(tree) is not None) :]
    if (
        len(rest) != 1
        or not isinstance(rest[0], ast.Return)
        or not rest[0].value
        or not all(map(values.assign, opening))
    ):
        return None
    match values.read(rest[0].value):
        case ast.BinOp(ast.BinOp(ast.Name(first) as x, ast.Add(), mixed) as h, ast.Add(), fed):
            (second_half, start), (after, call) = _parts_between(fed, h), _parts_between(mixed, x)
        case _:
            return None
    paired = isinstance(call, ast.Subscript) and ast.unparse(call.slice) == "0"
    match call.value if paired else call:
        case ast.Call(ast.Attribute(ast.Name("self"), attention), [hidden], keywords):
            keyword = None
        case ast.Call(ast.Attribute(ast.Name("self"), attention), [], [ast.keyword(str(keyword), hidden), *keywords]):
            pass
        case _:
            return None
    before, innermost = _parts_between(hidden, x)
    _, own, *others = (parameter.arg for parameter in tree.args.args)
    passed = {each.arg: ast.unparse(each.value) for each in keywords}
    starred = passed.pop(None, None)
    calls = [node for statement in tree.body for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if (
        (first, innermost, start) != (own, x, h)
        or (len(before), len(after) < 2, len(second_half) in (2, 3)) != (1, True, True)
        or len(calls) != 2 + len(after) + len(second_half)
        or len(keywords) != len(passed) + bool(starred)
        or not set(others).issuperset(passed.values())
        or starred not in (None, tree.args.kwarg and tree.args.kwarg.arg)
    ):
        return None
    names: Any = (*before, attention, (*after, None)[0], *(*second_half, None)[:3])
    return Layout(*names, keyword, tuple(passed.items()), bool(starred), paired)  # type: ignore[call-arg]


def projections(function: Any) -> tuple[str, ...]:
    """The parts that attention applies to its input at once, if it asks that input for nothing else but its shape."""
    tree = _tree(function)
    if tree is None:
        return ()
    own, once, nodes = tree.args.args[1].arg, _used_once(tree), list(ast.walk(tree))

    def is_input(node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id == own

    calls = [_part_call(node) for statement in _opening(tree) for node in ast.walk(statement)]
    names = tuple(call[0] for call in calls if call and is_input(call[1]) and call[0] in once)
    shapes = [n for n in nodes if isinstance(n, ast.Attribute) and is_input(n.value) and n.attr in ("shape", "size")]
    return names if len(names) + len(shapes) == sum(map(is_input, nodes)) else ()


def _norm_under_transpose(node: Any) -> tuple[str, Any] | None:
    match node:
        case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
            node = inner
    call = _part_call(node)
    return call and (call[0], node)


def head_norms(function: Any, rotary: str) -> tuple[str, ...]:
    """The two parts whose results go to `rotary` as q and k, transposed at most, and go nowhere else."""
    tree, values = _tree(function), _Values()
    if tree is None:
        return ()
    seen: list[Any] = []
    for statement in _opening(tree):
        if not values.assign(statement):
            return ()
        match statement:
            case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Call(ast.Name(name))) if name == rotary:
                break
        seen += values.of.values()
    else:
        return ()
    call: Any = values.of[q].value  # type: ignore[attr-defined]
    found: Any = [_norm_under_transpose(argument) for argument in call.args[:2]]
    if len(call.args) != 4 or not all(found) or not _used_once(tree).issuperset([rotary, found[0][0], found[1][0]]):
        return ()
    normed = [*call.args[:2], found[0][1], found[1][1]]
    others = [value for value in seen if value not in normed]
    others += [value for name, value in values.of.items() if name not in (q, k)]
    others += [*call.args[2:], *call.keywords, found[0][1].args[0], found[1][1].args[0]]
    return () if any(node in normed for value in others for node in ast.walk(value)) else (found[0][0], found[1][0])
