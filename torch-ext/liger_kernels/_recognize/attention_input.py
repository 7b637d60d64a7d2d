"""What attention, or another mixer of tokens, does with its input: which linear layers a decoder layer may apply."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from .._runtime.private import submodules_of
from .adapters import is_linear
from .premises import Premises, premises_of
from .source import exact_tree
from .syntax import as_question, binds, is_setting, part_call, statements, variables

#: In a linear layer's place: the input itself, for a forward that has other uses for it.
ITSELF = "<input>"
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
    premises: Premises


@dataclass(eq=False)
class InputFlow:
    uses: list[Use] = field(default_factory=list)  #: in the order in which they run
    changes: list[Condition | None] = field(default_factory=list)  #: when each statement that may change a part runs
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
        if not self.is_certain or not is_setting(test):
            return self._replace(is_certain=False)
        return self._replace(tests=(*self.tests, test if holds else ast.UnaryOp(ast.Not(), test)))

    def condition(self) -> Condition | None:
        return as_question(self.tests) if self.tests else None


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
            expected = [f"dtype = {x}.dtype", f"{x} = ({x} * {mask}[:, :, None]).to(dtype)"]
            return set(variables(test)) == {mask} and list(map(ast.unparse, body)) == expected
    return False


def _masking(statement: ast.stmt, own: str, namespace: Mapping[str, object]) -> tuple[ast.Call, Masking] | None:
    match statement:
        case ast.Assign([ast.Name(target)], ast.Call(ast.Name(name), [ast.Name(x), ast.Name(mask)], []) as call):
            if target == x == own != mask and _scales_tokens(namespace.get(name)):
                return call, Masking(name, namespace[name], premises_of(namespace[name]))
    return None


def _is_entry(target: ast.expr) -> bool:
    """Of a variable, as in `shared[self.kind] = ...`."""
    return isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name)


def _may_change_module(node: ast.AST) -> bool:
    """As a statement does that prunes or normalises a weight before its use."""
    match node:
        case ast.Expr(changed) | ast.AugAssign(changed) | ast.AnnAssign(changed):
            return "self" in variables(changed)
        case ast.Assign(targets):
            return any("self" in variables(each) and not _is_entry(each) for each in targets)
    return False


def _note_uses(flow: InputFlow, statement: ast.stmt, own: str, start: _Branch) -> None:
    def is_input(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == own and isinstance(node.ctx, ast.Load)

    served: set[ast.AST] = set()
    if any(isinstance(node, ast.Return) and node is not statement for node in ast.walk(statement)):
        start = start._replace(is_certain=False)
    for node, branch in _places(statement, start):
        if _may_change_module(node):
            flow.changes.append(branch.condition())
        elif (call := part_call(node)) and is_input(call.argument) and branch.is_certain:
            served.add(call.argument)
            flow.uses += [Use(ITSELF, condition) for condition in flow.changes]  # the part cannot come before those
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
        if binds(statement, own):
            if not isinstance(statement, ast.Assign) or binds(statement.value, own):
                return None
            break  # from here on, the name is another value's
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            branch = branch._replace(is_certain=False)
    assigns_settings = any(isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load) for n in ast.walk(tree))
    is_predictable = not (assigns_settings and any(use.condition for use in flow.uses))
    return flow if is_predictable and any(use.name != ITSELF for use in flow.uses) else None
