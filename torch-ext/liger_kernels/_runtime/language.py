"""Triton, or enough of a stand-in to import the package where there is none and the formulas serve."""

import os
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
    triton, tl = None, SimpleNamespace(constexpr=object)

if triton is not None and INTERPRETED:
    from .interpreter import repair

    repair()


def jit(function: Any) -> Any:
    """`triton.jit`. An argument named `n_*` counts tokens, so its value never causes another compilation."""
    if triton is None:
        return function
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in names if name.startswith("n_")])
