"""What the table estimates: ops at real models' shapes, forward and backward in bf16, each with its target."""

from typing import NamedTuple

import torch

import liger_kernels as lk
from liger_kernels.ops.token_stats.passes import backward_in_place
from liger_kernels.ops.token_stats.reference import COLUMNS, StatsOptions

from ..cases.case import Case
from ..cases.step import labels, projections, rope, rope_heads_first

TOKENS = 8192


class Model(NamedTuple):
    width: int
    mlp: int
    heads: tuple[int, int, int]  #: of q, of k, their size
    vocabulary: int


MODELS = (
    Model(896, 4864, (14, 2, 64), 151936),  # Qwen2.5 0.5B
    Model(1536, 8960, (12, 2, 128), 151936),  # Qwen2.5 1.5B
    Model(2560, 9728, (32, 8, 128), 151936),  # Qwen3 4B
    Model(3584, 18944, (28, 4, 128), 152064),  # Qwen2.5 7B
    Model(4096, 14336, (32, 8, 128), 128256),  # Llama 3 8B
    Model(5120, 25600, (64, 8, 128), 151936),  # Qwen3 32B
    Model(7168, 20480, (56, 8, 128), 64000),  # Yi 34B
)


class Workload(NamedTuple):
    case: Case
    size: int | tuple[int, int, int]
    least_bytes: int  #: what both passes must read and write of the tensors that grow with the tokens
    target: float  #: for the estimate, over the memory time of those bytes
    least_burst: int = 0


def _workloads(name, run, sizes, *, passes_over, target, elements=int, least_burst=0) -> list[Workload]:
    """A token has `elements(size)` values, and the op reads or writes that many `passes_over` times."""
    case = Case(name, run, sorted(set(sizes)))
    return [Workload(case, n, 2 * TOKENS * elements(n) * passes_over, target, least_burst) for n in case.sizes]


def _logits_to_gradient(new, rows, vocabulary):
    """What the fused linear cross entropy launches between its matmuls."""
    logits, stats = new(rows, vocabulary, grad=False), new(rows, COLUMNS, dtype=torch.float32, grad=False)
    backward_in_place(logits, new(rows, dtype=torch.int32), None, stats, stats, StatsOptions(), find_stats=True)
    return ()


_WIDTHS = [model.width for model in MODELS]
_VOCABULARIES = [model.vocabulary for model in MODELS]
WORKLOADS = [
    *_workloads("rms_norm", lambda new, m, n: lk.rms_norm(new(m, n), new(n)), _WIDTHS, passes_over=5, target=1.25),
    *_workloads(
        "add_rms_norm",
        lambda new, m, n: lk.add_rms_norm(new(m, n), new(m, n), new(n)),
        _WIDTHS,
        passes_over=8,
        target=1.25,
    ),
    # In a patched block, the norm's backward also adds the residual's gradient and writes the output again.
    *_workloads("rms_norm_in_block", projections, _WIDTHS, passes_over=7, target=1.25),
    *_workloads(
        "layer_norm", lambda new, m, n: lk.layer_norm(new(m, n), new(n), new(n)), _WIDTHS, passes_over=5, target=1.25
    ),
    *_workloads(
        "swiglu",
        lambda new, m, n: lk.swiglu(new(m, n), new(m, n)),
        [model.mlp for model in MODELS],
        passes_over=8,
        target=1.25,
    ),
    *_workloads(
        "rope",
        rope,
        [model.heads for model in MODELS],
        elements=lambda heads: (heads[0] + heads[1] + 1) * heads[2],  # two tables, read only, count as one head
        passes_over=4,
        target=1.25,
        least_burst=512,
    ),
    *_workloads(
        "rope_heads_first",
        rope_heads_first,
        [model.heads for model in MODELS],
        elements=lambda heads: (heads[0] + heads[1] + 1) * heads[2],
        passes_over=4,
        target=1.25,
        least_burst=512,
    ),
    *_workloads(
        "cross_entropy",
        lambda new, m, n: lk.liger_cross_entropy(new(m, n), labels(new, m)),
        _VOCABULARIES,
        passes_over=3,
        target=1.4,
    ),
    *_workloads("fused_loss", _logits_to_gradient, _VOCABULARIES, passes_over=3, target=1.4),
]
