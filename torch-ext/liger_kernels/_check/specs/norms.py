"""The row norms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.norm.op import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from ..inputs import MODEL
from ..op_spec import Benchmark, OpSpec, Sweep, wide

EPS = 1e-6


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    y = wide(x)
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return eager_rms_norm(total, weight), total


def matrices(title: str, *shapes: tuple[int, int], passes: int = 5) -> tuple[Benchmark, ...]:
    """A benchmark for each number of rows and hidden size."""
    return tuple(
        Benchmark(f"{title} {rows} x {width}", MODEL.but(batch=1, tokens=rows, hidden=width), passes)
        for rows, width in shapes
    )


SPECS = [
    OpSpec(
        "rms_norm",
        inputs=lambda new: (new.rows(new.hidden), new(new.hidden)),
        ours=rms_norm,
        eager=eager_rms_norm,
        benchmarks=matrices("RMSNorm", (16384, 4096), (32768, 1024), (524288, 128), (16384, 5120), (8192, 16384)),
        on_npu=lambda npu, x, weight: npu.npu_rms_norm(x, weight, EPS)[0],
    ),
    OpSpec(
        "add_rms_norm",
        inputs=lambda new: (new.rows(new.hidden), new.rows(new.hidden), new(new.hidden)),
        ours=add_rms_norm,
        eager=_add_rms_norm,
        benchmarks=matrices("Add + RMSNorm", (16384, 4096), passes=8),
        on_npu=lambda npu, x, residual, weight: npu.npu_add_rms_norm(x, residual, weight, EPS)[::2],
    ),
    OpSpec(
        "gated_rms_norm",
        inputs=lambda new: (new.rows(new.heads, new.head_size), new.rows(new.heads, new.head_size), new(new.head_size)),
        ours=gated_rms_norm,
        eager=lambda x, gate, weight: (eager_rms_norm(x, weight) * F.silu(wide(gate))).to(x.dtype),
        sweep=Sweep("head_size", (128, 1, 577, 5120)),
        benchmarks=(),
    ),
    OpSpec(
        "layer_norm",
        inputs=lambda new: (new.rows(new.hidden), new(new.hidden), new(new.hidden)),
        ours=layer_norm,
        eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        benchmarks=matrices("LayerNorm", (16384, 4096), (65536, 1152)),
    ),
]
