"""A function's source. `exact_tree` is the only way to it, and gives it only if it is the code that runs."""

import __future__

import ast
import builtins
import copy
import functools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .probe import Function, codes_in
from .syntax import names_in, nodes_in, own_attribute, parents_in, place_of

NO_SOURCE = "the source of its forward is missing, or has changed since it was imported"
#: Code under these may run more than once, later, or in another mode of autograd or autocast.
_NOT_IN_LINE = (
    *(ast.For, ast.While, ast.With, ast.Try, ast.FunctionDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def _compiled(body: Sequence[ast.stmt], file_name: str, flags: int = 0) -> list[CodeType]:
    return list(codes_in(compile(ast.Module(list(body), []), file_name, "exec", flags, dont_inherit=True)))


@functools.lru_cache(maxsize=4)
def _parsed(text: str, file_name: str) -> tuple[list[ast.stmt], list[CodeType]]:
    """A file's statements, and all the code that importing it would give."""
    body = ast.parse(text).body
    return body, _compiled(body, file_name)


def _definition(code: CodeType, text: str) -> ast.FunctionDef | None:
    body, codes = _parsed(text, code.co_filename)
    around = [each for each in body if (each.end_lineno or 0) >= code.co_firstlineno][:1]
    # A notebook compiles each statement of a cell by itself, and that can give other instructions.
    flags = code.co_flags & __future__.annotations.compiler_flag
    if code not in codes and code not in _compiled(around, code.co_filename, flags):
        return None
    for node in nodes_in(around):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
                return node
    return None


@functools.cache
def _proven_tree(function: FunctionType, code: CodeType) -> ast.FunctionDef | None:
    linecache.checkcache(code.co_filename)  # it may hold the file as it was before a reload
    try:
        tree = _definition(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    if tree is None:
        return None
    unwritten = {name for each in codes_in(code) for name in each.co_names}.difference(names_in(tree))
    is_mangled = any(name.startswith("_") and "__" in name[1:-2] for name in unwritten)
    return None if is_mangled else tree


def exact_tree(function: object) -> ast.FunctionDef | None:
    """None unless compiling the function's file gives the function's own code. The tree is shared: do not change it."""
    return _proven_tree(function, function.__code__) if isinstance(function, FunctionType) else None


def attributes(function: object) -> set[str]:
    """The names in every `self.name`. There are none without an `exact_tree`."""
    tree = exact_tree(function)
    return set(filter(None, map(own_attribute, ast.walk(tree)))) if tree else set()


def with_body(function: Function, body: Sequence[ast.stmt], closure: Mapping[str, object] | None = None) -> Function:
    """A copy of a function that has an `exact_tree`, with other statements, which also see the values of `closure`.

    Tracebacks show the function's file, and the statements' lines.
    """
    old, changed = function.__code__, copy.copy(exact_tree(function))
    assert changed is not None
    changed.name, changed.body = f"{old.co_name}#", list(body)  # its own name may be a global's too
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in (closure or {}).items()}
    enclosing: Any = ast.parse("def enclosing(): pass").body[0]
    enclosing.args.args, enclosing.body = list(map(ast.arg, cells)), [changed]
    codes = _compiled([ast.fix_missing_locations(enclosing)], old.co_filename)
    code = next(each for each in codes if each.co_name == changed.name).replace(co_name=old.co_name)
    new = FunctionType(
        code, function.__globals__, None, function.__defaults__, tuple(cells[n] for n in code.co_freevars)
    )
    new.__kwdefaults__, new.__qualname__ = function.__kwdefaults__, function.__qualname__
    return new


class Source:
    """For following a value through a function: what uses an expression, and what a global name means."""

    def __init__(self, function: Function, tree: ast.FunctionDef) -> None:
        self.function, self.tree = function, tree
        self.parents = parents_in(tree)
        #: In the order of the text.
        self.expressions = sorted((node for node in nodes_in(tree.body) if isinstance(node, ast.expr)), key=place_of)
        self.calls = [node for node in self.expressions if isinstance(node, ast.Call)]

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
        later = (node for node in self.names(name) if place_of(node) >= first)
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


def source_of(function: Any) -> Source | None:
    tree = exact_tree(function)
    return None if tree is None else Source(function, tree)
