"""The tile planner: a pure function from a chip and a kernel's needs to tile sizes. Nothing is tuned at run time."""

import enum
from typing import NamedTuple

from .device import Chip

# A tenth of the Unified Buffer is left for what the compiler adds: per-row values, masks and padding.
_UB_SHARE = 0.9
# Ascend pads the last axis to 32 bytes.
_MIN_COLS = 16
# A row of this many fp32 values is a quarter of a multiprocessor's registers, and a norm's backward holds three.
_MAX_GPU_ROW = 16384
_MAX_GPU_GRID = 2**31 - 1


class Pattern(enum.Enum):
    MAP = enum.auto()  # elements are independent
    ROWS = enum.auto()  # reduces each row, so it wants the row whole
    SUMS = enum.auto()  # also sums over rows, in registers, so it wants few programs
    STREAM = enum.auto()  # reduces rows that are too long for any tile
    REREAD = enum.auto()  # the same, and then reads each row again, from the cache if it can
    COLUMNS = enum.auto()  # reduces each column of a few hundred rows


class Tiles(NamedTuple):
    rows: int
    cols: int
    programs: int  # at most this many; each loops over its share of the tiles
    warps: int = 4
    stages: int = 1  # how deep that loop's loads are pipelined

    def grid(self, tiles: int) -> int:
        return min(tiles, self.programs)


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


def plan_tiles(chip: Chip, pattern: Pattern, width: int, streamed: int, live: int) -> Tiles:
    """Tiles for rows of `width` elements.

    `streamed` is the bytes that the kernel loads and stores for each element, and `live` the number of fp32 values
    that it holds for each element beside them.
    """
    whole = max(ceil_pow2(width), _MIN_COLS)
    if chip.backend == "npu":
        fit = int(chip.buffer * _UB_SHARE) // (2 * streamed + 4 * live)  # what is streamed is double-buffered
        elements = max(ceil_pow2(fit + 1) // 2, _MIN_COLS)
        if pattern is Pattern.COLUMNS:
            cols = min(whole, elements, 128)
        else:
            cols = whole if pattern is not Pattern.MAP and whole <= elements else _snug(width, elements)
        return Tiles(elements // cols, cols, chip.cores)
    most_warps = 16 if chip.backend == "rocm" else 32  # 1024 threads
    if pattern is Pattern.MAP:
        cols = _snug(width, 1024)
        return Tiles(1024 // cols, cols, _MAX_GPU_GRID, 4)
    if pattern is Pattern.COLUMNS:
        rows = min(256, ceil_pow2(2 * chip.cores))
        return Tiles(rows, min(whole, 4096 // rows), _MAX_GPU_GRID, 8)
    if pattern is Pattern.STREAM:
        return Tiles(1, min(whole, 8192), _MAX_GPU_GRID, min(8, max(1, whole // 512)))
    if pattern is Pattern.REREAD:
        return Tiles(1, min(whole, 16384), _MAX_GPU_GRID, min(most_warps, max(1, whole // 512)))
    cols = whole if whole <= _MAX_GPU_ROW else 4096
    if pattern is Pattern.ROWS:
        elements = max(cols, 2048)
        return Tiles(elements // cols, cols, _MAX_GPU_GRID, min(elements // 512, 16, most_warps))
    elements = max(cols, 4096)
    resident = max(1, 8192 // elements)
    stages = max(1, min(3, 1 + chip.buffer // (resident * elements * streamed)))
    return Tiles(elements // cols, cols, resident * chip.cores, min(elements // 512, 16, most_warps), stages)
