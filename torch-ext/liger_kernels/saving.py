"""What a pickle of one of our objects holds: a call of `liger_kernels.saving.restore`, with plain values.

It names no other file of this package, nor the id under which a Hub build was loaded. `_format_1.py` opens the pickles
that did. This file imports nothing else of the package.
"""

import copyreg
import importlib
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

__all__ = ["restore"]

FORMAT = 2
_STABLE_MODULE = "liger_kernels.saving"
Reduction = tuple[Callable[..., Any], tuple[object, ...], object]
_MAKERS: dict[str, Callable[..., object]] = {}


def restore(format: int, name: str, *arguments: Any) -> object:
    """What `pickle` and `torch.load` call to make one of our modules, or a patched one, before they fill it."""
    if format != FORMAT or name not in _MAKERS:
        raise ValueError(f"this liger_kernels cannot restore {name!r} of format {format!r}: upgrade it")
    return _MAKERS[name](*arguments)


restore.__module__ = _STABLE_MODULE


def _restore_by_its_name(*arguments: Any) -> object:
    """Every copy of the package allows the one name, and torch takes any of them. So all call the one that has it."""
    return importlib.import_module(_STABLE_MODULE).restore(*arguments)


# It makes only classes and blank objects. With `weights_only=True`, torch still fills only those that are allowed.
torch.serialization.add_safe_globals([(_restore_by_its_name, f"{_STABLE_MODULE}.restore")])


class _RestoreOfAnotherCopy:
    """Where the stable name belongs to another copy of the package: ours for `copy.deepcopy`, that name in a pickle."""

    __call__ = staticmethod(restore)

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (f"{_STABLE_MODULE}:restore",)


@cache
def _picklable_restore() -> Callable[..., object]:
    return restore if importlib.import_module(_STABLE_MODULE).restore is restore else _RestoreOfAnotherCopy()


def register(name: str, make: Callable[..., object]) -> None:
    """Once released, the name stays, and `make` goes on taking the same arguments."""
    _MAKERS[name] = make


def reduction(name: str, *arguments: object, state: object = None) -> Reduction:
    """For a `__reduce__`."""
    return _picklable_restore(), (FORMAT, name, *arguments), state


def _reduce_module(name: str, module: nn.Module) -> Reduction:
    return reduction(name, state=module.__getstate__())


def register_modules(path: str, namespace: ModuleType) -> None:
    """Each public module class is saved under its public name. A user's subclass is saved as any other class."""
    for name in namespace.__all__:
        cls = getattr(namespace, name)
        if isinstance(cls, type) and issubclass(cls, nn.Module):
            register(f"{path}.{name}", partial(object.__new__, cls))
            copyreg.pickle(cls, partial(_reduce_module, f"{path}.{name}"))
