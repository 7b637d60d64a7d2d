"""A transformer layer's norms with the linear layers behind them, each group as one autograd node.

The matmuls are torch's. A node keeps neither the norm's output nor the gated product: the backward's kernels write
them again on their way. Gradients that meet are added inside those kernels and the matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import AUTOGRAD, FORMULA, add_product, apply, autocast_dtype, first_order_only, route
from . import glu, norm
from ._tiles import Maybe

#: an RMSNorm's weight and options
Norm = tuple[Maybe, norm.Options]
#: linear layers: a weight, its bias, the next weight, and so on
Linears = Sequence[Any]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linears(x: Tensor, linears: Linears) -> list[Tensor]:
    return [F.linear(x, linears[i], linears[i + 1]) for i in range(0, len(linears), 2)]


def _input_gradient(gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    dx = torch.mm(gradients[0], weights[0])
    for i in range(1, len(weights)):
        add_product(dx, gradients[i], weights[i], False)
    return dx


def _parameter_gradients(x: Any, gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Maybe]:
    """For `Linears` that share the rows x, which are None if no weight's gradient is wanted."""
    result: list[Maybe] = []
    for i, dy in enumerate(gradients):
        result += torch.mm(dy.t(), x) if wanted[2 * i] else None, dy.sum(0) if wanted[2 * i + 1] else None
    return result


def _through_norm(ctx: Any, h: Tensor, dy: Any, dh: Maybe, weight: Any, stats: Tensor, again: bool) -> Any:
    """The gradients of the norm's input and weight, and its output's rows if they are wanted `again`."""
    dw_dtype = weight.dtype if ctx.needs_input_grad[1] else None
    dx, _, dw, _, y = norm.backward_pass(h, dy, dh, None, weight, stats, dw_dtype, None, again, *ctx.options)
    return dx, dw, y


class _NormedLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, options: norm.Options, *linears: Any) -> tuple[Tensor, ...]:
        y, _, stats = norm.forward_pass(x, None, None, weight, None, True, *options)
        ctx.save_for_backward(x, weight, stats, *linears[::2])
        ctx.options = options
        # Autograd would not let the caller change an output in place if that were a view.
        return x, *[out.detach() if out._is_view() else out for out in _linears(y, linears)]

    @staticmethod
    def backward(ctx: Any, dh: Tensor, *gradients: Tensor) -> tuple[Maybe, ...]:
        first_order_only("norm")
        (x, weight, stats, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        rows = [_rows(gradient) for gradient in gradients]
        dx, dw, y = _through_norm(ctx, x, _input_gradient(rows, weights), dh, weight, stats, any(wanted[::2]))
        return dx, dw, None, *_parameter_gradients(y, rows, wanted)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, residual: Maybe, form: Any, *linears: Any) -> Any:
        ctx.options, ctx.activation, ctx.add = options, activation, add = form
        y, h, stats = norm.forward_pass(x, residual, None, weight, None, True, *options) if options else (x, x, None)
        gate, up, *_ = *_linears(_rows(y), linears[:-2]), None
        ctx.save_for_backward(h, weight, stats, gate, up, *linears[::2])
        out = F.linear(glu.forward_pass(gate, up, activation, up is None), linears[-2], linears[-1])
        if add:
            return h + out.view_as(h)
        out = out.view(*x.shape[:-1], out.shape[1]).detach()
        return (out, h) if options else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, dh: Maybe = None) -> tuple[Maybe, ...]:
        first_order_only("glu")
        (h, weight, stats, gate, up, *weights, down), wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        rows = _rows(d_out if d_out.dtype == down.dtype else d_out.to(down.dtype))
        *halves, product = glu.backward_pass(gate, up, torch.mm(rows, down), ctx.activation, up is None, wanted[-2])
        of_down, halves = _parameter_gradients(product, [rows], wanted[-2:]), halves[: len(weights)]
        del product
        if ctx.options:
            dy, dh = _input_gradient(halves, weights), d_out if ctx.add else dh
            dx, dw, y = _through_norm(ctx, h, dy, dh, weight, stats, any(wanted[:-2:2]))
            return dx, dw, dx, None, *_parameter_gradients(y, halves, wanted), *of_down
        dx = _input_gradient(halves, weights).view_as(h) if ctx.needs_input_grad[0] else None
        return dx, None, None, None, *_parameter_gradients(_rows(h), halves, wanted), *of_down


def _needs_node(x: Tensor, residual: Maybe, weight: Maybe, linears: Linears) -> bool:
    """A compiler makes its own nodes, and where only linear layers want gradients, autograd keeps less."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return route(x, residual, weight) == AUTOGRAD and route(x, *linears) != FORMULA


def _autocast(x: Tensor, options: Any, linears: Linears) -> tuple[Any, Linears]:
    """Under autocast, the norm's output and the layers' parameters take the matmuls' dtype."""
    dtype = autocast_dtype(x.device)
    if dtype is None:
        return options, linears
    return options and (*options[:-1], dtype), [None if tensor is None else tensor.to(dtype) for tensor in linears]


def normed_linears(x: Tensor, rms: Norm, linears: Linears) -> tuple[Tensor, ...]:
    """x, to serve as the residual from here on, then each linear layer's output for the norm of x."""
    weight, options = rms
    if not _needs_node(x, None, weight, linears):
        return x, *_linears(norm.norm(x, None, None, weight, None, options), linears)
    options, linears = _autocast(x, options, linears)
    return apply(_NormedLinears, x, weight, options, *linears)


def gated_mlp(x: Tensor, linears: Linears, activation: str) -> Tensor:
    """`linears` is the gate's and up's layers, or one for both, and then down's."""
    if not _needs_node(x, None, None, linears):
        return F.linear(glu.glu(*_linears(x, linears[:-2]), activation=activation), *linears[-2:])
    _, (x, *linears) = _autocast(x, None, (x, *linears))
    return apply(_GatedMLP, x, None, None, (None, activation, False), *linears)


def residual_mlp(x: Tensor, residual: Tensor, rms: Norm, linears: Linears, activation: str, add: bool) -> Any:
    """With h = x + residual and y the `gated_mlp` of h's norm: h + y if `add`, and else y and h."""
    weight, options = rms
    if not _needs_node(x, residual, weight, linears):
        y, h = norm.norm(x, residual, None, weight, None, options)
        y = gated_mlp(y, linears, activation)
        return h + y if add else (y, h)
    options, linears = _autocast(x, options, linears)
    return apply(_GatedMLP, x, weight, residual, (options, activation, add), *linears)
