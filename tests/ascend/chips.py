"""The chips that the checks compile for."""

from typing import NamedTuple

from .environments import COMPILERS


class AscendChip(NamedTuple):
    name: str
    compilers: tuple = COMPILERS  # those that know the name
    buffer: int = 192 * 1024  # what the compiler lets a kernel use
    has_registers: bool = False  # the 950 series computes in vector registers, and has a compiler program of its own


A2 = AscendChip("Ascend910B1")  # takes the whole sweep
A2_WITH_40_CORES = AscendChip("Ascend910B3")
A3 = AscendChip("Ascend910_9391")
A5 = AscendChip("Ascend950PR_9579", compilers=("1.2.0",), buffer=248 * 1024, has_registers=True)
