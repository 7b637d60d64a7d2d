"""A function's source, for following a value through it: what uses an expression, and what a global name means."""

import ast
import builtins
import functools
from collections.abc import Iterator
from types import ModuleType

from .probe import Function

#: Code under these may run more than once, later, or in another mode of autograd or autocast.
_NOT_IN_LINE = (
    *(ast.For, ast.While, ast.With, ast.Try, ast.FunctionDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def own_call(node: ast.AST) -> str | None:
    """The name in `self.name(...)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name)):
            return name
    return None


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    if len(call.args) > position:
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def quoted(node: ast.AST) -> str:
    """For a report."""
    line, _, _ = ast.unparse(node).partition("\n")
    return f"`{line if len(line) <= 60 else line[:57] + '...'}`"


class Source:
    def __init__(self, function: Function, tree: ast.FunctionDef) -> None:
        self.function, self.tree = function, tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        in_body = (node for statement in tree.body for node in ast.walk(statement))
        #: In the order of the text.
        self.expressions = sorted((node for node in in_body if isinstance(node, ast.expr)), key=self.start)
        self.calls = [node for node in self.expressions if isinstance(node, ast.Call)]

    @staticmethod
    def start(node: ast.expr | ast.stmt) -> tuple[int, int]:
        return node.lineno, node.col_offset

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """What it is a part of, from the inside out, without the function itself."""
        while (node := self.parents[node]) is not self.tree:
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.around(node)) if isinstance(each, ast.stmt))

    def is_in_line(self, node: ast.AST) -> bool:
        """Whether it runs at most once, in its place, and as the code before it does."""
        return not any(isinstance(each, _NOT_IN_LINE) for each in self.around(node))

    def names(self, name: str) -> list[ast.Name]:
        return [node for node in self.expressions if isinstance(node, ast.Name) and node.id == name]

    def reads(self, name: str, *, after: ast.AST | None = None) -> list[ast.Name]:
        """Each use of a variable's value, as in `name *= 2` too. With `after`, those that follow its statement."""
        statement = None if after is None else self.statement(after)
        first = (0, 0) if statement is None else (statement.end_lineno or 0, statement.end_col_offset or 0)
        later = (node for node in self.names(name) if self.start(node) >= first)
        return [
            node for node in later if isinstance(node.ctx, ast.Load) or isinstance(self.parents[node], ast.AugAssign)
        ]

    def values(self, name: str) -> list[ast.expr | None]:
        """All that is assigned to a variable. None stands for whatever is more than `name = value`."""

        def value(target: ast.Name) -> ast.expr | None:
            parent = self.parents[target]
            return parent.value if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None

        return [value(node) for node in self.names(name) if isinstance(node.ctx, ast.Store)]

    def is_private(self, name: str) -> bool:
        """Whether it is a variable of the function, and no inner function sees it."""
        code = self.function.__code__
        return name in code.co_varnames and name not in code.co_cellvars

    @functools.cached_property
    def _locals(self) -> set[str]:
        code = self.function.__code__
        return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def meaning(self, node: ast.AST | None) -> object:
        """The object behind a global such as `F.cross_entropy`, or None."""
        match node:
            case ast.Name(name) if name not in self._locals:
                return self.function.__globals__.get(name, getattr(builtins, name, None))
            case ast.Attribute(owner, name) if isinstance(module := self.meaning(owner), ModuleType):
                return getattr(module, name, None)
        return None
