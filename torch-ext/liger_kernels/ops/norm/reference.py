"""The row norms in PyTorch."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.activations import ACTIVATIONS
from .._shared.outputs import at_least_fp32

#: "llama" rounds the normalised value to the input's dtype before the weight multiplies it. "gemma" does not.
Rounding = Literal["llama", "gemma"]


class NormOptions(NamedTuple):
    eps: float
    weight_offset: float = 0.0  #: added to the weight
    rounding: Rounding = "llama"
    out_dtype: torch.dtype | None = None  #: by default the input's
    activation: str = "silu"  #: of the gate, if there is one
    subtract_mean: bool = False


class Norm(NamedTuple):
    """A norm without a bias or a gate, as a module has it."""

    weight: Tensor | None
    options: NormOptions


def check_weight_options(weight: rt.TensorLike | None, *, eps: float, offset: float) -> None:
    rt.check_number("eps", eps, 0)
    rt.check_number("offset", offset)
    if offset and weight is None:
        raise ValueError("offset is added to weight, which is None")


def check(
    x: rt.TensorLike,
    weight: rt.TensorLike | None,
    options: NormOptions,
    *,
    bias: rt.TensorLike | None = None,
    residual: rt.TensorLike | None = None,
    gate: rt.TensorLike | None = None,
    factor: rt.TensorLike | None = None,
) -> None:
    rt.check_floats(x=x, residual=residual, gate=gate, weight=weight, bias=bias, factor=factor)
    rt.check_shape((1,), factor=factor)
    rt.check_shape(x.shape, residual=residual, gate=gate)
    rt.check_shape(x.shape[-1:], weight=weight, bias=bias)
    rt.check_choice(("llama", "gemma"), rounding=options.rounding)
    rt.check_choice(ACTIVATIONS, activation=options.activation)
    rt.check_choice((None, *rt.FLOATS), dtype=options.out_dtype)
    check_weight_options(weight, eps=options.eps, offset=options.weight_offset)


def rms_normalized(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def reference(
    x: Tensor, weight: Tensor | None, options: NormOptions, *, bias: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    wide = at_least_fp32(x.dtype)
    y = x.contiguous().to(wide)  # as the kernel's result is. Models take views of it
    if options.subtract_mean:
        y = y - y.mean(-1, keepdim=True)
    y = rms_normalized(y, options.eps)
    if options.rounding == "llama":
        y = y.to(x.dtype)
    if weight is not None:
        y = y * (weight.to(wide) + options.weight_offset if options.weight_offset else weight)
    if bias is not None:
        y = y + bias
    if gate is not None:
        y = y * ACTIVATIONS[options.activation](gate.to(wide))
    return y.to(options.out_dtype or x.dtype)
