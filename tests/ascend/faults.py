"""What the Ascend checks refuse in a launch."""

import math

from .compiler import compile_call, lower
from .environments import COMPILERS

BUFFER = 192 * 1024
MARGIN = BUFFER // 10 // 32 * 32  # CANN's own builds of the compiler may need a little more
MOST_PROGRAMS = 65535


def with_margin(call, version):
    """The compiler reuses space only when it must, so a full buffer proves nothing until a part is taken away."""
    compiled = compile_call(call, version)
    return compile_call(call, version, MARGIN) if compiled.buffer_bytes > BUFFER - MARGIN else compiled


def faults(call, slow_because=""):
    found = []
    if math.prod(call.grid) > MOST_PROGRAMS:
        found.append(f"grid {call.grid} has more than {MOST_PROGRAMS} programs")
    if lower(call).drops_mask:
        found.append("dropped mask: only `index < bound` terms joined by & are kept")
    for version in COMPILERS:
        compiled = compile_call(call, version)
        own = [compiled.error] if compiled.error else []
        own += [f"fits only after a retry without {option}" for option in compiled.switched_off]
        if not own and ((tight := with_margin(call, version)).error or tight.switched_off):
            own.append(f"no margin: does not fit in nine tenths of the buffer ({tight.error or 'only after a retry'})")
        if not slow_because:
            own += [f"slow path: {path}" for path in compiled.slow]
        found += [f"{version}: {fault}" for fault in own]
    if any("overflow" in fault or "retry" in fault or "margin" in fault for fault in found):
        found.append(f"these compilers have {BUFFER} bytes: a plan with more `fp32_values` gets smaller tiles")
    return found
