"""GroupNorm as a differentiable function."""

from torch import Tensor

from ... import _runtime as rt
from .._shared.split_autograd import differentiable
from .._shared.split_rows import Parameters
from .passes import backward, forward
from .reference import GroupOptions, reference

_group_norm = differentiable(reference, forward, backward)


def check_groups(num_groups: int, channels: int) -> None:
    if channels % rt.check_count("num_groups", num_groups):
        raise ValueError(f"num_groups must be a positive integer that divides {channels} channels, not {num_groups!r}")


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor | None,
    affine_shifting_bias: Tensor | None,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    """`F.group_norm` of (batch, channels, ...), contiguous and in X's dtype."""
    named = {"affine_scaling_weight": affine_scaling_weight, "affine_shifting_bias": affine_shifting_bias}
    rt.check_floats(X=X, **named)
    if X.dim() < 2 or X.shape[1] != num_channels:
        raise ValueError(f"X must be (batch, {num_channels}, ...), not {tuple(X.shape)}")
    check_groups(num_groups, num_channels)
    rt.check_shape((num_channels,), **named)
    rt.check_number("eps", eps, 0)
    parameters = Parameters(weight=affine_scaling_weight, bias=affine_shifting_bias)
    return _group_norm(X.contiguous(), parameters, GroupOptions(num_groups, float(eps)))
