"""All that a verdict on someone else's code rests on, and a quick test that none of it has changed.

A function is more than its text. It has defaults, and it reaches helpers and settings through globals, closures and its
class. Any of these may be replaced after we have looked, by a tool that patches a library or by a notebook's reload.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._runtime.private import version_of
from .activation_keys import ACTIVATION_KEYS

Arguments = ParamSpec("Arguments")
Verdict = TypeVar("Verdict")
_PACKAGE, _, _ = __name__.rpartition("._recognize")
#: It matters which of their functions is called, but not how that works inside.
_LIBRARIES = (
    *("torch.", "torch_npu.", "triton.", f"{_PACKAGE}."),
    *("transformers.utils.", "transformers.integrations.hub_kernels."),
    "deepspeed.runtime.zero.partition_parameters.",  # it wraps torch's constructors, but only while a model is built
)
#: Except for these, whose modules our kernels stand for.
_FOLLOWED = ("torch.nn.modules.activation", "torch.nn.modules.dropout", "torch.nn.modules.normalization")
_SHIPPED = ("torch.", "transformers.", "kernels.")
_CALLED = ("forward", "backward", "__call__")
_METHODS = (FunctionType, staticmethod, classmethod, property, MethodDescriptorType, WrapperDescriptorType)
_MISSING = object()


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def module_of_code(function: object) -> str:
    """Where its own code was written, or "". For a decorator's wrapper, `home_of` would name what that wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_torchs(module_name: str) -> bool:
    """torch_npu counts too. Its `transfer_to_npu` wraps many of torch's functions, and changes only their device."""
    return module_name.partition(".")[0] in ("torch", "torch_npu")


def _is_of_library(function: object) -> bool:
    home = module_of_code(function)
    is_pythons = home.partition(".")[0] in sys.stdlib_module_names
    return is_pythons or (f"{home}.".startswith(_LIBRARIES) and home not in _FOLLOWED)


class _Reads(NamedTuple):
    paths: tuple[tuple[str, ...], ...]  #: each global or variable of the closure, with the attributes that follow it
    names: tuple[str, ...]  #: any of which may be a method's
    keeps_state: bool  #: whether it assigns to more than its locals, so that the data which it reads is no setting


@functools.cache
def _reads_of(code: CodeType) -> _Reads:
    paths: list[list[str]] = []
    keeps_state = False
    for each in codes_in(code):
        path: list[str] = []
        for step in dis.get_instructions(each):
            is_of_closure = step.opname.endswith("_DEREF") and step.argval in code.co_freevars
            if step.opname == "LOAD_GLOBAL" or (is_of_closure and step.opname == "LOAD_DEREF"):
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = []
                keeps_state |= is_of_closure or step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
    names = dict.fromkeys(name for each in codes_in(code) for name in each.co_names)
    return _Reads(tuple(dict.fromkeys(map(tuple, paths))), tuple(names), keeps_state)


class _Walk:
    """Goes through what some code can reach, and writes a condition in Python for each thing that it finds."""

    def __init__(self) -> None:
        self.values: dict[str, object] = {}  #: those that the conditions name
        self.conditions: dict[str, None] = {}
        self.functions: list[FunctionType] = []
        self.unfollowed: list[FunctionType] = []  #: those of `_LIBRARIES`
        self.methods: list[tuple[type, str]] = []
        self.replaced: list[str] = []  #: functions of torch's, in whose place another tool has put its own
        #: Each function that was found by a name, after the class or the globals that have the name.
        self.names: list[tuple[Any, str, FunctionType]] = []
        self.seen: dict[int, object] = {}

    def require(self, condition: str, *values: object) -> None:
        """Each `{}` stands for a value."""
        named = [(f"value_{id(value):x}", value) for value in values]
        self.values.update(named)
        self.conditions[condition.format(*(name for name, _ in named))] = None

    def code_of(self, function: Any) -> None:
        """With what it wraps, and without its helpers."""
        if isinstance(function, FunctionType) and not _is_of_library(function):
            self.require("{}.__code__ is {}", function, function.__code__)
            if function.__defaults__:
                self.require("{}.__defaults__ is {}", function, function.__defaults__)
            if function.__kwdefaults__:
                self.require("{}.__kwdefaults__ == {}", function, dict(function.__kwdefaults__))
        if hasattr(function, "__wrapped__"):
            self.code_of(function.__wrapped__)

    def member(self, module: ModuleType, name: str, value: object) -> object:
        if not isinstance(value, torch.dtype) or module is not torch:
            self.require(f"{{}}[{name!r}] is {{}}", vars(module), value)
        if is_torchs(module.__name__) and isinstance(value, FunctionType) and not is_torchs(module_of_code(value)):
            self.replaced.append(name)
        return value

    def attribute(self, owner: object, name: str) -> object:
        """No property is run. It and a method are looked for in the class."""
        value = inspect.getattr_static(owner, name, _MISSING)
        if value is _MISSING:
            return value
        if isinstance(owner, ModuleType) and name in vars(owner):
            return self.member(owner, name, value)
        if hasattr(type(value), "__get__"):
            if not isinstance(owner, type) and name not in getattr(owner, "__dict__", ()):
                return self.attribute(type(owner), name)
            if isinstance(owner, type) and not isinstance(value, _METHODS):  # even a class may not be asked for it
                self.require(f"{{}}({{}}, {name!r}) is {{}}", inspect.getattr_static, owner, value)
                return value
            value = getattr(owner, name)
        self.require(f"{{}}.{name} {'is' if getattr(owner, name) is value else '=='} {{}}", owner, value)
        if isinstance(owner, type) and isinstance(value, FunctionType):
            self.names.append((owner, name, value))
        return value

    def variable(self, function: FunctionType, name: str, *, only_code: bool) -> object:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            value = cells[name].cell_contents if name in cells else function.__globals__[name]
        except (KeyError, ValueError):  # a builtin, or not yet defined
            return _MISSING
        if only_code and not (callable(value) or isinstance(value, ModuleType)):
            return _MISSING
        if name in cells:
            self.require("{}.cell_contents is {}", cells[name], value)
        else:
            self.require(f"{{}}[{name!r}] is {{}}", function.__globals__, value)
            if isinstance(value, FunctionType):
                self.names.append((function.__globals__, name, value))
        return value

    def function(self, function: FunctionType) -> None:
        self.reach(getattr(function, "__wrapped__", None))
        if _is_of_library(function):
            self.unfollowed.append(function)
            return
        self.functions.append(function)
        self.code_of(function)
        self.reach((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        reads = _reads_of(function.__code__)
        for first, *attributes in reads.paths:
            value = self.variable(function, first, only_code=reads.keeps_state)
            for name in attributes:
                if value is _MISSING or isinstance(value, dict | Tensor):
                    break
                value = self.attribute(value, name)
            if callable(value) or not reads.keeps_state:
                self.reach(value)

    def cls(self, cls: type) -> None:
        """What a call of an instance runs, and the methods that this names. `super()` may lead to a parent's."""
        names = [name for name in _CALLED if name == "forward" or not _is_of_library(getattr(cls, name, None))]
        asks_parents = False
        for name in names:  # which grows on the way
            owners = [each for each in cls.__mro__ if isinstance(vars(each).get(name), FunctionType | staticmethod)]
            for owner in [cls, *owners[1:]] if owners else ():
                if owner is not cls and not asks_parents:
                    break
                self.reach(method := self.attribute(owner, name))
                source = inspect.unwrap(method) if isinstance(method, FunctionType) else None
                if isinstance(source, FunctionType) and not _is_of_library(source):
                    reads = _reads_of(source.__code__)
                    asks_parents |= "super" in reads.names
                    names += [each for each in reads.names if each not in names and not hasattr(nn.Module, each)]
            if owners and name not in _CALLED:
                self.methods.append((cls, name))

    def reach(self, value: Any) -> None:
        if id(value) in self.seen or isinstance(value, ModuleType):
            return
        self.seen[id(value)] = value
        if isinstance(value, FunctionType):
            self.function(value)
        elif isinstance(value, type):
            self.cls(value)
        elif isinstance(value, MethodType):
            self.reach((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.reach((value.func, value.args, value.keywords))
        elif isinstance(value, Tensor):
            if not value.is_inference():
                self.require("{}({}) == {}", version_of, value, version_of(value))
        elif isinstance(value, dict):  # a registry may grow
            self.require("{} <= dict.items({})", dict(dict.items(value)).items(), value)
            self.reach(tuple(each for each in dict.values(value) if isinstance(each, FunctionType | dict | list)))
            # transformers' table holds classes. Each is a cost in every call, so only those that we may stand for.
            self.reach(tuple(dict.get(value, key) for key in ACTIVATION_KEYS))
        elif isinstance(value, tuple | list | set):
            if not isinstance(value, tuple):
                self.require("{} == {}", value, value.copy())
            for each in value:
                self.reach(each)
        elif callable(value):
            self.reach((type(value), inspect.getattr_static(value, "__wrapped__", None)))
        else:
            self.reach(getattr(value, "__dict__", None))


_TESTS = """
def hold():
    try:
        return {conditions}
    except Exception:
        return False

def hold_for(module=None):
    if is_dynamo_compiling():
        return hold_with_guards(module)
    try:
        return {conditions} {and_of_module}
    except Exception:
        return False
"""


class Premises:
    """What a walk has found. They are asked in every call, so their conditions are compiled into one expression."""

    def __init__(self, walk: _Walk) -> None:
        self.functions, self.unfollowed = tuple(walk.functions), tuple(walk.unfollowed)
        self.methods, self.replaced = tuple(name for _, name in walk.methods), tuple(walk.replaced)
        self.are_shipped = all(module_of_code(function).startswith(_SHIPPED) for function in walk.functions)
        names, methods = tuple(walk.names), tuple(walk.methods)

        def hold_with_guards(module: object) -> bool:
            """torch.compile takes `hold` for a constant. What it traces here makes it notice a replaced helper."""
            for owner, name, function in names:
                if (owner[name] if isinstance(owner, dict) else getattr(owner, name)) is not function:
                    return False
            return not _overrides(module, methods) and hold()

        namespace: dict[str, Any] = walk.values | {"hold_with_guards": hold_with_guards}
        namespace |= {"is_dynamo_compiling": is_dynamo_compiling, "overrides": _overrides, "methods": methods}
        and_of_module = "and not overrides(module, methods)" if methods else ""
        exec(_TESTS.format(conditions=" and ".join(walk.conditions) or "True", and_of_module=and_of_module), namespace)
        hold: Callable[[], bool] = torch.compiler.assume_constant_result(namespace["hold"])
        self.hold = hold
        #: For a patched forward, which torch.compile may trace. Its module must not override one of `methods`.
        self.hold_for: Callable[..., bool] = namespace["hold_for"]


def has_own(module: object, methods: tuple[str, ...]) -> bool:
    """Whether the instance hides any of these methods of its class."""
    for name in methods:
        if module is not None and name in module.__dict__:
            return True
    return False


def _overrides(module: object, methods: tuple[tuple[type, str], ...]) -> bool:
    """Whether the instance hides a method of one of these classes, or its own class does, such as a patched one."""
    for cls, name in methods:
        if isinstance(module, cls) and (
            name in module.__dict__ or getattr(type(module), name) is not getattr(cls, name)
        ):
            return True
    return False


#: The latest, by what they are for.
_of_things: dict[tuple[object, ...], Premises] = {}
_of_copies: dict[tuple[object, ...], Premises] = {}


def premises_of(*things: object) -> Premises:
    """For all that a call of these functions or classes' instances runs. It is one object for as long as they hold."""
    roots = tuple(filter(callable, things))
    if roots not in _of_things or not _of_things[roots].hold():
        (walk := _Walk()).reach(roots)
        _of_things[roots] = Premises(walk)
    return _of_things[roots]


def premises_of_copy(cls: type, *methods: str) -> Premises:
    """For a copy of the class's forward, and of these methods. It follows a change of their helpers by itself."""
    key = cls, *methods
    if key not in _of_copies or not _of_copies[key].hold():
        walk = _Walk()
        for name in ("forward", *methods):
            walk.code_of(walk.attribute(cls, name))
        _of_copies[key] = Premises(walk)
    return _of_copies[key]


class _Entry(NamedTuple):
    premises: Premises
    answer: Any


def verdict(judge: Callable[Arguments, Verdict]) -> Callable[Arguments, Verdict]:
    """A cache that answers while the premises hold of the functions and classes among the positional arguments."""
    known: dict[object, _Entry] = {}

    @functools.wraps(judge)
    def cached(*arguments: Arguments.args, **named: Arguments.kwargs) -> Verdict:
        key = (arguments, *named.items()) if named else arguments
        if (entry := known.get(key)) is None or not entry.premises.hold():
            entry = known[key] = _Entry(premises_of(*arguments), judge(*arguments, **named))
        return entry.answer

    return cached


@torch.compiler.assume_constant_result
def is_as_shipped(code: object) -> bool:
    """For a function or a class of torch or transformers that we know by name: that no other code has got into it."""
    premises = _of_things.get((code,))
    return (premises if premises is not None and premises.hold() else premises_of(code)).are_shipped
