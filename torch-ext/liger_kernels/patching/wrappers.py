"""Copies of other people's functions, and the wrappers that decorators and accelerate put around a forward."""

import functools
import inspect
import zlib
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._recognize.probe import Function, module_of_code
from .integrations import parallel_experts

#: Where a module may hold a bound forward: kernels uses the first, accelerate the other two.
_SLOTS = ("forward", "_old_forward", "_original_forward")
#: The modules whose decorators rename keywords, fetch a part's weights, choose a kernel or checkpoint.
_PASSING_THROUGH = (
    "transformers.utils.deprecation",
    "transformers.integrations.accelerate",
    "transformers.modeling_layers",
    "kernels.",
)
Closure = tuple[CellType, ...]


def alias_for(name: str) -> str:
    """A name for another library's namespace, where each copy of this package must find its own function."""
    return f"_liger_{zlib.crc32(__name__.encode()):x}_{name}"


def copied(function: Function, code: CodeType, closure: Closure | None) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _renamed(code: CodeType, aliases: Mapping[str, str]) -> CodeType:
    constants = tuple(_renamed(each, aliases) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_names=tuple(aliases.get(name, name) for name in code.co_names), co_consts=constants)


def with_aliases(function: Function, aliases: Mapping[str, str]) -> FunctionType:
    """A copy whose code, with its lambdas and comprehensions, has these other names for its globals and attributes."""
    return copied(function, _renamed(function.__code__, aliases), function.__closure__)


def twin_of(function: Function, code: CodeType, closure: Closure) -> FunctionType:
    """A copy that also has the function's name, signature and other attributes."""
    twin = copied(function, code, closure)
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    vars(twin).update(vars(function))
    return twin


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _closure_with(function: Function, old: object, new: object) -> Closure:
    return tuple(CellType(new) if _holds(cell, old) else cell for cell in function.__closure__ or ())


def can_redecorate(function: Function) -> bool:
    """Whether each of its decorators keeps what it wraps in a closure."""
    inner = getattr(function, "__wrapped__", None)
    cells = getattr(function, "__closure__", None) or ()
    return inner is None or (any(_holds(cell, inner) for cell in cells) and can_redecorate(inner))


def decorators_pass_through(function: Any) -> bool:
    """Whether its decorators are known to leave the tensors that go in and come out alone."""
    while hasattr(function, "__wrapped__"):
        if not module_of_code(function).startswith(_PASSING_THROUGH):
            return False
        function = function.__wrapped__
    return True


def redecorated(function: Function, innermost: Function) -> Function:
    """`function`'s decorators around another function."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return innermost
    return copied(function, function.__code__, _closure_with(function, inner, redecorated(inner, innermost)))


def _with_function(link: Any, old: Function, new: Function) -> Any:
    """`link` with `new` where it wraps `old`. The wrappers are copied, since another model may share them."""
    if link is old:
        return new
    if isinstance(link, MethodType):
        function = _with_function(link.__func__, old, new)
        return link if function is link.__func__ else MethodType(function, link.__self__)
    inner = getattr(link, "__wrapped__", None)
    replaced = None if inner is None else _with_function(inner, old, new)
    if replaced is inner:
        return link
    if isinstance(link, FunctionType):
        wrapper = twin_of(link, link.__code__, _closure_with(link, inner, replaced))
    else:  # accelerate's wrapper objects refuse `copy.copy`
        wrapper = object.__new__(type(link))
    vars(wrapper).update({name: replaced if value is inner else value for name, value in vars(link).items()})
    return wrapper


def with_cell(method: Any, value: object, cell: CellType) -> Any:
    """A class's attribute, or a copy of it whose closure has this cell for the one that holds `value`."""
    if isinstance(method, classmethod | staticmethod):
        return type(method)(with_cell(method.__func__, value, cell))
    if type(method) is property:
        getter, setter, deleter = (with_cell(each, value, cell) for each in (method.fget, method.fset, method.fdel))
        return property(getter, setter, deleter, method.__doc__)
    function = inspect.unwrap(method) if isinstance(method, FunctionType) else None
    if not isinstance(function, FunctionType) or not any(_holds(each, value) for each in function.__closure__ or ()):
        return method
    closure = tuple(cell if _holds(each, value) else each for each in function.__closure__ or ())
    return _with_function(method, function, twin_of(function, function.__code__, closure))


def replace_function(module: nn.Module, old: Function, new: Function) -> None:
    """For a forward that is set on the instance, also under accelerate's wrappers."""
    own = vars(module)
    own.update({slot: _with_function(own[slot], old, new) for slot in _SLOTS if slot in own})


def class_forward(module: nn.Module) -> Function:
    """`type(module).forward`, which raises for a scripted module. That gets the placeholder of `nn.Module`."""
    return getattr(type(module), "forward", nn.Module.forward)


def forward_slot(module: nn.Module) -> str:
    """The attribute whose value a call runs in the end: accelerate's hook moves it."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def own_forward(module: nn.Module) -> object:
    """What the instance holds in its `forward_slot`, or None."""
    return vars(module).get(forward_slot(module))


def _autocast_cell(module: nn.Module) -> CellType | None:
    """The closure cell in which the mixed-precision wrappers of `Accelerator.prepare` hold the class's forward."""
    link = vars(module).get("forward") if "_original_forward" in vars(module) else None
    forward = class_forward(module)
    while link is not None and link is not forward:
        inner, function = getattr(link, "__wrapped__", None), getattr(link, "__func__", link)
        if getattr(inner, "__func__", inner) is forward and isinstance(function, FunctionType):
            return next((cell for cell in function.__closure__ or () if cell.cell_contents is inner), None)
        link = inner
    return None


def runs_class_forward(module: nn.Module) -> bool:
    """False where a forward on the instance would hide a subclass's."""
    own = own_forward(module)
    if own is None or getattr(own, "__func__", None) is class_forward(module):
        return True
    return _autocast_cell(module) is not None or parallel_experts.calls_class_forward(module)


def move_to_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Wherever the module holds its old class's forward, it gets the new one's."""
    old, cell = type(module).forward, _autocast_cell(module)
    module.__class__ = cls
    parallel_experts.follow_class(module, old)
    bound = MethodType(cls.forward, module)
    for slot in _SLOTS:
        if getattr(vars(module).get(slot), "__func__", None) is old:
            vars(module)[slot] = bound
    if cell is not None:
        wrapper = vars(module)["forward"]
        while wrapper.__wrapped__ is not cell.cell_contents:
            wrapper = wrapper.__wrapped__
        cell.cell_contents = cls.forward if cell.cell_contents is old else bound
        getattr(wrapper, "__func__", wrapper).__wrapped__ = cell.cell_contents
