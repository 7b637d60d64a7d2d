"""The row norms as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from .._shared.outputs import laid_out_like
from .passes import NormSaved, NormWanted, backward, backward_with_factor, forward, forward_with_add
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


class _NormOfResidual(torch.autograd.Function):
    """x is also the second output, so that the residual's gradient comes here to be added in the kernel."""

    @staticmethod
    def forward(
        ctx: rt.Context[_State], x: Tensor, weight: Tensor | None, bias: Tensor | None, options: NormOptions
    ) -> tuple[Tensor, Tensor]:
        output, _, stats = forward(x, weight, options, bias, keep_stats=True)
        ctx.save_for_backward(*NormSaved(x, weight, stats, bias))
        ctx.state = _State(options, NormWanted(weight_grad=rt.wants_grad(weight), bias_grad=rt.wants_grad(bias)))
        return output, x

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor, residual_grad: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("norm")
        saved = NormSaved(*ctx.saved_tensors)
        grads = backward(saved, dy, ctx.state.options, ctx.state.wanted, summed_grad=residual_grad)
        return grads.input, grads.weight, grads.bias, None


class _NormAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        factor: Tensor | None,
        options: NormOptions,
    ) -> Tensor:
        output, _, stats = forward_with_add(x, residual, weight, options, factor, keep_stats=True)
        ctx.save_for_backward(x, weight, stats, factor)
        ctx.state = _State(options, NormWanted(weight_grad=rt.wants_grad(weight)))
        return output

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("norm")
        x, weight, stats, factor = ctx.saved_tensors
        saved, (options, wanted) = NormSaved(x, weight, stats), ctx.state
        if factor is None:
            grads, residual_grad = backward(saved, dy, options, wanted), dy
        else:
            grads, residual_grad = backward_with_factor(saved, dy, options, wanted, factor)
        return grads.input, residual_grad, grads.weight, None, None


def norm(
    x: Tensor, weight: Tensor | None, options: NormOptions, *, bias: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    """Every norm without a residual. The result keeps x's order in memory."""
    route = rt.REFERENCE if options.out_dtype is torch.float64 else rt.route(x, weight, bias, gate)
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(x, weight, options, bias=bias, gate=gate)
        if route == rt.REFERENCE:
            if shards := rt.row_shards((x, gate), (weight, bias)):
                weight, bias = shards.replica(weight), shards.replica(bias)
                return shards.joined(norm(shards.local(x), weight, options, bias=bias, gate=shards.local(gate)))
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


def norm_of_residual(
    x: Tensor, weight: Tensor | None, options: NormOptions, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of x, and x to serve as the residual from here on, which spares the backward an addition."""
    has_node = options.out_dtype is not torch.float64 and rt.route(x, weight, bias) == rt.AUTOGRAD
    if has_node and x.requires_grad and x.is_contiguous() and not is_dynamo_compiling():
        return rt.apply(_NormOfResidual, x, weight, bias, options)
    if shards := rt.row_shards((x,), (weight, bias)):
        normed, residual = norm_of_residual(shards.local(x), shards.replica(weight), options, shards.replica(bias))
        return shards.joined(normed), shards.joined(residual)
    return norm(x, weight, options, bias=bias), x


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, options: NormOptions, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    route = rt.REFERENCE if options.out_dtype is torch.float64 else rt.route(x, weight, residual, bias)
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(x, weight, options, bias=bias, residual=residual)
    if route == rt.REFERENCE:
        if shards := rt.row_shards((x, residual), (weight, bias)):
            weight, bias = shards.replica(weight), shards.replica(bias)
            normed, summed = add_norm(shards.local(x), shards.local(residual), weight, options, bias)
            return shards.joined(normed), shards.joined(summed)
        summed = x + residual
        return reference(summed, weight, options, bias=bias), summed
    if route == rt.AUTOGRAD:
        return rt.apply(_Norm, x, weight, bias, None, residual, options)
    result = forward(x, weight, options, bias, residual=residual)
    assert result.summed is not None
    return result.output, result.summed


def norm_add(
    x: Tensor, residual: Tensor, weight: Tensor | None, options: NormOptions, factor: Tensor | None = None
) -> Tensor:
    """`(residual + norm(x)) * factor`, rounded once. `factor` has the shape (1,), and leaves the dtype as it is."""
    takes_kernel = options.out_dtype is not torch.float64 and not rt.wants_grad(factor)
    route = rt.route(x, weight, residual, factor) if takes_kernel else rt.REFERENCE
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(x, weight, options, residual=residual, factor=factor)
    if route == rt.REFERENCE:
        if shards := rt.row_shards((x, residual), (weight, factor)):
            weight, factor = shards.replica(weight), shards.replica(factor)
            return shards.joined(norm_add(shards.local(x), shards.local(residual), weight, options, factor))
        total = residual + reference(x, weight, options)
        return total if factor is None else (total * factor).to(total.dtype)
    if route == rt.AUTOGRAD:
        return rt.apply(_NormAdd, x, residual, weight, factor, options)
    return forward_with_add(x, residual, weight, options, factor).output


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
