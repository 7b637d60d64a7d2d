"""The product and the weight's gradient. One program makes the whole sum of a tile, so each repeats to the bit."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store


@jit
def _rows_of(ENDS, group):
    """The group's first row, and how many it has."""
    start = tl.where(group > 0, tl.load(ENDS + tl.maximum(group - 1, 0)), 0)
    return start, tl.load(ENDS + group) - start


@jit
def _group_of(ENDS, band, GROUPS: tl.constexpr, BISECTIONS: tl.constexpr, M: tl.constexpr):
    """A band is M rows of one group. Group g's begin at number `start // M + g`, which leaves room for all."""
    group = 0
    for step in tl.static_range(BISECTIONS):
        later = tl.minimum(group + (1 << (BISECTIONS - 1 - step)), GROUPS - 1)
        group = tl.where(tl.load(ENDS + later - 1) // M + later <= band, later, group)
    return group


@jit
def grouped_gemm_kernel(
    X,
    W,
    ENDS,
    OUT,
    n_bands,
    GROUPS: tl.constexpr,
    BISECTIONS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUTS_FIRST: tl.constexpr,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Each group's rows of X times its matrix of W, into OUT or with ADD onto it."""
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    rows, inner = tl.arange(0, M)[:, None], tl.arange(0, K)
    for tile in range(tl.program_id(0), n_bands * ACROSS, tl.num_programs(0)):
        band, cols = tile // ACROSS, tile % ACROSS * N + tl.arange(0, N)
        group = _group_of(ENDS, band, GROUPS, BISECTIONS, M)
        start, count = _rows_of(ENDS, group)
        before = (band - start // M - group) * M
        if before < count:
            first, live = tl.cast(start + before, tl.int64), rows < count - before
            x_rows, matrix = X + first * INPUTS, W + tl.cast(group, tl.int64) * (INPUTS * OUTPUTS)
            total = tl.zeros((M, N), tl.float32)
            for k in tl.range(0, INPUTS, K, num_stages=STAGES):
                inputs = k + inner
                x = tl.load(x_rows + rows * INPUTS + inputs[None, :], live & (inputs[None, :] < INPUTS), 0.0)
                if OUTPUTS_FIRST:
                    inside = (cols[:, None] < OUTPUTS) & (inputs[None, :] < INPUTS)
                    w = tl.trans(tl.load(matrix + cols[:, None] * INPUTS + inputs[None, :], inside, 0.0))
                else:
                    inside = (inputs[:, None] < INPUTS) & (cols[None, :] < OUTPUTS)
                    w = tl.load(matrix + inputs[:, None] * OUTPUTS + cols[None, :], inside, 0.0)
                total = tl.dot(x, w, total, input_precision=PRECISION)
            out, written = OUT + first * OUTPUTS + rows * OUTPUTS + cols[None, :], live & (cols[None, :] < OUTPUTS)
            if ADD:
                total += load(out, written)
            store(out, total, written)


@jit
def grouped_gemm_weight_kernel(
    X,
    DY,
    ENDS,
    OUT,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Each group's rows of X, transposed, times its rows of DY."""
    DOWN: tl.constexpr = (INPUTS + M - 1) // M
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    rows = tl.arange(0, K)[:, None]
    for tile in range(tl.program_id(0), GROUPS * DOWN * ACROSS, tl.num_programs(0)):
        group = tile // (DOWN * ACROSS)
        inputs, outputs = tile // ACROSS % DOWN * M + tl.arange(0, M), tile % ACROSS * N + tl.arange(0, N)[None, :]
        start, count = _rows_of(ENDS, group)
        total = tl.zeros((M, N), tl.float32)
        for before in tl.range(0, count, K, num_stages=STAGES):
            first, live = tl.cast(start + before, tl.int64), rows < count - before
            x = tl.load(X + first * INPUTS + rows * INPUTS + inputs[None, :], live & (inputs[None, :] < INPUTS), 0.0)
            dy = tl.load(DY + first * OUTPUTS + rows * OUTPUTS + outputs, live & (outputs < OUTPUTS), 0.0)
            total = tl.dot(tl.trans(x), dy, total, input_precision=PRECISION)
        matrix = OUT + tl.cast(group, tl.int64) * (INPUTS * OUTPUTS)
        store(matrix + inputs[:, None] * OUTPUTS + outputs, total, (inputs[:, None] < INPUTS) & (outputs < OUTPUTS))
