"""Every public name of Liger's four namespaces takes Liger's arguments here, or the docs list it as not offered.

Liger's wheel, the program's argument, is read and never imported.
"""

import ast
import importlib
import inspect
import sys
import zipfile
from fnmatch import fnmatchcase
from functools import cache

WHEEL = zipfile.ZipFile(sys.argv[1])
NAMESPACES = (
    "transformers",
    "transformers.functional",
    "transformers.experimental",
    "chunked_loss",
    "chunked_loss.functional",
    "ops",
)
NOT_OFFERED = "*ScoreCentering* *_score_centering *CETVD* *ExpertParallelFusedMo*"
#: Defaults that docs/moving-from-liger.md gives as deliberate differences.
OWN_DEFAULTS = {"chunk_mem_const"}


@cache
def statements(module):
    paths = (f"{module.replace('.', '/')}{end}" for end in (".py", "/__init__.py"))
    return ast.parse(WHEEL.read(next(path for path in paths if path in WHEEL.namelist()))).body


def bindings(module):
    for node in statements(module):
        if isinstance(node, ast.ImportFrom):
            yield from ((alias.name, node) for alias in node.names)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node
        elif isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            yield node.name, node


def definitions(module, name):
    """For each of our attributes, or "" for the object itself, Liger's function and the arguments that callers omit."""
    node = dict(bindings(module))[name]
    if isinstance(node, ast.ImportFrom):
        return definitions(node.module, name)
    if isinstance(node, ast.Assign):  # name = Function.apply
        return {"": definitions(module, node.value.value.id)["apply"]}
    if isinstance(node, ast.FunctionDef):
        return {"": node}
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if name.endswith("Function"):
        return {"apply": methods.get("apply") or methods["forward"]}
    return {ours: methods[theirs] for ours, theirs in (("", "__init__"), ("forward", "forward")) if theirs in methods}


def differences(ours, node, by_position):
    """Liger's arguments must come first and in order. torch's `apply` takes no keywords, so its names are free."""
    names = [each.arg for each in node.args.args if each.arg not in ("self", "ctx", "cls")]
    defaults = dict(zip(names[::-1], node.args.defaults[::-1], strict=False))
    parameters = [each for each in inspect.signature(ours).parameters.values() if each.name != "self"]
    if len(parameters) < len(names):
        yield f"lacks {names[len(parameters) :]}"
    for name, own in zip(names, parameters, strict=False):
        if own.kind is not own.POSITIONAL_OR_KEYWORD or not (by_position or own.name == name):
            yield f"has {own} for {name}"
        elif isinstance(default := defaults.get(name), (ast.Constant, ast.UnaryOp)) and name not in OWN_DEFAULTS:
            if own.default != ast.literal_eval(default):
                yield f"has {own} for {name}={ast.unparse(default)}"


found, compared = [], 0
for path in (f"liger_kernel.{namespace}" for namespace in NAMESPACES):
    module = importlib.import_module(path)
    for name, node in dict(bindings(path)).items():
        borrowed = path.endswith(".functional") and isinstance(node, ast.ImportFrom)
        if borrowed or not name.startswith(("Liger", "liger_", "Grpo")):
            continue
        offered = not any(fnmatchcase(name, pattern) for pattern in NOT_OFFERED.split())
        if hasattr(module, name) != offered:
            found.append(f"{path}.{name} is {'missing' if offered else 'listed as not offered'}")
        elif offered:
            for attribute, definition in definitions(path, name).items():
                ours = getattr(getattr(module, name), attribute) if attribute else getattr(module, name)
                by_position = attribute == "apply" or isinstance(node, ast.Assign)
                found += [f"{path}.{name} {attribute} {text}" for text in differences(ours, definition, by_position)]
                compared += 1
assert not found, "\n".join(found)
assert compared > 100, compared
