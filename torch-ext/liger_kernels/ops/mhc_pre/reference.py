"""The weighted sum of the streams in PyTorch."""

from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from .._shared.streams import check_streams


def check(x: rt.TensorLike, h_pre: rt.TensorLike) -> None:
    rt.require(h_pre=h_pre)
    rt.check_floats(x=x, h_pre=h_pre)
    check_streams(x)
    rt.check_shape(x.shape[:-1], h_pre=h_pre)


def reference(x: Tensor, h_pre: Tensor) -> Tensor:
    return (h_pre.to(at_least_fp32(x.dtype)).unsqueeze(-1) * x).sum(-2).to(x.dtype)
