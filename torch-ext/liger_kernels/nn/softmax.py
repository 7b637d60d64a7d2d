"""Softmax and sparsemax, with Liger-Kernel's names. Each result has its input's dtype."""

from torch import Tensor, nn

from .._runtime import check_floats
from ..ops.softmax.op import probabilities
from ..ops.softmax.reference import SoftmaxOptions
from .functional import also_named

__all__ = [
    "LigerSoftmax",
    "LigerSoftmaxFunction",
    "LigerSparsemax",
    "LigerSparsemaxFunction",
    "liger_softmax",
    "liger_sparsemax",
]


def liger_softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis."""
    check_floats(x=x)
    return probabilities(x, SoftmaxOptions())


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    """The nearest probability vector along `dim`. An entry that comes out as exactly 0 gets no gradient."""
    check_floats(input=input)
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        raise ValueError(f"dim must be one of input's {input.dim()} axes, not {dim!r}")
    options = SoftmaxOptions(sparse=True)
    if dim == -1:
        return probabilities(input, options)
    return probabilities(input.transpose(dim, -1), options).transpose(dim, -1)


class LigerSoftmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerSparsemax(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return liger_sparsemax(x, self.dim)


class LigerSoftmaxFunction:
    apply = staticmethod(also_named(liger_softmax, first="input_"))


class LigerSparsemaxFunction:
    apply = staticmethod(also_named(liger_sparsemax, first="x"))
