"""PolyNorm in PyTorch."""

from torch import Tensor

from .._shared.outputs import at_least_fp32
from .._shared.split_rows import Parameters
from ..norm.reference import rms_normalized


def reference(x: Tensor, parameters: Parameters, eps: float) -> Tensor:
    assert parameters.weight is not None
    y = x.to(at_least_fp32(x.dtype))
    cubic, square, linear = parameters.weight.unbind()
    y = cubic * rms_normalized(y**3, eps) + square * rms_normalized(y**2, eps) + linear * rms_normalized(y, eps)
    return (y if parameters.bias is None else y + parameters.bias).to(x.dtype)
