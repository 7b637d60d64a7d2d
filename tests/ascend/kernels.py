"""Which of a package's jit functions a set of launches leaves out."""

import ast
from pathlib import Path

from .environments import ROOT

PACKAGE = ROOT / "torch-ext" / "liger_kernels"


def _is_jit(node):
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).split(".")[-1] == "jit"


def defined(directory):
    """(file, name) of every function that is decorated with `jit` or passed to it. Nothing has to import it."""
    found = set()
    for path in Path(directory).resolve().rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        passed = {ast.unparse(n.args[0]) for n in nodes if isinstance(n, ast.Call) and _is_jit(n) and n.args}
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and (node.name in passed or any(map(_is_jit, node.decorator_list))):
                found.add((path, node.name))
    return found


def _identity(kernel):
    return Path(kernel.fn.__code__.co_filename).resolve(), kernel.fn.__name__


def left_out(directory, calls):
    """A `*_kernel` must be launched. Any other jit function must be launched, or be named by one that is reached."""
    reached, pending = set(), list({call.kernel for call in calls})
    while pending:
        kernel = pending.pop()
        if _identity(kernel) not in reached:
            reached.add(_identity(kernel))
            named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
            pending += [f for f in named if isinstance(f, type(kernel)) and not f.fn.__name__.endswith("_kernel")]
    return sorted(f"{path.name}: {name}" for path, name in defined(directory) - reached)
