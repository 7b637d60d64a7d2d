"""The causal convolution and its update as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ... import _runtime as rt
from .._shared.activations import ACTIVATIONS
from .kernels import WINDOW
from .passes import ConvInputs, backward, forward, readable, update, update_in_place
from .reference import IDENTITY, ConvOptions, check, check_seq_idx, check_state, reference

_ACTIVATION_OF: dict[str | None, str] = {None: IDENTITY, "swish": "silu"} | {name: name for name in ACTIVATIONS}


class _State(NamedTuple):
    options: ConvOptions
    weight_grad: bool
    bias_grad: bool


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State], x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, state: _State
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, seq_idx)
        ctx.state = state
        return forward(ConvInputs(x, weight, bias, seq_idx), state.options)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("causal_conv1d")
        options, weight_grad, bias_grad = ctx.state
        grads = backward(ConvInputs(*ctx.saved_tensors), dy, options, weight_grad=weight_grad, bias_grad=bias_grad)
        return grads.x, None if grads.transposed_weight is None else grads.transposed_weight.t(), grads.bias, None, None


def _activation(name: str | None) -> str:
    rt.check_choice(_ACTIVATION_OF, activation=name)
    return _ACTIVATION_OF[name]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: Tensor | None = None,
    dilation: int = 1,
) -> Tensor:
    """Convolves each channel with its own past, then adds the bias and applies the activation. The result is like x.

    x is (batch, channels, tokens), and is quickest as a transposed view of (batch, tokens, channels). `weight` is
    (channels, width), and its last column meets the current token. `activation` is None, "swish" or one of `glu`'s.
    `seq_idx` is (batch, tokens), and numbers the sequences of a packed row: a token sees only those with its number.
    """
    check(x, weight, bias)
    if seq_idx is not None:
        check_seq_idx(x, seq_idx)
    channels_last = weight.shape[1] <= WINDOW and (x.stride(1) == 1 or x.stride(2) != 1)
    options = ConvOptions(_activation(activation), rt.check_count("dilation", dilation), channels_last)
    route = rt.route(x, weight, bias)
    if route == rt.REFERENCE or x.numel() == 0:
        return reference(x, weight, bias, seq_idx, options)
    seq_idx = None if seq_idx is None else rt.plain(seq_idx.int().contiguous())
    if route == rt.DIRECT:
        return forward(ConvInputs(x, weight, bias, seq_idx), options)
    state = _State(options, weight_grad=weight.requires_grad, bias_grad=rt.wants_grad(bias))
    return rt.apply(_CausalConv, readable(x, options), weight, bias, seq_idx, state)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`causal_conv1d` of the tokens that follow those in `conv_state`, which then holds the latest inputs.

    x is (batch, channels, tokens), or (batch, channels) for one token. `conv_state` is (batch, channels, length), with
    a length of at least the width less one, and is overwritten.
    """
    if isinstance(x, Tensor) and x.dim() == 2:
        return causal_conv1d_update(x[:, :, None], conv_state, weight, bias, activation)[:, :, 0]
    kind = _activation(activation)
    rt.require(conv_state=conv_state, weight=weight)
    if rt.route(x, conv_state, weight, bias) == rt.DIRECT and x.shape[2:] == (1,) and conv_state.numel():
        if conv_state.is_contiguous() and not is_compiling():
            return update_in_place(x, conv_state, weight, bias, kind)
        updated = update(x, conv_state, weight, bias, kind)
        conv_state.copy_(updated.state)
        return updated.y
    check(x, weight, bias)
    check_state(x, conv_state, weight)
    inputs = torch.cat([conv_state, x], dim=-1)
    conv_state.copy_(inputs[:, :, x.shape[2] :])
    return causal_conv1d(inputs, weight, bias, activation)[:, :, conv_state.shape[2] :].to(x.dtype)
