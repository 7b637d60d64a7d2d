"""Giving one module another forward, by moving it to a generated subclass that has its class's name.

Unlike a forward set on the instance, that survives deepcopy, pickling, DataParallel and `kernelize`.
"""

import copyreg
import dataclasses
import functools
import warnings
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import nn

from .. import saving
from .._recognize.checkpoints import same_in_both_forwards
from .._recognize.hooks import attachment
from .._recognize.premises import Premises, premises_of
from .._recognize.probe import Function, ModuleClass
from .._runtime.private import is_bare
from .integrations.hub_layers import gives_way
from .stack.mixers import with_padding_back
from .wrappers import move_to_class, with_cell

Facts = TypeVar("Facts")
#: Why a patched forward ran the class's own.
OTHER_CALL = "its class has another forward or helper now, or it was called with other arguments than we probed"
HIDDEN_BY_DECORATOR = "a decorator hides its forward"
# On a generated subclass. Every copy of the package, of any release, knows such a class by the first.
_SWAP, _INSTALLED = "_liger_swap", "_liger_installed"


class Left(NamedTuple):
    """Why a module stays as it is."""

    reason: str


@dataclass(frozen=True)
class Swap(ABC, Generic[Facts]):
    """One way to patch a class. Its fields are the choices that were made for a module, and all that a pickle holds."""

    saved_as: ClassVar[str]  #: its name in a pickle
    #: Its fields that are the truth of the module's attribute of the same name. Setting that swaps the module anew.
    settings: ClassVar[tuple[str, ...]] = ()
    note: str = field(default="", compare=False, kw_only=True)  #: for the report

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        saving.register(cls.saved_as, lambda base, choices: blank_module(base, cls.from_choices(choices)))
        saving.register(f"{cls.saved_as} class", lambda base, choices: _patched_class(base, cls.from_choices(choices)))

    @property
    def switch(self) -> str:
        """The argument of `patch` that governs it."""
        return self.saved_as

    @abstractmethod
    def recognize(self, base: ModuleClass) -> Facts | Left:
        """What the class computes. The result is hashable."""

    @abstractmethod
    def attributes(self, base: ModuleClass, facts: Facts) -> dict[str, Any]:
        """The subclass's `forward`, and whatever else it has."""

    def premises(self, base: ModuleClass) -> Premises:
        """What the facts rest on. A forward of ours steps aside while they do not hold."""
        return premises_of(base)

    def choices(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.compare}

    @classmethod
    def from_choices(cls, choices: Mapping[str, Any]) -> "Swap[Facts]":
        return cls(**choices)


#: What is found for a module: None if it is of another kind.
Found = Swap[Any] | Left | None


class _Installed(NamedTuple):
    """What a generated subclass was made from."""

    kind: type
    facts: Any
    base: ModuleClass
    premises: Premises
    our_forward: Function


class _StandsForBase(ABCMeta):
    """The type of a generated subclass. It is an `ABCMeta`, so that others can still mix an abstract class in."""

    def __instancecheck__(cls, instance: object) -> bool:
        """A wrap policy that has taken its class from a patched model also serves an unpatched reference model."""
        return isinstance(instance, cls.__bases__) if _SWAP in vars(cls) else super().__instancecheck__(instance)


def _reduce_class(cls: type) -> Any:
    """Its name leads pickle to the plain class."""
    swap = vars(cls).get(_SWAP)
    if swap is None:  # somebody's subclass of ours
        return cls.__qualname__
    return saving.reduction(f"{swap.saved_as} class", *cls.__bases__, swap.choices())


@functools.cache
def _metaclass(of_base: type) -> Any:
    is_usual = issubclass(_StandsForBase, of_base)
    metaclass = _StandsForBase if is_usual else type(of_base.__name__, (_StandsForBase, of_base), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


class View:
    """Stands in for a module as `self`, with a few attributes replaced."""

    def __init__(self, module: nn.Module, replaced: Mapping[str, object]) -> None:
        self._viewed, self._replaced = module, replaced

    def __getattr__(self, name: str) -> object:
        return self._replaced[name] if name in self._replaced else getattr(self._viewed, name)


@functools.cache
def _subclass(base: ModuleClass, premises: Premises, swap: Swap[Facts], facts: Facts) -> ModuleClass:
    attributes = swap.attributes(base, facts)
    attributes["forward"] = with_padding_back(base, attributes["forward"])
    forward = attributes["forward"]
    signature = vars(forward).get("__signature__")
    functools.update_wrapper(forward, base.forward)
    if signature is not None:  # accelerate would follow the link when it unwraps, and so drop our forward
        del forward.__wrapped__
        forward.__signature__ = signature

    def __reduce_ex__(self: nn.Module, protocol: int) -> object:
        if _SWAP not in vars(type(self)):  # somebody's subclass of ours
            return object.__reduce_ex__(self, protocol)
        return saving.reduction(swap.saved_as, base, swap.choices(), state=self.__getstate__())

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and gives_way(self, value):
            vars(self).pop("forward", None)
        else:
            base.__setattr__(self, name, value)
        if name in swap.settings and bool(value) != getattr(swap, name):
            _swap_anew(self, swap.from_choices(swap.choices() | {name: bool(value)}))

    namespace: dict[str, object] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": __reduce_ex__,
        _SWAP: swap,
        _INSTALLED: _Installed(type(swap), facts, base, premises, forward),
    }
    if hasattr(base, "kernel_layer_name") or swap.settings:
        namespace["__setattr__"] = __setattr__
    of_base: Any = type(base)
    return _metaclass(of_base)(base.__name__, (base,), namespace | attributes)


def _patched_class(base: ModuleClass, swap: Swap[Any]) -> ModuleClass:
    facts = swap.recognize(base)
    if isinstance(facts, Left):  # a pickle's, under another release of its library
        warnings.warn(f"{base.__name__} is restored without its kernels: {facts.reason}.", stacklevel=1)
        return base
    return _subclass(base, swap.premises(base), swap, facts)  # type: ignore[arg-type]


def blank_module(base: ModuleClass, swap: Swap[Any]) -> nn.Module:
    """For a pickle or a copy to fill."""
    return object.__new__(_patched_class(base, swap))


def put(module: nn.Module, swap: Swap[Any]) -> None:
    cls = type(module)
    below = cls.__bases__[0]
    if cls.__name__ == f"Parametrized{below.__name__}":  # torch expects this subclass on top when it removes it
        move_to_class(module, _on_bases(cls, _patched_class(below, swap)))
    else:
        move_to_class(module, _patched_class(cls, swap))


def _on_bases(cls: type, *bases: type) -> Any:
    """A class with the same name and body. A metaclass that it only has from our subclass is left behind."""
    metaclass = type if isinstance(cls, _StandsForBase) else type(cls)
    own_class = CellType()  # where `super()` looks
    body = {name: with_cell(value, cls, own_class) for name, value in vars(cls).items()}
    return metaclass(cls.__name__, bases, body | {"__classcell__": own_class})


def _unswapped(cls: type) -> type:
    """FSDP2 and parametrizations put subclasses of their own on top of ours. Those are rebuilt without it."""
    if _SWAP in vars(cls):
        (base,) = cls.__bases__
        return base
    if not hasattr(cls, _SWAP):
        return cls
    return _on_bases(cls, *map(_unswapped, cls.__bases__))


def take_back(module: nn.Module) -> None:
    if hasattr(type(module), _SWAP):
        move_to_class(module, _unswapped(type(module)))


def _swap_anew(module: nn.Module, swap: Swap[Any]) -> None:
    take_back(module)
    if not isinstance(swap.recognize(type(module)), Left):
        put(module, swap)


def swap_of(module: nn.Module) -> Swap[Any] | None:
    return getattr(type(module), _SWAP, None)


def plain_class(module: nn.Module) -> ModuleClass:
    """The class that the module had when it was patched, or else has."""
    installed: _Installed | None = getattr(type(module), _INSTALLED, None)
    return type(module) if installed is None else installed.base


def runs_swap(module: nn.Module) -> bool:
    """False for a patched module whose own class has been given another forward since, or that another helper."""
    installed: _Installed | None = getattr(type(module), _INSTALLED, None)
    return installed is None or installed.premises.hold_for(module)


def facts_of(module: nn.Module, kind: type[Swap[Facts]]) -> Facts | None:
    """What the module's class computes, if its forward is that swap's."""
    installed: _Installed | None = getattr(type(module), _INSTALLED, None)
    is_ours = installed is not None and installed.kind is kind and type(module).forward is installed.our_forward
    return installed.facts if installed is not None and is_ours else None


@same_in_both_forwards
def fusable_facts(module: nn.Module, kind: type[Swap[Facts]], *, harmless_hooks: tuple[str, ...] = ()) -> Facts | str:
    """What the module computes, if a call would run only the forward of that swap, so that a caller may fuse it.

    Otherwise the reason, worded to follow the module's name.
    """
    cls = type(module)
    installed: _Installed | None = getattr(cls, _INSTALLED, None)
    if installed is None or installed.kind is not kind:
        return f"is a {cls.__name__}, which does not have our kernel"
    is_replaced = not installed.premises.hold_for(module) or cls.forward is not installed.our_forward
    if is_replaced or cls.__call__ is not nn.Module.__call__:
        return "has been given another forward"
    return installed.facts if is_bare(module) else attachment(module, harmless=harmless_hooks) or installed.facts
