"""The separate passes of the norms other than plain RMSNorm.

A backward gets each row's statistics and no `eps`. Those of GroupNorm, PolyNorm and the modulated norm are PyTorch's.
"""

import torch
from torch import Tensor

from ... import _runtime as rt
from ...ops._shared.outputs import at_least_fp32
from ...ops.affine_norm.op import checked_modulation
from ...ops.group_norm.op import liger_group_norm
from ...ops.norm import passes
from ...ops.norm.passes import NormSaved, NormWanted
from ...ops.norm.reference import NormOptions
from ...ops.poly_norm.op import liger_poly_norm
from ..functional import liger_layer_norm
from ..manual_passes import rms_norm_backward, rms_norm_forward
from ..norm_variants import liger_modulated_rms_norm
from ._autograd import differentiated, gradients

__all__ = [
    "fused_add_rms_norm_backward",
    "fused_add_rms_norm_forward",
    "group_norm_backward",
    "group_norm_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "modulated_rms_norm_backward",
    "modulated_rms_norm_forward",
    "poly_norm_backward",
    "poly_norm_forward",
]
Grads = tuple[Tensor | None, ...]


def _wide(x: Tensor) -> Tensor:
    return x.to(at_least_fp32(x.dtype))


def _rstd(x: Tensor, eps: float) -> Tensor:
    return (_wide(x).square().mean(-1) + eps).rsqrt()


def _mean_and_rstd(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), -1, correction=0)
    return mean, (variance + eps).rsqrt()


def _check_rows(n_rows: int, **stats: Tensor) -> None:
    for name, values in stats.items():
        if not isinstance(values, Tensor) or values.numel() != n_rows or values.dtype.itemsize < 4:
            raise ValueError(f"{name} must be the one that the forward returned for this X")


def _normalized(x: Tensor, rstd: Tensor, *, centered: bool = False) -> Tensor:
    """Differentiable, with the `eps` that gave these rows their `rstd`."""
    _check_rows(x.shape[:-1].numel(), RSTD=rstd)
    x = _wide(x) - _wide(x).mean(-1, keepdim=True) if centered else _wide(x)
    square = x.square().mean(-1, keepdim=True)
    return x * (square - square.detach() + rstd.reshape(square.shape) ** -2).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@torch.no_grad()
def fused_add_rms_norm_forward(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float, casting_mode: str
) -> tuple[Tensor, Tensor, Tensor, int, int, int, str]:
    """The norm of the sum, the sum, RSTD, three tile sizes and casting_mode."""
    rt.check_floats(X=X, R=R)
    rt.check_shape(X.shape, R=R)
    total = (X + R).to(X.dtype)
    y, _, rstd, *_ = rms_norm_forward(total, W, eps, offset, casting_mode, None)
    return y, total, rstd, 0, 0, 0, casting_mode


@torch.no_grad()
def fused_add_rms_norm_backward(
    dY: Tensor,
    dS_out: Tensor | None,
    S: Tensor,
    W: Tensor,
    RSTD: Tensor,
    offset: float,
    casting_mode: str | int,
    BLOCK_SIZE: int,
    num_warps: int,
    num_stages: int,
    in_place: bool,
    needs_dw: bool | None = None,
) -> Grads:
    """The gradients of X, R and W."""
    dx, dw = rms_norm_backward(dY, S, W, RSTD, offset, casting_mode, 0, 0, in_place, None, needs_dw)
    rt.check_shape(dY.shape, dS_out=dS_out)
    dx = dx if dS_out is None else dx.add_(dS_out)
    return dx, dx, dw


@torch.no_grad()
def layer_norm_forward(X: Tensor, W: Tensor, B: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
    """The result, X as rows, Mean, RSTD and two tile sizes."""
    X, W, B = rt.waited((X, W, B))
    if rt.route(X, W, B) == rt.REFERENCE:
        y, (mean, rstd) = liger_layer_norm(X, W, B, eps), _mean_and_rstd(X, eps)
    else:
        y, _, stats = passes.forward(X, W, NormOptions(eps, subtract_mean=True, rounding="gemma"), B, keep_stats=True)
        assert stats is not None
        rstd, mean = stats
    return y, X.reshape(rstd.numel(), X.shape[-1]), mean.flatten(), rstd.flatten(), 0, 0


def layer_norm_backward(
    dY: Tensor,
    X: Tensor,
    W: Tensor,
    B: Tensor,
    Mean: Tensor,
    RSTD: Tensor,
    needs_dw: bool | None = None,
    needs_db: bool | None = None,
) -> Grads:
    """The gradients of X, in dY's shape, and of W and B."""
    rt.check_floats(X=X, dY=dY, W=W, B=B, Mean=Mean, RSTD=RSTD)
    rt.check_shape(X.shape[-1:], W=W, B=B)
    _check_rows(X.shape[:-1].numel(), Mean=Mean, RSTD=RSTD)
    if dY.numel() != X.numel() or dY.shape[-1] != X.shape[-1]:
        raise ValueError(f"dY must have the rows of X, {tuple(X.shape)}, not shape {tuple(dY.shape)}")
    dY, X, W, B, Mean, RSTD = rt.waited((dY, X, W, B, Mean, RSTD))
    x = X.detach().reshape(dY.shape)
    wanted = NormWanted(W is not None and needs_dw is not False, B is not None and needs_db is not False)
    if rt.route(x, dY, W, B, Mean, RSTD) == rt.REFERENCE:

        def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return _affine(_normalized(x, RSTD, centered=True), weight, bias).to(x.dtype)

        return differentiated(formula, (x, W, B), dY, wanted=(True, wanted.weight_grad, wanted.bias_grad)).grads
    saved = NormSaved(x, W, torch.stack((RSTD.flatten(), Mean.flatten())), bias=B)
    grads = passes.backward(saved, dY, NormOptions(0.0, subtract_mean=True, rounding="gemma"), wanted)
    return grads.input, grads.weight, grads.bias


@torch.no_grad()
def group_norm_forward(
    X: Tensor, num_channels: int, num_groups: int, W: Tensor, B: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """The result, X, Mean and RSTD as (batch, groups), and a tile size."""
    y = liger_group_norm(X, W, B, num_channels, num_groups, eps)
    return y, X, *_mean_and_rstd(X.flatten(1).unflatten(1, (num_groups, -1)), eps), 0


def group_norm_backward(
    dY: Tensor, X: Tensor, W: Tensor, B: Tensor, Mean: Tensor, RSTD: Tensor, num_channels: int, num_groups: int
) -> Grads:
    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        groups = _normalized(x.flatten(1).unflatten(1, (num_groups, -1)), RSTD, centered=True)
        return _affine(groups.flatten(1).unflatten(1, (num_channels, -1)).mT, weight, bias).mT.to(x.dtype)

    return gradients(formula, (X, W, B), dY)


@torch.no_grad()
def poly_norm_forward(X: Tensor, W: Tensor, B: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor, Tensor, int, int]:
    """The result, X as rows, the RSTD of each row's cube, square and self, and two tile sizes."""
    y, rows = liger_poly_norm(X, W, B, eps), X.reshape(X.shape[:-1].numel(), X.shape[-1])
    return y, rows, torch.stack([_rstd(_wide(rows) ** power, eps) for power in (3, 2, 1)], 1), 0, 0


def poly_norm_backward(
    dY: Tensor, X: Tensor, W: Tensor, RSTD: Tensor, BLOCK_SIZE: int, num_warps: int, in_place: bool
) -> Grads:
    """The gradients of X, in dY's shape, and of W and the bias."""

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        cubic, square, linear = (_normalized(_wide(x) ** (3 - i), RSTD[:, i]) * weight[i] for i in range(3))
        return (cubic + square + linear + bias).to(x.dtype)

    dx, dw, db = gradients(formula, (X, W, W.new_zeros(())), dY)
    return dx.reshape(dY.shape), dw, db


@torch.no_grad()
def modulated_rms_norm_forward(
    X: Tensor, W: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float, offset: float, casting_mode: str
) -> tuple[Tensor, Tensor, int, int, str, int]:
    """The result, RSTD, two tile sizes, casting_mode, and how many rows of X share one of `scale`."""
    y, rstd = liger_modulated_rms_norm(X, W, scale, shift, eps, offset, casting_mode), _rstd(X, eps).flatten()
    return y, rstd, 0, 0, casting_mode, len(rstd) // max(1, scale.shape[:-1].numel())


def modulated_rms_norm_backward(
    dY: Tensor,
    X: Tensor,
    W: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    RSTD: Tensor,
    offset: float,
    casting_mode: str | int,
    BLOCK_SIZE: int,
    num_warps: int,
    rows_per_modulation: int,
    in_place: bool,
) -> Grads:
    """The gradients of X, in dY's shape, and of W, scale and shift."""

    def formula(x: Tensor, weight: Tensor | None, scale: Tensor, shift: Tensor | None) -> Tensor:
        def for_runs(name: str, values: Tensor) -> Tensor:
            return _wide(checked_modulation(name, values, x)).reshape(-1, 1, x.shape[-1])

        factors = 1 + for_runs("scale", scale)
        y = _affine(_normalized(x, RSTD), None if weight is None else _wide(weight) + offset, None)
        runs = y.reshape(len(factors), -1, x.shape[-1])
        return _affine(runs, factors, None if shift is None else for_runs("shift", shift)).to(x.dtype)

    return gradients(formula, (X.reshape(dY.shape), W, scale, shift), dY)
