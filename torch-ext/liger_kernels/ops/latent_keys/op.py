"""Latent attention's keys and values as a differentiable function."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from ..rope.reference import Pair
from .passes import backward, forward
from .reference import check, reference


class _State(NamedTuple):
    shared_size: int
    shared_dtype: torch.dtype


class _LatentKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], kv: Tensor, shared: Tensor, value_size: int) -> Pair:
        outputs = forward(kv, shared, value_size)
        ctx.state = _State(shared.shape[-1], shared.dtype)
        return outputs

    @staticmethod
    def backward(ctx: rt.Context[_State], dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("latent_keys")
        grads = backward(dk, dv, ctx.state.shared_size, ctx.state.shared_dtype)
        return grads.kv, grads.shared, None


def latent_keys(kv: Tensor, shared: Tensor, value_size: int) -> Pair:
    """The keys and the values, as (batch, tokens, heads, size) in kv's dtype.

    Each head of `kv` is the first channels of its key, then `value_size` channels of its value. `shared` is
    (batch, tokens, size), and ends every head's key. The values are a copy, so that attention does not keep all of kv.
    """
    route = rt.route(kv, shared)
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(kv, shared, value_size)
    if route == rt.REFERENCE:
        return reference(kv, shared, value_size)
    if route == rt.AUTOGRAD:
        return rt.apply(_LatentKeys, kv, shared, value_size)
    return forward(kv, shared, value_size)
