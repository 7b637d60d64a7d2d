"""Telling a forward that only holds a hook's place from one that computes something.

It reads the bytecode, because a script's source may be gone and running it could have effects.
"""

import builtins
import dis
from types import FunctionType

_BOOKKEEPING = ("RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_IDLE = ("LOAD_CONST", "POP_TOP", "RETURN_VALUE", "RETURN_CONST")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def is_placeholder(function: object) -> bool:
    """Whether it does nothing, or takes no branch and ends by returning or raising "not implemented"."""
    if not isinstance(function, FunctionType):
        return False
    steps = [step for step in dis.get_instructions(function) if step.opname not in _BOOKKEEPING]
    if any(step.opcode in _JUMPS for step in steps) or sum(step.opname in _EXITS for step in steps) != 1:
        return False
    if all(step.opname in _IDLE and step.argval in (None, ...) for step in steps if step.opname != "DELETE_FAST"):
        return True
    verdict = _value_loaded(function, _start_of_last_statement(steps))
    kind = verdict if isinstance(verdict, type) else type(verdict)
    return verdict is NotImplemented or issubclass(kind, NotImplementedError)


def _start_of_last_statement(steps: list[dis.Instruction]) -> dis.Instruction:
    """A statement starts where the stack is empty. In `raise Error(message)`, its first step loads `Error`."""
    start, depth = steps[0], 0
    for step in steps:
        if depth == 0 or start.opname == "PUSH_NULL":
            start = step
        depth += dis.stack_effect(step.opcode, step.arg)
    return start


def _value_loaded(function: FunctionType, step: dis.Instruction) -> object:
    """What the step loads from outside the function, or None."""
    if step.opname == "LOAD_GLOBAL":
        return function.__globals__.get(step.argval, getattr(builtins, step.argval, None))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[step.argval].cell_contents if step.opname == "LOAD_DEREF" and step.argval in cells else None
