"""Read buffer use and slow paths from the Ascend compiler's IR."""

import math
import re


def holding(linalg, size):
    """The kernel with `size` more bytes of the buffer in use: loaded before its first step, stored after its last."""
    count = size // 4
    local, outside = f"memref<{count}xf32>", f"memref<{count}xf32, strided<[1]>>"
    view = f"offset: [0], sizes: [{count}], strides: [1] : memref<?xf32> to {outside}"
    load = f"""
    %spare_view = memref.reinterpret_cast %spare to {view}
    %spare_buffer = memref.alloc() : {local}
    memref.copy %spare_view, %spare_buffer : {outside} to {local}
    %spare_held = bufferization.to_tensor %spare_buffer restrict writable : {local}"""
    store = f"""
    bufferization.materialize_in_destination %spare_held in writable %spare_view
        : (tensor<{count}xf32>, {outside}) -> ()"""
    linalg, starts = re.subn(r"(func\.func .*?%arg1: [^,]*, )(.*)", rf"\1%spare: memref<?xf32>, \2{load}", linalg)
    linalg, ends = re.subn(r"\n    return\n", rf"{store}\g<0>", linalg)
    assert starts == 1 and ends >= 1, "expected one function"
    return linalg


def buffer_bytes(hivm):
    """The end of the highest allocation in the Unified Buffer."""
    top = 0
    pattern = r"pointer_cast\((.*?)\) : memref<((?:\d+x)*)[a-z]+(\d+), #hivm.address_space<ub>"
    for addresses, shape, bits in re.findall(pattern, hivm):
        size = math.prod(map(int, re.findall(r"\d+", shape))) * int(bits) // 8
        top = max(top, size + max(map(int, re.findall(r"%c(\d+)_i64", addresses))))
    return top


def slow_accesses(linalg):
    found = set()
    if "DiscreteMemAccess" in linalg or "ExtractedLoadOrStore" in linalg:
        found.add("gather")
    for sizes, strides in re.findall(r"reinterpret_cast .* sizes: \[(.*?)\], strides: \[(.*?)\]", linalg):
        if sizes.split(", ")[-1] != "1" and strides.split(", ")[-1] != "1":
            found.add("stride on the last axis")
    return found


def slow_loops(hivm):
    """Loops that the compiler made to do a tile's work piecemeal. They count in `index`, the kernel's own in i32."""
    found, loops = set(), []
    for line in hivm.splitlines():
        indent = len(line) - len(line.lstrip())
        if "scf.for " in line:
            loops.append((indent, not re.search(r": i(32|64) \{", line), set()))
        elif loops and indent == loops[-1][0] and line.lstrip().startswith("}"):
            _, made_by_compiler, ops = loops.pop()
            if made_by_compiler and ops & {"memref.load", "memref.store"}:
                work = sorted(op for op in ops if op.startswith(("arith.", "math.")))
                found.add(f"scalar loop ({', '.join(work) or 'copy'})")
            elif made_by_compiler and ops & {"hivm.hir.load", "hivm.hir.store"}:
                found.add("row-by-row copy")
        elif loops:
            loops[-1][2].update(re.findall(r"\b(?:memref|arith|math|hivm\.hir)\.\w+", line))
    return found
