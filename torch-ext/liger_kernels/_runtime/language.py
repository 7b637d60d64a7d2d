"""Triton, or enough of a stand-in to import the package where there is none and the references serve."""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

INTERPRETED = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes")

try:
    triton: Any = import_module("triton")
    tl: Any = import_module("triton.language")
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    triton, tl = None, SimpleNamespace(constexpr=int)

if triton is not None and INTERPRETED:
    from .interpreter import repair

    repair()


def jit(function: Callable[..., object]) -> Any:
    """`triton.jit`. An argument named `n_*` counts tokens, so its value never causes another compilation."""
    if triton is None:
        return function
    names = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in names if name.startswith("n_")])
