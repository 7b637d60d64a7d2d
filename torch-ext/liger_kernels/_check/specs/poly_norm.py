"""PolyNorm."""

import torch.nn.functional as F
from torch import Tensor

from ...ops.poly_norm.op import liger_poly_norm
from ..op_spec import OpSpec, Sweep, wide
from .norms import EPS


def _eager(x: Tensor, joined: Tensor) -> Tensor:
    cubic, square, linear, bias = wide(joined).unbind()
    first, second, third = (F.rms_norm(wide(x) ** power, x.shape[-1:], eps=EPS) for power in (1, 2, 3))
    return (cubic * third + square * second + linear * first + bias).to(x.dtype)


SPECS = [
    OpSpec(
        "liger_poly_norm",
        # A lone scalar's gradient may cancel to less than its rounding, so the weights and the bias are one tensor.
        inputs=lambda new: (new.rows(new.intermediate), new(4)),
        ours=lambda x, joined: liger_poly_norm(x, joined[:3], joined[3]),
        eager=_eager,
        sweep=Sweep("intermediate", (8192,)),
        benchmarks=(),
    ),
]
