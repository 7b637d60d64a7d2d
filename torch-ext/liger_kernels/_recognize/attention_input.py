"""What attention, or another mixer of tokens, does with its input: which linear layers a decoder layer may apply."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from .._runtime.private import submodules_of
from .adapters import is_linear
from .data_flow import part_call, statements
from .exact_source import exact_tree

#: In a linear layer's place: the input itself, for a forward that has other uses for it.
ITSELF = "<input>"
_SETTING_NODES = (ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Load)
_OPERATORS = (ast.cmpop, ast.boolop, ast.unaryop)
#: They may skip or repeat their parts, or run them in another mode.
_CONTROL = (ast.For, ast.While, ast.Try, ast.With, ast.Match, ast.BoolOp, ast.Assert)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
Condition = Callable[[nn.Module], object]


class Use(NamedTuple):
    name: str  #: of a part, or `ITSELF`
    condition: Condition | None  #: on the module's settings; None for a use in every call


class Masking(NamedTuple):
    """A global that multiplies each token by a number. Linear layers without biases may come before it."""

    name: str
    function: object


@dataclass(eq=False)
class InputFlow:
    uses: list[Use] = field(default_factory=list)  #: in the order in which they run
    reads_dtype: bool = False
    maskings: dict[ast.AST, Masking] = field(default_factory=dict)  #: by the call
    other_uses: set[ast.AST] = field(default_factory=set)  #: where the input is wanted as a tensor

    def names(self, module: nn.Module) -> tuple[str, ...]:
        """The parts that a call would apply to the input now, up to its first other use, for which `ITSELF` stands.

        That use might change the input, so the parts after it are left to the forward.
        """
        parts = submodules_of(module)
        names: list[str] = []
        for name, condition in self.uses:
            if condition is None or condition(module):
                if name == ITSELF or name in names or (names and not is_linear(parts.get(name))):
                    return (*names, ITSELF)
                names.append(name)
        return tuple(names)


class _Branch(NamedTuple):
    """The way to a place in the code."""

    tests: tuple[ast.expr, ...] = ()  #: of the module's settings
    is_certain: bool = True  #: whether the place is reached exactly once if those hold

    def where(self, test: ast.expr, holds: bool) -> "_Branch":
        if not self.is_certain or not _is_setting(test):
            return self._replace(is_certain=False)
        return self._replace(tests=(*self.tests, test if holds else ast.UnaryOp(ast.Not(), test)))

    def condition(self) -> Condition | None:
        text = " and ".join(f"({ast.unparse(test)})" for test in self.tests)
        return eval(f"lambda self: {text}", {}) if text else None


def _is_setting(test: ast.AST) -> bool:
    """Whether it only compares constants and attributes of `self`."""
    match test:
        case ast.Name(name):
            return name == "self"
        case ast.Call(ast.Name("hasattr"), [ast.Name("self"), ast.Constant()], []):
            return True
    return isinstance(test, _SETTING_NODES + _OPERATORS) and all(map(_is_setting, ast.iter_child_nodes(test)))


def _places(node: ast.AST, branch: _Branch) -> Iterator[tuple[ast.AST, _Branch]]:
    """The node and all in it, each before its parts."""
    yield node, branch
    if isinstance(node, (ast.If, ast.IfExp)):
        yield from _places(node.test, branch)
        for holds, arm in ((True, node.body), (False, node.orelse)):
            for part in arm if isinstance(arm, list) else [arm]:
                yield from _places(part, branch.where(node.test, holds))
        return
    inner = branch._replace(is_certain=False) if isinstance(node, _CONTROL + _SCOPES) else branch
    for child in ast.iter_child_nodes(node):
        yield from _places(child, inner)


def _scales_tokens(function: object) -> bool:
    """Whether it is `(x * mask[:, :, None]).to(x.dtype)` or else x, by a test that does not look at x."""
    tree = exact_tree(function)
    if tree is None or len(tree.args.args) != 2 or hasattr(function, "__wrapped__"):
        return False
    x, mask = (argument.arg for argument in tree.args.args)
    match statements(tree):
        case [ast.If(test, body, []), ast.Return(ast.Name(result))] if result == x:
            names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
            expected = [f"dtype = {x}.dtype", f"{x} = ({x} * {mask}[:, :, None]).to(dtype)"]
            return names == {mask} and list(map(ast.unparse, body)) == expected
    return False


def _masking(statement: ast.stmt, own: str, namespace: Mapping[str, object]) -> tuple[ast.Call, Masking] | None:
    match statement:
        case ast.Assign([ast.Name(target)], ast.Call(ast.Name(name), [ast.Name(x), ast.Name(mask)], []) as call):
            if target == x == own != mask and _scales_tokens(namespace.get(name)):
                return call, Masking(name, namespace[name])
    return None


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.arg) and node.arg == name


def _note_uses(flow: InputFlow, statement: ast.stmt, own: str, start: _Branch) -> None:
    def is_input(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == own and isinstance(node.ctx, ast.Load)

    served: set[ast.AST] = set()
    if any(isinstance(node, ast.Return) and node is not statement for node in ast.walk(statement)):
        start = start._replace(is_certain=False)
    for node, branch in _places(statement, start):
        if (call := part_call(node)) and is_input(call.argument) and branch.is_certain:
            served.add(call.argument)
            flow.uses.append(Use(call.name, branch.condition()))
        elif isinstance(node, ast.Attribute) and is_input(node.value):
            if node.attr in ("shape", "size", "dtype", "device"):
                served.add(node.value)
                flow.reads_dtype |= node.attr == "dtype"
        elif is_input(node) and node not in served:
            flow.other_uses.add(node)
            flow.uses.append(Use(ITSELF, branch.condition()))


def input_flow(tree: ast.FunctionDef, namespace: Mapping[str, object]) -> InputFlow | None:
    """None unless the forward applies parts to its input, and the module's settings tell which."""
    own, flow, branch = tree.args.args[1].arg, InputFlow(), _Branch()
    for statement in statements(tree):
        if masking := _masking(statement, own, namespace):
            flow.maskings.update([masking])
            continue
        _note_uses(flow, statement, own, branch)
        if any(_binds(node, own) for node in ast.walk(statement)):
            if not isinstance(statement, ast.Assign) or any(_binds(node, own) for node in ast.walk(statement.value)):
                return None
            break  # from here on, the name is another value's
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            branch = branch._replace(is_certain=False)
    assigns_settings = any(isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load) for n in ast.walk(tree))
    is_predictable = not (assigns_settings and any(use.condition for use in flow.uses))
    return flow if is_predictable and any(use.name != ITSELF for use in flow.uses) else None
