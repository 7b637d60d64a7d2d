"""GroupNorm. A group has `heads` channels of `hidden` positions, and there are `kv_heads` groups."""

import torch.nn.functional as F

from ...ops.group_norm.op import liger_group_norm
from ..inputs import MODEL, Inputs
from ..op_spec import Benchmark, OpSpec, Sweep


def _inputs(new: Inputs) -> tuple[object, ...]:
    channels = new.kv_heads * new.heads
    return new(new.batch, channels, new.hidden), new(channels), new(channels), channels, new.kv_heads, 1e-6


def _images(batch: int, channels: int, side: int) -> Benchmark:
    sizes = MODEL.but(batch=batch, kv_heads=32, heads=channels // 32, hidden=side * side)
    return Benchmark(f"GroupNorm {batch} x {channels} x {side} x {side}", sizes, passes=5)


SPECS = [
    OpSpec(
        "liger_group_norm",
        inputs=_inputs,
        ours=liger_group_norm,
        eager=lambda x, weight, bias, channels, groups, eps: F.group_norm(x, groups, weight, bias, eps),
        sweep=Sweep("hidden", (16,)),
        # A diffusion UNet's outer and inner levels, and its VAE's last.
        benchmarks=(_images(16, 320, 64), _images(32, 1280, 16), _images(2, 128, 512)),
    ),
]
