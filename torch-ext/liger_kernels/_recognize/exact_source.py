"""A function's source, where that is proven to be what the function runs. Only such source may be edited and run."""

import ast
import functools
import linecache
from types import CodeType, FunctionType
from typing import NamedTuple

from .probe import codes_in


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
    by_line = {min(node.lineno for node in (each, *each.decorator_list)): each for each in functions}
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
