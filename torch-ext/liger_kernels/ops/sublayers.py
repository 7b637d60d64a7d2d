"""A transformer layer's norms with the linear layers behind them, each group as one autograd node.

The matmuls are torch's. A node keeps neither the norm's output nor the gated product: the backward's kernels write
them again on their way. The additions of the residual and of its gradient happen inside kernels and matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import AUTOGRAD, add_product, autocast_dtype, first_order_only, route
from . import glu, norm
from .norm import Maybe

#: an RMSNorm's weight and options
Norm = tuple[Maybe, norm.Options]
#: linear layers: a weight, its bias, the next weight, and so on
Linears = Sequence[Any]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linears(x: Tensor, linears: Linears) -> list[Tensor]:
    return [F.linear(x, linears[i], linears[i + 1]) for i in range(0, len(linears), 2)]


def _add_linear(total: Tensor, x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    if bias is None and total.dtype == x.dtype == weight.dtype and total.shape[-1] == weight.shape[0]:
        return torch.addmm(_rows(total), _rows(x), weight.t()).view(total.shape)
    return total + F.linear(x, weight, bias)


def _own(x: Tensor) -> Tensor:
    """Autograd would not let the caller change a node's output in place if that were a view."""
    return x.detach() if x._is_view() else x


def _input_gradient(shape: torch.Size, gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    dx = gradients[0].new_empty(shape)
    rows = _rows(dx)
    for i, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
        add_product(rows, gradient, weight, overwrite=i == 0)
    return dx


def _parameter_gradients(x: Maybe, gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Maybe]:
    """For `Linears` that share the input x, which is None if no weight's gradient is wanted."""
    rows: Any = None if x is None else _rows(x)
    result: list[Maybe] = []
    for gradient, weight, bias in zip(gradients, wanted[::2], wanted[1::2], strict=True):
        result += torch.mm(gradient.t(), rows) if weight else None, gradient.sum(0) if bias else None
    return result


def _through_norm(ctx: Any, h: Tensor, dy: Any, dh: Maybe, weight: Any, stats: Tensor, again: bool) -> Any:
    """The gradients of the norm's input and weight, and its output if it is wanted `again`."""
    dw_dtype = weight.dtype if ctx.needs_input_grad[1] else None
    dx, _, dw, _, y = norm.backward_pass(h, dy, dh, None, weight, stats, dw_dtype, None, again, *ctx.options)
    return dx, dw, y


class _NormedLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, options: norm.Options, *linears: Any) -> tuple[Tensor, ...]:
        y, _, stats = norm.forward_pass(x, None, None, weight, None, True, *options)
        ctx.save_for_backward(x, weight, stats, *linears[::2])
        ctx.options = options
        return x, *map(_own, _linears(y, linears))

    @staticmethod
    def backward(ctx: Any, dh: Tensor, *gradients: Tensor) -> tuple[Maybe, ...]:
        first_order_only("norm")
        (x, weight, stats, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        rows = [_rows(gradient) for gradient in gradients]
        dy = _input_gradient(x.shape, rows, weights)
        dx, dw, y = _through_norm(ctx, x, dy, dh, weight, stats, any(wanted[::2]))
        return dx, dw, None, *_parameter_gradients(y, rows, wanted)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, residual: Maybe, form: Any, *linears: Any) -> Any:
        ctx.options, activation, ctx.add = form
        y, h, stats = x, x, None
        if ctx.options:
            y, h, stats = norm.forward_pass(x, residual, None, weight, None, True, *ctx.options)
        gate, up, *_ = *_linears(y, linears[:-2]), None
        ctx.activation = activation
        ctx.save_for_backward(h, weight, stats, gate, up, *linears[::2])
        product = glu.forward_pass(gate, up, activation, up is None)
        if ctx.add:
            return _own(_add_linear(h, product, *linears[-2:]))
        out = _own(F.linear(product, *linears[-2:]))
        return (out, h) if ctx.options else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, dh: Maybe = None) -> tuple[Maybe, ...]:
        first_order_only("glu")
        (h, weight, stats, gate, up, *weights, down), wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        rows = [_rows(d_out if d_out.dtype == down.dtype else d_out.to(down.dtype))]
        d_product = _input_gradient(gate.shape[:-1] + down.shape[1:], rows, [down])
        d_gate, d_up, product = glu.backward_pass(gate, up, d_product, ctx.activation, up is None, wanted[-2])
        of_down = _parameter_gradients(product, rows, wanted[-2:])
        del d_product, product

        rows, dx, dw, y = [_rows(d) for d in (d_gate, d_up) if d is not None], None, None, h
        if ctx.options or ctx.needs_input_grad[0]:
            dx = _input_gradient(h.shape, rows, weights)
        if ctx.options:
            dx, dw, y = _through_norm(ctx, h, dx, d_out if ctx.add else dh, weight, stats, any(wanted[:-2:2]))
        return dx, dw, dx if ctx.options else None, None, *_parameter_gradients(y, rows, wanted[:-2]), *of_down


def _needs_node(*tensors: Maybe) -> bool:
    """A compiler makes one node of a whole graph, and fuses the additions by itself."""
    return route(*tensors) == AUTOGRAD and not torch.compiler.is_compiling()


def _cast(dtype: torch.dtype, linears: Linears) -> Linears:
    return [None if tensor is None else tensor.to(dtype) for tensor in linears]


def normed_linears(x: Tensor, rms: Norm, linears: Linears) -> tuple[Tensor, ...]:
    """x, to serve as the residual from here on, then each linear layer's output for the norm of x."""
    weight, options = rms
    if not _needs_node(x, weight, *linears):
        return x, *_linears(norm.norm(x, None, None, weight, None, options), linears)
    if dtype := autocast_dtype(x.device):
        options, linears = (*options[:5], dtype), _cast(dtype, linears)
    return _NormedLinears.apply(x, weight, options, *linears)


def gated_mlp(x: Tensor, linears: Linears, activation: str) -> Tensor:
    """`linears` is the gate's and up's layers, or one for both, and then down's."""
    if not _needs_node(x, *linears):
        return F.linear(glu.glu(*_linears(x, linears[:-2]), activation=activation), *linears[-2:])
    if dtype := autocast_dtype(x.device):
        x, linears = x.to(dtype), _cast(dtype, linears)
    return _GatedMLP.apply(x, None, None, (None, activation, False), *linears)


def residual_mlp(x: Tensor, residual: Tensor, rms: Norm, linears: Linears, activation: str, add: bool) -> Any:
    """With h = x + residual and y the `gated_mlp` of h's norm: h + y if `add`, and else y and h."""
    weight, options = rms
    if not _needs_node(x, residual, weight, *linears):
        y, h = norm.norm(x, residual, None, weight, None, options)
        y = gated_mlp(y, linears, activation)
        return h + y if add else (y, h)
    if dtype := autocast_dtype(x.device):
        options, linears = (*options[:5], dtype), _cast(dtype, linears)
    return _GatedMLP.apply(x, weight, residual, (options, activation, add), *linears)
