"""Every public name of Liger's is here and takes Liger's arguments, or the docs list it as not offered.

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
FILES = (name for name in WHEEL.namelist() if name.endswith(".py") and name.startswith("liger_kernel/"))
MODULES = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in FILES]
#: As docs/moving-from-liger.md has them: private modules, the backends and their settings, then the kernels' insides.
OTHER_MODULES = """
    *._* *.backends* *.cute* *.cutile* *.ops.configure *.transformers.moe *.testing
    *.fused_moe_kernels
"""
NOT_OFFERED = """
    available_* ?et_backend ?et_impl dispatch declare_op_locations set_large_grf_mode validate_formula_and_mode
    MAX_FUSED_SIZE MIN_CHUNK_SIZE DUAL_CLIP LOG2_E BLOCK_M_TOKEN DTYPE_SUPPORT_LIST REDUCTION_LITERAL get_num_warps
    get_autotune_config get_bucket_m gemm_swiglu swiglu_backward_d* compute_routing_metadata
    logger transformer_version MIN_SUPPORTED_TRANSFORMERS_VERSION
"""
#: Their arguments are those of transformers' forwards or of Triton's class.
ONLY_BY_NAME = "*.transformers.model.*.*forward* *.output_classes.Liger* *CacheManager"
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
        return {} if node.module == module else definitions(node.module, name)  # a package imports its modules
    if isinstance(node, ast.Assign):  # name = Function.apply, or a constant
        if getattr(node.value, "attr", None) != "apply":
            return {}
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
    parameters = [
        each for each in inspect.signature(ours).parameters.values() if each.name not in ("self", "ctx", "cls")
    ]
    if len(parameters) < len(names):
        yield f"lacks {names[len(parameters) :]}"
    for name, own in zip(names, parameters, strict=False):
        if own.kind is not own.POSITIONAL_OR_KEYWORD or not (by_position or own.name == name):
            yield f"has {own} for {name}"
        elif isinstance(default := defaults.get(name), (ast.Constant, ast.UnaryOp)) and name not in OWN_DEFAULTS:
            if own.default != ast.literal_eval(default):
                yield f"has {own} for {name}={ast.unparse(default)}"


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def public_names(path):
    """What the module defines, but for Triton kernels; for a package or a `functional`, also what it has of Liger's."""
    gathers = path.endswith(".functional") or f"{path.replace('.', '/')}/__init__.py" in WHEEL.namelist()
    for name, node in dict(bindings(path)).items():
        is_kernel = any("triton" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ()))
        is_borrowed = isinstance(node, ast.ImportFrom) and not (gathers and node.module.startswith("liger_kernel"))
        if not (name.startswith("_") or is_kernel or is_borrowed or matches(name, NOT_OFFERED)):
            yield name, node


found, compared = [], 0
for path in MODULES:
    if matches(path, OTHER_MODULES + " *.trainer *.orpo_trainer"):  # with_orpo.py has the TRL that those two need
        continue
    for name, node in public_names(path):
        module = importlib.import_module(path)
        if not hasattr(module, name):
            found.append(f"{path}.{name} is missing")
        elif not matches(f"{path}.{name}", ONLY_BY_NAME):
            for attribute, definition in definitions(path, name).items():
                ours = getattr(getattr(module, name), attribute) if attribute else getattr(module, name)
                by_position = attribute == "apply" or isinstance(node, ast.Assign)
                found += [f"{path}.{name} {attribute} {text}" for text in differences(ours, definition, by_position)]
                compared += 1
assert not found, "\n".join(found)
assert compared > 400, compared
