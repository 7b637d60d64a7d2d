"""The cost of a launch on a whole chip, from that of its first program. All times are in cycles."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..capture import Call
from ..compiler import bind
from .core import Core
from .hivm import hivm_of, parse
from .walk import Walk

CORES = 48
# What all cores together move in a cycle. `npu_rms_norm` has a published 107 µs for 8192 x 4096 in bf16, at 1.8 GHz.
_BYTES_A_CYCLE = 2 * 8192 * 4096 * 2 / (107 * 1800)


class Cost(NamedTuple):
    time: float  #: the longer of `memory` and a core's own time, with every wait between its pipes
    vector: float  #: for which a core's vector unit is busy
    memory: float  #: for all programs' copies, at the chip's bandwidth
    bytes_by_burst: Counter[int]  #: what is copied, by the bytes of one contiguous run

    @property
    def burst(self) -> int:
        """The length of the runs in which the most bytes are copied."""
        return self.bytes_by_burst.most_common(1)[0][0]


def memory_time(n_bytes: float) -> float:
    return n_bytes / _BYTES_A_CYCLE


def estimate(call: Call) -> Cost:
    function, (source, _) = parse(hivm_of(call)), bind(call)
    given = [call.named[name] for name in call.kernel.arg_names if name not in source.constants]
    given += [*call.grid, 1, 1][:3]
    integers = [value if isinstance(value, int) else 0 for value in given]
    core = Core()
    Walk(core, dict(zip(function.parameters, integers, strict=True))).run(function.body)
    programs = math.prod(call.grid)
    turns = math.ceil(programs / CORES)
    copied = Counter({burst: size * programs for burst, size in core.bytes_by_burst.items()})
    memory = memory_time(copied.total())
    return Cost(max(core.cycles * turns, memory), core.vector_cycles * turns, memory, copied)


def in_sequence(costs: Sequence[Cost]) -> Cost:
    return Cost(
        time=sum(cost.time for cost in costs),
        vector=sum(cost.vector for cost in costs),
        memory=sum(cost.memory for cost in costs),
        bytes_by_burst=sum((cost.bytes_by_burst for cost in costs), Counter()),
    )
