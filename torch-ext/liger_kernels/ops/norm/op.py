"""The row norms as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from .._shared.outputs import laid_out_like
from .passes import NormSaved, NormWanted, backward, forward
from .reference import NormOptions, Rounding, check, reference


class _State(NamedTuple):
    options: NormOptions
    wanted: NormWanted


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        gate: Tensor | None,
        residual: Tensor | None,
        options: NormOptions,
    ) -> Tensor | tuple[Tensor, Tensor]:
        output, summed, stats = forward(x, weight, options, bias, gate, residual=residual, keep_stats=True)
        ctx.save_for_backward(*NormSaved(x if summed is None else summed, weight, stats, bias, gate))
        ctx.state = _State(options, NormWanted(weight_grad=rt.wants_grad(weight), bias_grad=rt.wants_grad(bias)))
        return output if summed is None else (output, summed)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor, summed_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        rt.first_order_only("norm")
        saved = NormSaved(*ctx.saved_tensors)
        grads = backward(saved, dy, ctx.state.options, ctx.state.wanted, summed_grad=summed_grad)
        residual_grad = None if summed_grad is None else grads.input
        return grads.input, grads.weight, grads.bias, grads.gate, residual_grad, None


def norm(
    x: Tensor, weight: Tensor | None, options: NormOptions, *, bias: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    """Every norm without a residual. The result keeps x's order in memory."""
    route = rt.REFERENCE if options.out_dtype is torch.float64 else rt.route(x, weight, bias, gate)
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(x, weight, options, bias=bias, gate=gate)
    if route == rt.REFERENCE:
        return reference(x, weight, options, bias=bias, gate=gate)
    is_contiguous = x.is_contiguous()
    if not is_contiguous and gate is None and x.dim() > 2:
        if (swapped := x.transpose(-3, -2)).is_contiguous():  # attention's heads, which need no copy
            return norm(swapped, weight, options, bias=bias).transpose(-3, -2)
    if route == rt.AUTOGRAD:
        output = rt.apply(_Norm, x, weight, bias, gate, None, options)
    else:
        output = forward(x, weight, options, bias, gate).output
    return output if is_contiguous else laid_out_like(x, output)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    route = rt.REFERENCE if options.out_dtype is torch.float64 else rt.route(x, weight, residual)
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(x, weight, options, residual=residual)
    if route == rt.REFERENCE:
        summed = x + residual
        return reference(summed, weight, options), summed
    if route == rt.AUTOGRAD:
        return rt.apply(_Norm, x, weight, None, None, residual, options)
    result = forward(x, weight, options, residual=residual)
    assert result.summed is not None
    return result.output, result.summed


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "llama",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last axis, computed in fp32.

    With `rounding="llama"` the normalised value is rounded to x's dtype before the weight multiplies it; with
    "gemma" only the result is rounded. `dtype` is the result's, by default x's.
    """
    return norm(x, weight, NormOptions(eps, offset, rounding, dtype))


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "llama",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass."""
    rt.require(residual=residual)
    return add_norm(x, residual, weight, NormOptions(eps, offset, rounding, dtype))


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    offset: float = 0.0,
    rounding: Rounding = "llama",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm(x, ...) * activation(gate)`, with any activation of `glu`."""
    rt.require(gate=gate)
    return norm(x, weight, NormOptions(eps, offset, rounding, dtype, activation), gate=gate)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, in `dtype` or else in x's."""
    return norm(x, weight, NormOptions(eps, rounding="gemma", out_dtype=dtype, subtract_mean=True), bias=bias)
