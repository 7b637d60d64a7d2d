"""Squared ReLU, with Liger-Kernel's names."""

from torch import Tensor, nn

from .._runtime import check_floats
from ..ops.glu.op import activated
from .functional import also_named

__all__ = ["LigerReLUSquared", "LigerReLUSquaredFunction", "liger_relu_squared"]


def liger_relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²`."""
    check_floats(x=x)  # the op would call it the gate
    return activated(x, "relu2")


class LigerReLUSquared(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_relu_squared(x)


class LigerReLUSquaredFunction:
    apply = staticmethod(also_named(liger_relu_squared, first="X"))
