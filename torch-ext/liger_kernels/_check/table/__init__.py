"""One row for each public op: its inputs, our function, the same in eager PyTorch, and torch_npu's fused op."""

from . import divergences, layers, norms, policies, rows
from .op import Op

__all__ = ["OPS", "Op"]
OPS = [*layers.OPS, *norms.OPS, *rows.OPS, *divergences.OPS, *policies.OPS]
