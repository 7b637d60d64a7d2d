"""A function's source, where that is proven to be what the function runs. Only such source may be edited and run."""

import ast
import copy
import functools
import linecache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .probe import Function, codes_in


class _File(NamedTuple):
    codes: tuple[CodeType, ...]
    functions: dict[int, ast.FunctionDef]  #: by their first line, which is a decorator's if they have one


@functools.lru_cache(maxsize=4)
def _compiled(text: str, name: str) -> _File | None:
    try:
        tree = ast.parse(text)
        module = compile(tree, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    by_line = {min([each.lineno, *(node.lineno for node in each.decorator_list)]): each for each in functions}
    return _File(tuple(codes_in(module)), by_line)


@functools.cache
def _tree_of(code: CodeType, text: str) -> ast.FunctionDef | None:
    file = _compiled(text, code.co_filename)
    tree = file.functions.get(code.co_firstlineno) if file and code in file.codes else None
    if tree is None:
        return None
    written = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr")}
    names = {name for each in codes_in(code) for name in each.co_names}
    is_mangled = any(name.startswith("_") and "__" in name[1:-2] for name in names - written)
    return None if is_mangled else tree


def exact_tree(function: object) -> ast.FunctionDef | None:
    """None unless compiling the function's file gives the function's own code. The tree is shared: do not change it."""
    if not isinstance(function, FunctionType):
        return None
    lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
    return _tree_of(function.__code__, "".join(lines))


def with_body(function: Function, tree: ast.FunctionDef, body: list[ast.stmt]) -> FunctionType:
    """A copy of the function, whose `exact_tree` that is, with other statements. Tracebacks show its file and lines."""
    old, changed = function.__code__, copy.copy(tree)
    changed.body = body
    module: Any = ast.parse(f"def enclosing({', '.join(old.co_freevars)}): pass")
    module.body[0].body = [changed]
    whole = compile(ast.fix_missing_locations(module), old.co_filename, "exec", dont_inherit=True)
    code = next(each for each in codes_in(whole) if each.co_name == tree.name)
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
