"""The gated activations as differentiable functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import laid_out_like
from .passes import backward, forward
from .reference import check, reference


class _State(NamedTuple):
    activation: str
    packed: bool
    limit: float | None


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State], gate: Tensor, up: Tensor | None, activation: str, packed: bool, limit: float | None
    ) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.state = _State(activation, packed, limit)
        return forward(gate, up, activation, packed, limit)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("glu")
        gate, up = ctx.saved_tensors
        grads = backward(gate, up, dy, ctx.state.activation, packed=ctx.state.packed, limit=ctx.state.limit)
        return grads.gate, grads.up, None, None, None


def _glu(gate: Tensor, up: Tensor | None, activation: str, *, packed: bool, limit: float | None = None) -> Tensor:
    route = rt.route(gate, up)
    if route == rt.REFERENCE:
        check(gate, up, activation, packed=packed, limit=limit)
        if shards := rt.row_shards((gate, up), elementwise=not packed):
            return shards.joined(_glu(shards.local(gate), shards.local(up), activation, packed=packed, limit=limit))
        return reference(gate, up, activation, packed=packed, limit=limit)
    if route == rt.AUTOGRAD:
        return rt.apply(_GLU, gate, up, activation, packed, limit)
    return forward(gate, up, activation, packed, limit)


def glu(gate: Tensor, up: Tensor | None = None, *, activation: str, limit: float | None = None) -> Tensor:
    """`activation(gate) * up`. Without `up`, the first half of gate's last axis is the gate and the second is up.

    `activation` is "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid" or "relu2" (squared ReLU). With a `limit`,
    gate is first clamped to at most that, and up to within that of zero.
    """
    return _glu(gate, up, activation, packed=up is None, limit=limit)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, or the same on the two halves of `gate`."""
    return _glu(gate, up, "silu", packed=up is None)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, or the same on the two halves of `gate`."""
    if approximate != "tanh":
        rt.check_choice(("tanh", "none"), approximate=approximate)
    return _glu(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu", packed=up is None)


def activated(x: Tensor, activation: str) -> Tensor:
    """An activation by itself. It pays for "quick_gelu" and "relu2", which torch has no single op for."""
    return laid_out_like(x, _glu(x, None, activation, packed=False))
