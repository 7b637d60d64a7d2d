"""transformers' expert and tensor parallelism. Each gives the experts a forward that exchanges tokens around their own.

It holds their own as a bound method, which therefore has to follow the module to its new class.
"""

from collections.abc import Iterator
from types import CellType, MethodType
from typing import NamedTuple

from torch import nn

from ..._recognize.probe import Function, module_of_code

_PARALLEL = "transformers.distributed."
_IN_IMPLEMENTATION = "experts_forward"


class _Place(NamedTuple):
    holder: object
    attribute: str


def _in_implementation(implementation: object) -> Iterator[_Place]:
    """An `EPImplementation` may choose among others, which it holds."""
    if not isinstance(implementation, nn.Module) and _IN_IMPLEMENTATION in getattr(implementation, "__dict__", ()):
        yield _Place(implementation, _IN_IMPLEMENTATION)
        for value in vars(implementation).values():
            yield from _in_implementation(value)


def _places_of(module: nn.Module, forward: Function) -> list[_Place]:
    """Where the parallel forward of these experts holds that one."""
    parallel = vars(module).get("forward")
    if not module_of_code(parallel).startswith(_PARALLEL) or not hasattr(module, "_apply_gate"):
        return []
    places: list[_Place] = []
    for cell in getattr(parallel, "__closure__", None) or ():
        if cell != CellType():
            places += [_Place(cell, "cell_contents"), *_in_implementation(cell.cell_contents)]
    bound = MethodType(forward, module)
    return [place for place in places if isinstance(held := getattr(*place), MethodType) and held == bound]


def calls_class_forward(module: nn.Module) -> bool:
    """Whether these are experts whose parallel forward calls their class's."""
    return bool(_places_of(module, type(module).forward))


def follow_class(module: nn.Module, old: Function) -> None:
    """Puts the forward of the module's class where its parallel forward holds the old one."""
    for holder, attribute in _places_of(module, old):
        setattr(holder, attribute, MethodType(type(module).forward, module))
