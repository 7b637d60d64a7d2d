"""Steps through one program's HIVM, and gives its work to a core.

Only integers and shapes are followed. A number that is loaded counts as 0, and a comparison of floats as true.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .core import COPIERS, Buffer, Core, Flag
from .hivm import Operation

Value = int | tuple[int, ...] | None  # a number, or a buffer's shape


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _quotient,
    "remsi": lambda a, b: a - b * _quotient(a, b),
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "select": lambda condition, a, b: a if condition else b,
    "cmpf": lambda a, b: True,
    **dict.fromkeys(("index_cast", "index_castui", "extsi", "extui", "trunci"), int),
}
_FREE = ("math.", "annotation.", "hivm.hir.get_block_idx", "hivm.hir.set_mask_norm", "return")


class _Type(NamedTuple):
    shape: tuple[int | None, ...]  #: None for a size that is known only at run time
    itemsize: float


@functools.cache
def _memref_types(text: str) -> list[_Type]:
    found = re.findall(r"memref<((?:[\d?]+x)*)[a-z]+(\d*)", text.partition("temp_buffer")[0])
    return [
        _Type(tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1]), int(bits or 64) / 8)
        for sizes, bits in found
    ]


@functools.cache
def _affine_map(text: str) -> Callable[..., list[int]]:
    dimensions, symbols, results = re.search(r"affine_map<\((.*?)\)(?:\[(.*?)\])? -> \((.*)\)>", text).groups()
    results = results.replace("floordiv", "//").replace("mod", "%")
    return eval(f"lambda {', '.join(filter(None, (dimensions, symbols)))}: [{results}]")


def _arithmetic(name: str, text: str, operands: Sequence[Value]) -> int:
    if name == "constant":
        literal = text.split()[0]
        return int(literal) if literal.lstrip("-").isdecimal() else literal == "true"
    if name == "cmpi":
        return getattr(operator, text.partition(",")[0][-2:])(*operands)
    if name in _ON_INTEGERS:
        return _ON_INTEGERS[name](*operands)
    if name.endswith(("f", "fp", "bitcast", "tosi")):
        return 0
    raise NotImplementedError(f"no model of arith.{name}")


def _buffers(text: str, operands: Sequence[Value]) -> list[Buffer]:
    shapes = [operand for operand in operands if isinstance(operand, tuple)]
    return [Buffer(shape, kind.itemsize) for shape, kind in zip(shapes, _memref_types(text), strict=False)]


class Walk:
    def __init__(self, core: Core, values: dict[str, Value]) -> None:
        self.core, self.values = core, values

    def run(self, block: Sequence[Operation]) -> list[Value]:
        """What the block yields."""
        for operation in block:
            operands = [self.values.get(name) for name in operation.operands]
            if operation.name == "scf.yield":
                return operands
            if operation.name == "scf.for":
                results = self._loop(operation, operands)
            elif operation.name == "scf.if":
                otherwise = operation.regions[1] if len(operation.regions) > 1 else []
                results = self.run(operation.regions[0] if operands[0] else otherwise)
            else:
                results = [self._step(operation, operands)]
            self.values.update(zip(operation.results, results, strict=False))
        return []

    def _loop(self, loop: Operation, operands: Sequence[Value]) -> list[Value]:
        """Its line names the counter, the start, the end and the step, then each carried value and its first."""
        counter, carried_names = loop.operands[0], loop.operands[4::2]
        (start, end, step), carried = operands[1:4], operands[5::2]
        for index in range(start, end, step):
            self.values[counter] = index
            self.values.update(zip(carried_names, carried, strict=True))
            carried = self.run(loop.regions[0])
        return carried

    def _step(self, operation: Operation, operands: Sequence[Value]) -> Value:
        (dialect, _, name), text = operation.name.rpartition("."), operation.text
        if dialect == "arith":
            return _arithmetic(name, text, operands)
        if dialect == "affine":
            return (min if name == "min" else max)(_affine_map(text)(*operands))
        if name == "bitcast":
            return operands[0]
        if operation.name in ("memref.load", "memref.store"):
            self.core.access_scalar(in_memory="<gm>" in text)
        elif dialect == "memref" or name == "pointer_cast":
            return self._shape(name, text, operands)
        elif name in ("set_flag", "wait_flag", "pipe_barrier"):
            self._synchronise(name, text, operands)
        elif dialect == "hivm.hir" and name in COPIERS:
            source, target = _buffers(text, operands)[:2]
            in_memory = source if name == "load" else target
            self.core.copy(COPIERS[name], in_memory, burst=int(in_memory.shape[-1] * in_memory.itemsize))
        elif dialect == "hivm.hir" and (name == "copy" or name.startswith("v")):
            self.core.compute(name, _buffers(text, operands))
        elif not operation.name.startswith(_FREE):
            raise NotImplementedError(f"no model of {operation.name}")
        return 0

    def _shape(self, name: str, text: str, operands: Sequence[Value]) -> Value:
        declared = _memref_types(text)[-1].shape
        if None not in declared:
            return declared
        if name == "cast":
            return operands[0]
        if name == "collapse_shape":
            groups = re.findall(r"\[([\d, ]+)\]", text.partition(":")[0])
            return tuple(math.prod(operands[0][int(axis)] for axis in group.split(",")) for group in groups)
        sizes = re.search(r"(?:\] |sizes: |output_shape )\[(.*?)\]", text)[1].split(", ")
        return tuple(self.values[size] if size.startswith("%") else int(size) for size in sizes)

    def _synchronise(self, name: str, text: str, operands: Sequence[Value]) -> None:
        pipes = re.findall(r"PIPE_(\w+)", text)
        if name == "pipe_barrier":
            self.core.barrier(pipes[0])
            return
        event = operands[0] if operands else int(re.search(r"EVENT_ID(\d+)", text)[1])
        (self.core.set_flag if name == "set_flag" else self.core.wait_flag)(Flag(pipes[0], pipes[1], event))
