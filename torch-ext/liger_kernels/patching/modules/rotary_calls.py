"""The rotary functions that a forward calls by their global names, and ours beside them under aliases."""

import dis
import functools
import re
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..._recognize.premises import Premises, premises_of
from ..._recognize.probe import Function, codes_in
from ..._recognize.rotary import RotaryFormula, rotary_formula
from ..wrappers import alias_for, with_aliases
from .rotary import replacement, tail_replacement

_ROTARY_NAME = re.compile(r"apply_\w*(rotary|rope)")


class Rotary(NamedTuple):
    name: str  #: among the globals of the model's file
    formula: RotaryFormula
    premises: Premises


class RotaryCaller(NamedTuple):
    """A global that is no rotation that we know, but calls some: for each axis of an image, say."""

    name: str
    rotaries: tuple[Rotary, ...]
    premises: Premises


@functools.cache
def _rotary_names(code: CodeType) -> list[str]:
    """Those that the code uses as globals and in no other way."""
    names = list(dict.fromkeys(name for each in codes_in(code) for name in each.co_names if _ROTARY_NAME.search(name)))
    instructions = [each for inner in codes_in(code) for each in dis.get_instructions(inner)] if names else []
    uses = [(each.argval, each.opname) for each in instructions if each.opcode in dis.hasname]
    return [name for name in names if {use for used, use in uses if used == name} == {"LOAD_GLOBAL"}]


def rotaries_called(function: object) -> dict[str, RotaryFormula | None]:
    if not isinstance(function, FunctionType):
        return {}
    return {name: rotary_formula(function.__globals__.get(name)) for name in _rotary_names(function.__code__)}


def known_rotaries(function: Any) -> tuple[Rotary, ...]:
    known = {name: formula for name, formula in rotaries_called(function).items() if formula is not None}
    return tuple(Rotary(name, formula, premises_of(function.__globals__[name])) for name, formula in known.items())


def rotary_callers(source: Function) -> tuple[RotaryCaller, ...]:
    unknown = {
        name: source.__globals__.get(name) for name, formula in rotaries_called(source).items() if formula is None
    }
    callers = [RotaryCaller(name, known_rotaries(each), premises_of(each)) for name, each in unknown.items()]
    return tuple(caller for caller in callers if caller.rotaries)


def unknown_rotaries(source: Function) -> str:
    served = {caller.name for caller in rotary_callers(source)}
    called = rotaries_called(source)
    return " and ".join(name for name, formula in called.items() if formula is None and name not in served)


def _install(namespace: dict[str, Any], called: Rotary | RotaryCaller, ours: object, kind: str = "") -> str:
    """Puts ours beside the global of that name, so that the code still sees what others change there."""
    alias = alias_for(f"{called.name}{kind}_{id(called.premises):x}")
    namespace.setdefault(alias, ours)
    return alias


def install_rotaries(namespace: dict[str, Any], rotaries: tuple[Rotary, ...]) -> dict[str, str]:
    return {each.name: _install(namespace, each, replacement(namespace, *each)) for each in rotaries}


def _caller_replacement(namespace: Mapping[str, Function], caller: RotaryCaller) -> Function:
    name, plain = caller.name, namespace[caller.name]
    ours = with_aliases(plain, install_rotaries(plain.__globals__, caller.rotaries))

    def call(*inputs: object, **named: object) -> object:
        is_as_recognized = namespace[name] is plain and caller.premises.hold_for()
        return (ours if is_as_recognized else namespace[name])(*inputs, **named)

    return call


def install_callers(namespace: dict[str, Any], callers: tuple[RotaryCaller, ...]) -> dict[str, str]:
    return {each.name: _install(namespace, each, _caller_replacement(namespace, each)) for each in callers}


def install_tail_rotaries(namespace: dict[str, Any], rotaries: tuple[Rotary, ...]) -> dict[str, str]:
    return {each.name: _install(namespace, each, tail_replacement(namespace, *each), kind="_tail") for each in rotaries}
