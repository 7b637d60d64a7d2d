"""The tile planner: a pure function from a chip and a kernel's needs to tile sizes. Nothing is tuned at run time."""

import enum
from typing import NamedTuple

from .device import Chip
from .language import triton

# A tenth of the Unified Buffer is left for what the compiler adds: per-row values, masks and padding.
_UB_SHARE = 0.9
# Ascend pads the last axis to 32 bytes.
_MIN_COLS = 16
# Its vector unit takes this many fp32 values at once.
_VECTOR = 64
# triton-ascend takes an `arange` of any length. Upstream Triton, whose interpreter also runs these plans, does not.
_ANY_LENGTH = triton is not None and "ascend" in triton.backends.backends
# A row of this many fp32 values is a quarter of a multiprocessor's registers, and a norm's backward holds three.
_MAX_GPU_ROW = 16384
MAX_GPU_GRID = 2**31 - 1


class Pattern(enum.Enum):
    MAP = enum.auto()  # elements are independent
    ROWS = enum.auto()  # reduces each row, so it wants the row whole
    HEADS = enum.auto()  # a token's heads, whole if they fit, all combined with one row of a table
    NORMED_HEADS = enum.auto()  # the same with weights, which a program should load once for many tokens
    HEAD_SUMS = enum.auto()  # also sums over the tokens, in registers
    SUMS = enum.auto()  # also sums over rows, in registers, so it wants few programs
    STREAM = enum.auto()  # reduces rows that are too long for any tile
    SWEEP = enum.auto()  # the same with little arithmetic, and only once the row has ended
    COLUMNS = enum.auto()  # reduces each column of a few hundred rows
    WINDOW = enum.auto()  # walks down its columns a row at a time, and holds the last few rows


class Tiles(NamedTuple):
    rows: int
    cols: int
    programs: int  # at most this many; each loops over its share of the tiles
    warps: int = 4
    stages: int = 1  # how deep that loop's loads are pipelined
    keep: bool = True  # whether a program keeps what all its tiles share, such as a weight, or loads it for each
    unroll: int = 9  # the longest loop over loads to unroll, so that they are in flight together
    unfused: bool = False  # whether each operation is a pass of its own over the tile, and each copy slow to start

    def grid(self, tiles: int) -> int:
        return min(tiles, self.programs)


class Packed(NamedTuple):
    """What Ascend's compiler needs for an element of an unpadded tile, when it reuses all the space that it can.

    To measure it, raise it until tests/ascend/faults.py finds no fault in the widest tile that it allows.
    """

    bytes: int
    of_kept: int = 0  #: how many of those a kernel saves by loading a weight for each tile

    @classmethod
    def at_most(cls, *, streamed: int, fp32_values: int) -> "Packed":
        """For a form that has not been measured: as if nothing were reused."""
        return cls(2 * streamed + 4 * fp32_values)  # what is streamed is double-buffered


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _snug(width: int, most: int) -> int:
    """The widest column tile that pads the row by an eighth at most, if it can stay at 128 columns or more."""
    cols = min(max(ceil_pow2(width), _MIN_COLS), most)
    while cols > 128 and -width % cols > width // 8:
        cols //= 2
    return cols


def _floor_pow2(n: int) -> int:
    return max(1, ceil_pow2(n + 1) // 2)


def _for_ascend(chip: Chip, pattern: Pattern, width: int, whole: int, streamed: int, fp32_values: int) -> Tiles:
    fit = int(chip.buffer * _UB_SHARE) // Packed.at_most(streamed=streamed, fp32_values=fp32_values).bytes
    elements = max(_floor_pow2(fit), _MIN_COLS)
    if pattern is Pattern.COLUMNS:
        cols = min(whole, elements, 128)
    elif pattern is Pattern.WINDOW:
        cols = elements = _snug(width, elements)
    else:
        cols = whole if pattern is not Pattern.MAP and whole <= elements else _snug(width, elements)
    # triton-ascend 3.2 crashes on unrolled masks.
    return Tiles(elements // cols, cols, programs=chip.cores, unroll=1, unfused=True)


def _unpadded(chip: Chip, width: int, packed: Packed) -> Tiles | None:
    """Tiles exactly as wide as the rows, where that is no power of two and a row fits.

    Ascend computes on padding as on data. It also zeroes the padding first, and the load waits for that.
    """
    if not _ANY_LENGTH or width % _VECTOR or width in (0, ceil_pow2(width)):
        return None
    room = int(chip.buffer * _UB_SHARE) // width
    if room < packed.bytes - packed.of_kept:
        return None
    rows, keep = max(1, room // packed.bytes), room >= packed.bytes
    return Tiles(rows, width, programs=chip.cores, keep=keep, unroll=1, unfused=True)


def _for_gpu(chip: Chip, pattern: Pattern, width: int, whole: int, streamed: int, fp32_values: int) -> Tiles:
    """The figures are times over the bandwidth floor, in bf16 on an H200."""
    if pattern is Pattern.MAP:  # 0.98, and within 0.02 of that from 512 to 2048 elements
        cols = _snug(width, 1024)
        return Tiles(1024 // cols, cols, MAX_GPU_GRID, warps=4)
    if pattern is Pattern.COLUMNS:
        rows = min(256, ceil_pow2(2 * chip.cores))
        return Tiles(rows, min(whole, 4096 // rows), MAX_GPU_GRID, warps=8)
    if pattern is Pattern.WINDOW:  # 1.23, or 1.45 with two columns for a thread and 2.7 without the pipeline
        cols = _snug(width, 512) if chip.backend != "cpu" else min(whole, 16384)
        warps = min(max(1, cols // 128), 4)
        return Tiles(1, cols, 16 // warps * chip.cores, warps, stages=3, unroll=4)
    if pattern is Pattern.STREAM:  # 1.01 for a row's statistics; 1.12 without the pipeline, 1.54 with 8192 columns
        cols = min(whole, 2048 if chip.backend != "cpu" else 16384)
        return Tiles(1, cols, MAX_GPU_GRID, warps=max(1, cols // 512), stages=3)
    if pattern is Pattern.SWEEP:  # 2% less than with 2048 columns
        cols = min(whole, 8192)
        stages = min(3, 1 + chip.buffer // (cols * streamed))
        return Tiles(1, cols, MAX_GPU_GRID, warps=max(1, cols // 512), stages=stages)

    cols = whole if whole <= _MAX_GPU_ROW else 4096
    if pattern is Pattern.HEADS:
        elements = max(cols, 4096 if fp32_values <= 4 else 1024)  # with three tables, 1.14 for 1024 and 1.34 for 4096
        return Tiles(elements // cols, cols, MAX_GPU_GRID, warps=min(max(2, elements // 1024), 16))
    if pattern in (Pattern.NORMED_HEADS, Pattern.HEAD_SUMS):
        # Forward 1.10, or 1.42 with a program for each token. Backward 1.2, or 2.0 with 2 warps or two tiles for q.
        programs = (3 if pattern is Pattern.HEAD_SUMS else 8) * chip.cores
        return Tiles(max(1, 4096 // cols), cols, programs, warps=4, stages=min(3, 1 + chip.buffer // (4096 * streamed)))
    if pattern is Pattern.ROWS:
        # 32 or more elements for a thread, so that few warps share a reduction: at width 5120, 1.05 with 4
        # warps and 1.76 with 16.
        rows = max(1, 2048 // cols)
        return Tiles(rows, cols, MAX_GPU_GRID, warps=_floor_pow2(rows * min(width, cols) // 1024), keep=False)
    # Each multiprocessor works on 8192 elements, 32 for a thread, with the next two tiles on their way: 1.08 at
    # width 4096, and 1.12 at best without the pipeline. Rows of 512 to 2048 do better in small programs (1.16
    # against 1.30), and a padded row needs one more tile in flight (1.08 against 1.24 at width 5120). A row of 16384
    # leaves no registers for the weight (1.08 without it, 1.18 with), and gains nothing from a pipeline.
    elements = 2048 if 512 <= cols <= 2048 else max(cols, 8192)
    resident = max(1, 8192 // elements)
    stages = 1 if elements > 8192 else 4 if 4 * width <= 3 * cols else 3
    stages = min(stages, 1 + chip.buffer // (resident * elements * streamed))
    warps = min(elements // (1024 if fp32_values <= 6 else 512), 16)
    return Tiles(elements // cols, cols, resident * chip.cores, warps, stages, keep=elements <= 8192)


def plan_tiles(
    chip: Chip, pattern: Pattern, width: int, *, streamed: int, fp32_values: int, packed: Packed | None = None
) -> Tiles:
    """Tiles for rows of `width` elements.

    `streamed` is the bytes that the kernel loads and stores for each element, and `fp32_values` the number of those
    that it holds for each element beside them, temporaries included. Only the Ascend sweep tells if that is too few.

    A kernel that says how it is `packed` may get tiles that are no power of two.
    """
    whole = max(ceil_pow2(width), _MIN_COLS)
    if chip.backend != "npu":
        return _for_gpu(chip, pattern, width, whole, streamed, fp32_values)
    unpadded = _unpadded(chip, width, packed) if packed else None
    return unpadded or _for_ascend(chip, pattern, width, whole, streamed, fp32_values)
