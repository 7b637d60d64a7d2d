"""What the Ascend checks refuse in a launch."""

import math

from .chips import A2
from .compiler import compile_call, lower

BUFFER = A2.buffer
MOST_PROGRAMS = 65535


def with_margin(call, version, chip=A2):
    """The compiler reuses space only when it must, so a full buffer proves nothing until a part is taken away."""
    margin = chip.buffer // 10 // 32 * 32  # CANN's own builds of the compiler may need a little more
    compiled = compile_call(call, version, chip=chip)
    return compile_call(call, version, margin, chip) if compiled.buffer_bytes > chip.buffer - margin else compiled


def faults(call, slow_because="", chip=A2):
    found = []
    if math.prod(call.grid) > MOST_PROGRAMS:
        found.append(f"grid {call.grid} has more than {MOST_PROGRAMS} programs")
    if lower(call, chip).drops_mask:
        found.append("dropped mask: only `index < bound` terms joined by & are kept")
    for version in chip.compilers:
        compiled = compile_call(call, version, chip=chip)
        own = [compiled.error] if compiled.error else []
        own += [f"fits only after a retry without {option}" for option in compiled.switched_off]
        if not own and ((tight := with_margin(call, version, chip)).error or tight.switched_off):
            own.append(f"no margin: does not fit in nine tenths of the buffer ({tight.error or 'only after a retry'})")
        if not slow_because:
            own += [f"slow path: {path}" for path in compiled.slow]
        found += [f"{version}: {fault}" for fault in own]
    if any("overflow" in fault or "retry" in fault or "margin" in fault for fault in found):
        found.append(f"{chip.name} has {chip.buffer} bytes: a plan with more `fp32_values` gets smaller tiles")
    return found
