"""Giving one module another forward, by moving it to a generated subclass that has its class's name.

Unlike a forward set on the instance, that survives deepcopy, pickling, DataParallel and `kernelize`.
"""

import functools
import zlib
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from .._hooks import attachment
from .integrations.hub_layers import gives_way

Forward = Callable[..., Any]
#: Why a patched forward ran the class's own.
OTHER_CALL = "its class has another forward now, or it was called with other arguments than we probed"
_MARK = "_liger_swap"
# Where a module may hold its class's forward, bound: kernels uses the first, accelerate the other two.
_SLOTS = ("forward", "_old_forward", "_original_forward")


class Swap(NamedTuple):
    """`build(cls, *constants)` returns the new forward, whose `methods`, if it has any, also join the subclass.

    `switch` is the argument of `patch` that governs it.
    """

    switch: str
    build: Callable[..., Forward]
    constants: tuple[Any, ...] = ()
    note: str = ""


class Left(NamedTuple):
    reason: str


class _Parts(NamedTuple):
    """What a generated subclass was made from."""

    base: Any
    plain: Forward
    ours: Forward
    build: Callable[..., Forward]
    constants: tuple[Any, ...]


class View:
    """Stands in for a module as `self`, with a few attributes replaced."""

    def __init__(self, module: nn.Module, replaced: dict[str, Any]) -> None:
        self._viewed, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._viewed, name)


def alias_for(name: str) -> str:
    """A name for another library's namespace, where each copy of this package must find its own function."""
    return f"_liger_{zlib.crc32(__name__.encode()):x}_{name}"


def copied(function: Any, code: CodeType, closure: Any) -> Any:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def twin_of(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    """A copy that also has the function's name, signature and other attributes."""
    twin = copied(function, code, closure)
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    vars(twin).update(vars(function))
    return twin


def _with_function(link: Any, old: FunctionType, new: FunctionType) -> Any:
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
        cells = link.__closure__ or ()
        closure = tuple(CellType(replaced) if c != CellType() and c.cell_contents is inner else c for c in cells)
        wrapper = twin_of(link, link.__code__, closure)
    else:  # accelerate's wrapper objects refuse `copy.copy`
        wrapper = object.__new__(type(link))
    vars(wrapper).update({name: replaced if value is inner else value for name, value in vars(link).items()})
    return wrapper


def replace_function(module: nn.Module, old: FunctionType, new: FunctionType) -> None:
    """For a forward that is set on the instance, also under accelerate's wrappers."""
    own = vars(module)
    own.update({slot: _with_function(own[slot], old, new) for slot in _SLOTS if slot in own})


def redecorated(function: Any, innermost: Forward) -> Any:
    """`function`'s decorators around another function, or None if one of them does not keep it in a closure."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return innermost
    cells, new = getattr(function, "__closure__", None) or (), redecorated(inner, innermost)
    held = [cell != CellType() and cell.cell_contents is inner for cell in cells]
    if new is None or not any(held):
        return None
    closure = tuple(CellType(new) if holds else cell for holds, cell in zip(held, cells, strict=True))
    return copied(function, function.__code__, closure)


def _blank(base: type, swap: Swap) -> Any:
    return object.__new__(_subclass(base, base.forward, swap))  # type: ignore[attr-defined]


@functools.cache
def _subclass(base: Any, plain: Forward, swap: Swap) -> type:
    forward = swap.build(base, *swap.constants)
    own = dict(vars(forward))
    functools.update_wrapper(forward, plain)
    vars(forward).update(own)
    if "__signature__" in own:  # accelerate would follow this link when it unwraps, and so drop our forward
        del vars(forward)["__wrapped__"]

    def reduce(self: nn.Module, protocol: int) -> Any:
        if _MARK not in vars(type(self)):  # somebody's subclass of ours
            return object.__reduce_ex__(self, protocol)
        return _blank, (base, swap), self.__getstate__()

    def keep_forward(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and gives_way(self, value):
            vars(self).pop("forward", None)
        else:
            base.__setattr__(self, name, value)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    if hasattr(base, "kernel_layer_name"):
        names["__setattr__"] = keep_forward
    names |= {
        **own.get("methods", {}),
        _MARK: swap,
        "_liger_parts": _Parts(base, plain, forward, swap.build, swap.constants),
    }
    return type(base)(base.__name__, (base,), {**names, "forward": forward, "__reduce_ex__": reduce})


def _unswapped(cls: type) -> type:
    """FSDP2 and parametrizations put subclasses of their own on top of ours. Those are rebuilt without it."""
    if _MARK in vars(cls):
        return cls.__bases__[0]
    if not hasattr(cls, _MARK):
        return cls
    return type(cls)(cls.__name__, tuple(map(_unswapped, cls.__bases__)), dict(vars(cls)))


def _autocast_cell(module: nn.Module) -> Any:
    """The closure cell in which the mixed-precision wrappers of `Accelerator.prepare` hold the class's forward."""
    link = vars(module).get("forward") if "_original_forward" in vars(module) else None
    forward = type(module).forward
    while link is not None and link is not forward:
        inner, function = getattr(link, "__wrapped__", None), getattr(link, "__func__", link)
        if getattr(inner, "__func__", inner) is forward and isinstance(function, FunctionType):
            return next((cell for cell in function.__closure__ or () if cell.cell_contents is inner), None)
        link = inner
    return None


def runs_class_forward(module: nn.Module) -> bool:
    """False where a forward on the instance would hide the subclass's."""
    own = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return own is None or getattr(own, "__func__", None) is type(module).forward or _autocast_cell(module) is not None


def _move(module: nn.Module, cls: Any) -> None:
    old, cell = type(module).forward, _autocast_cell(module)
    module.__class__ = cls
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


def swap_of(module: nn.Module) -> Swap | None:
    return getattr(type(module), _MARK, None)


def plain_class(module: nn.Module) -> Any:
    """The class that the module had when it was patched, or else has."""
    parts: _Parts | None = getattr(type(module), "_liger_parts", None)
    return type(module) if parts is None else parts.base


def constants_of(module: Any, build: Callable[..., Forward], harmless: str = "") -> tuple[Any, ...] | str:
    """Those of the module's swap, if a call would run only the forward that `build` made, so that a caller may fuse it.

    Otherwise the reason, worded to follow the module's name.
    """
    cls = type(module)
    parts: _Parts | None = getattr(cls, "_liger_parts", None)
    if parts is None or parts.build is not build:
        return "does not have our kernel"
    if parts.base.forward is not parts.plain or cls.forward is not parts.ours or cls.__call__ is not nn.Module.__call__:
        return "has been given another forward"
    return attachment(module, harmless) or parts.constants


def put(module: nn.Module, swap: Swap) -> None:
    cls: Any = type(module)
    _move(module, _subclass(cls, cls.forward, swap))


def take_back(module: nn.Module) -> None:
    if hasattr(type(module), _MARK):
        _move(module, _unswapped(type(module)))
