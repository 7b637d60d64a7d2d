"""One vector core of a 910B: four pipes that each keep a clock, in cycles, and wait for each other by flags.

Left out: the launch, the L2 cache, bank conflicts, scalar arithmetic, the cost of short bursts, and the cube unit.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

SCALAR, VECTOR, LOAD, STORE = "S", "V", "MTE2", "MTE3"

# A vector op works in repeats of 256 bytes. The cycles for one are from the 910B1 tables of Huawei's mskpp, and an op
# that is not listed takes one for each tensor that it reads.
_REPEAT_BYTES = 256
_REPEAT_CYCLES = {"vdiv": 4, "vexp": 2, "vln": 2, "vsqrt": 2, "vsel": 2, "vreduce": 2}
# The cycles before an op's first repeat, and after its last until the result is ready, from PTO-ISA's cost model.
_START, _DRAIN = 14, 19


class Copier(NamedTuple):
    """A pipe between memory and the buffer, fitted to mskpp's tables."""

    pipe: str
    start: int  #: cycles
    peak: int  #: bytes a cycle


COPIERS = {"load": Copier(LOAD, 220, 46), "store": Copier(STORE, 140, 66)}


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    itemsize: float

    @property
    def size(self) -> float:
        return math.prod(self.shape) * self.itemsize

    @property
    def repeats(self) -> int:
        return math.prod(self.shape[:-1]) * math.ceil(math.prod(self.shape[-1:]) * self.itemsize / _REPEAT_BYTES)


class Flag(NamedTuple):
    source: str
    target: str
    event: int


class Core:
    def __init__(self) -> None:
        self.vector_cycles = 0.0
        self.bytes_by_burst: Counter[int] = Counter()  #: what is copied, by the bytes of one contiguous run
        self._busy_until: dict[str, float] = defaultdict(float)
        self._held_until: dict[str, float] = defaultdict(float)
        self._flags: dict[Flag, deque[float]] = defaultdict(deque)

    @property
    def cycles(self) -> float:
        return max(self._busy_until.values(), default=0.0)

    def _next_start(self, pipe: str) -> float:
        """The scalar pipe issues every op, so all wait when it does."""
        return max(clock[name] for clock in (self._busy_until, self._held_until) for name in (pipe, SCALAR))

    def _finished(self, pipe: str) -> float:
        return max(self._next_start(pipe), self._busy_until[pipe] + (_DRAIN if pipe == VECTOR else 0))

    def _work(self, pipe: str, cycles: float) -> None:
        self._busy_until[pipe] = self._next_start(pipe) + cycles

    def access_scalar(self, *, in_memory: bool) -> None:
        self._work(SCALAR, COPIERS["load"].start if in_memory else 1)

    def copy(self, copier: Copier, buffer: Buffer, burst: int) -> None:
        self.bytes_by_burst[burst] += int(buffer.size)
        at_peak = buffer.size / copier.peak
        self._work(copier.pipe, max(copier.start + at_peak / 2, at_peak))

    def compute(self, op: str, buffers: Sequence[Buffer]) -> None:
        """`buffers` are the op's inputs and its result. A reduction halves its input, down to one repeat."""
        repeats = max(buffer.repeats for buffer in buffers)
        halvings = math.ceil(math.log2(max(repeats, 1))) if op == "vreduce" else 0
        cycles = _START + halvings * (_START + _DRAIN) + repeats * _REPEAT_CYCLES.get(op, max(1, len(buffers) - 1))
        self.vector_cycles += cycles
        self._work(VECTOR, cycles)

    def barrier(self, pipe: str) -> None:
        if pipe == "ALL":
            self._busy_until[SCALAR] = max(self._next_start(SCALAR), self.cycles)
        else:
            self._busy_until[pipe] = self._finished(pipe)

    def set_flag(self, flag: Flag) -> None:
        self._flags[flag].append(self._finished(flag.source))

    def wait_flag(self, flag: Flag) -> None:
        if not self._flags[flag]:
            raise RuntimeError(f"nothing has set {flag}: the model has lost step with the kernel")
        self._held_until[flag.target] = max(self._held_until[flag.target], self._flags[flag].popleft())
