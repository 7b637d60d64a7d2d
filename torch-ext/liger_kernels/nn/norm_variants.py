"""Liger-Kernel's modulated RMSNorm, GroupNorm, DyT and PolyNorm: modules, functions and Functions."""

import torch
from torch import Tensor, nn

from ..ops.affine_norm.op import liger_dyt, modulated_rms_norm
from ..ops.group_norm.op import check_groups, liger_group_norm
from ..ops.poly_norm.op import liger_poly_norm
from .functional import rounding_of
from .norms import LigerRMSNorm, _weight

__all__ = [
    "LigerDyT",
    "LigerDyTFunction",
    "LigerGroupNorm",
    "LigerGroupNormFunction",
    "LigerModulatedRMSNorm",
    "LigerModulatedRMSNormFunction",
    "LigerPolyNorm",
    "LigerPolyNormFunction",
    "liger_dyt",
    "liger_group_norm",
    "liger_modulated_rms_norm",
    "liger_poly_norm",
]


def liger_modulated_rms_norm(
    X: Tensor,
    W: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
) -> Tensor:
    """`modulated_rms_norm`. Without a weight there is nothing to offset. A DTensor with a plain scale is gathered."""
    if hasattr(X, "full_tensor") and not hasattr(scale, "full_tensor"):
        X = X.full_tensor()
    offset = 0.0 if W is None else offset
    return modulated_rms_norm(X, W, scale, shift, eps, offset=offset, rounding=rounding_of(casting_mode))


class LigerModulatedRMSNormFunction:
    apply = staticmethod(liger_modulated_rms_norm)


class LigerGroupNormFunction:
    apply = staticmethod(liger_group_norm)


class LigerDyTFunction:
    apply = staticmethod(liger_dyt)


class LigerPolyNormFunction:
    apply = staticmethod(liger_poly_norm)


class LigerModulatedRMSNorm(nn.Module):
    """`liger_modulated_rms_norm` with a `weight`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        rounding_of(casting_mode)
        self.weight = _weight(hidden_size, init_fn) if elementwise_affine else None
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.elementwise_affine = in_place, elementwise_affine

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        return liger_modulated_rms_norm(
            hidden_states, self.weight, scale, shift, self.variance_epsilon, self.offset, self.casting_mode
        )

    extra_repr = LigerRMSNorm.extra_repr


class LigerGroupNorm(nn.Module):
    """As in Liger, it always has a learned bias, which `bias=True` starts at random instead of at zero."""

    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        check_groups(num_groups, num_channels)
        self.weight = _weight(num_channels, init_fn)
        self.bias = nn.Parameter((torch.randn if bias else torch.zeros)(num_channels))
        self.num_channels, self.num_groups, self.eps, self.variance_epsilon = num_channels, num_groups, eps, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_group_norm(
            hidden_states, self.weight, self.bias, self.num_channels, self.num_groups, self.variance_epsilon
        )

    def extra_repr(self) -> str:
        return f"num_channels={self.num_channels}, num_groups={self.num_groups}, eps={self.variance_epsilon}"


class LigerDyT(nn.Module):
    """`liger_dyt` with `alpha`, `gamma` and, unless `beta=False`, `beta`."""

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha, self.gamma = nn.Parameter(init_alpha * torch.ones(1)), _weight(hidden_size, "ones")
        self.beta = _weight(hidden_size, "zeros") if beta else None
        self.hidden_size, self.init_alpha = hidden_size, init_alpha

    def forward(self, x: Tensor) -> Tensor:
        return liger_dyt(x, self.alpha, self.gamma, self.beta)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, beta={self.beta is not None}, init_alpha={self.init_alpha}"


class LigerPolyNorm(nn.Module):
    """`liger_poly_norm` with three weights that start at a third, and a bias that starts at 1."""

    def __init__(self, eps: float = 1e-6, in_place: bool = True) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(3) / 3), nn.Parameter(torch.ones(()))
        self.variance_epsilon, self.in_place = eps, in_place

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_poly_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"eps={self.variance_epsilon}"
