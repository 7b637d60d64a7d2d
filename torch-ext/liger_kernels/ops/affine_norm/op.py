"""Modulated RMSNorm and DyT as differentiable functions."""

import math

from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import as_one_element
from .._shared.split_autograd import differentiable
from .._shared.split_rows import Parameters
from ..norm.reference import Rounding, check_weight_options
from .passes import backward, forward
from .reference import AffineOptions, reference

_affine_norm = differentiable(reference, forward, backward)


def checked_modulation(name: str, values: Tensor, x: Tensor) -> Tensor:
    """`values` in a form in which each row serves the next run of x's rows."""
    rows, n_rows, axes = math.prod(values.shape[:-1]), math.prod(x.shape[:-1]), list(values.shape[:-1])
    if values.shape[-1] != x.shape[-1] or (n_rows % rows if rows else n_rows):
        raise ValueError(f"{name} must have rows of {x.shape[-1]} in a number that divides {n_rows}: {values.shape}")
    for lead in (axes, [1] * (x.dim() - values.dim()) + axes):  # lined up with x's first axis, then with its last
        while lead and lead[-1] == 1:
            lead = lead[:-1]
        if lead == list(x.shape[: len(lead)]):
            return values
    if values.dim() > x.dim() or any(m != 1 and m != n for m, n in zip(lead, x.shape, strict=False)):
        return values
    if values.dim() < x.dim():
        raise ValueError(f"{name} of {values.shape} could serve runs of rows or be broadcast: give it x's axes")
    return values.expand(x.shape)


def modulated_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "llama",
) -> Tensor:
    """`rms_norm(x, weight, ...) * (1 + scale) + shift`, in x's dtype.

    Each row of `scale` and `shift` serves an equal run of x's rows: for an x of (batch, tokens, width), they may be
    (width,), (batch, width) or x's shape. With as many axes as x, they also broadcast as in PyTorch.
    """
    rt.require(scale=scale)
    rt.check_floats(x=x, weight=weight, scale=scale, shift=shift)
    rt.check_shape(x.shape[-1:], weight=weight)
    rt.check_choice(("llama", "gemma"), rounding=rounding)
    check_weight_options(weight, eps=eps, offset=offset)
    scale, shift = (
        checked_modulation("scale", scale, x),
        None if shift is None else checked_modulation("shift", shift, x),
    )
    if shift is not None and shift.numel() != scale.numel():
        raise ValueError(f"shift must have as many rows as scale, not {shift.shape} beside {scale.shape}")
    options = AffineOptions(tanh=False, eps=float(eps), weight_offset=float(offset), rounding=rounding)
    return _affine_norm(x, Parameters(weight, bias=shift, scale=scale), options)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """Dynamic tanh, `tanh(alpha * x) * gamma + beta`, in x's dtype. `alpha` has one element."""
    rt.require(alpha=alpha)
    alpha = as_one_element(alpha)
    rt.check_floats(x=x, alpha=alpha, gamma=gamma, beta=beta)
    rt.check_shape((1,), alpha=alpha)
    rt.check_shape(x.shape[-1:], gamma=gamma, beta=beta)
    return _affine_norm(x, Parameters(weight=gamma, bias=beta, scale=alpha), AffineOptions(tanh=True))
