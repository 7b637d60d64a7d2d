"""Taking tokens to their experts and back, in one pass each way. The experts' matmuls are the caller's.

`tokens` gives the token of each row. A row whose token is `n_tokens` belongs to another rank, and is not summed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from ..ops._shared.outputs import at_least_fp32
from ..ops.embedding import passes as embedding
from ..ops.embedding.reference import Table
from ..vendor import experts as vendor

#: A layer of every expert, on rows that are sorted by expert, given where each expert's rows end.
GroupedLayer = Callable[[Tensor, Tensor], Tensor]


class Routing(NamedTuple):
    choices: Tensor  #: each token's experts. One of `n_experts` or more is another rank's.
    shares: Tensor  #: the router's weight for each choice
    n_experts: int
    all_local: bool = False  #: whether the caller knows that no choice is another rank's


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[int], x: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.state = x.shape[0]
        return x.index_select(0, tokens.clamp(max=x.shape[0] - 1))

    @staticmethod
    def backward(ctx: rt.Context[int], dy: Tensor) -> tuple[Tensor, None]:
        (tokens,) = ctx.saved_tensors
        return _combine(dy, tokens, n_tokens=ctx.state), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[None], rows: Tensor, tokens: Tensor, n_tokens: int) -> Tensor:
        ctx.save_for_backward(tokens)
        return embedding.backward(rows, tokens, Table(n_tokens))

    @staticmethod
    def backward(ctx: rt.Context[None], dy: Tensor) -> tuple[Tensor, None, None]:
        (tokens,) = ctx.saved_tensors
        return _spread(dy, tokens), None, None


def _spread(x: Tensor, tokens: Tensor) -> Tensor:
    """Each token's row, in each of its places."""
    if rt.route(x) != rt.REFERENCE:
        return rt.apply(_Spread, x, tokens)
    return F.pad(x.to(at_least_fp32(x.dtype)), (0, 0, 0, 1))[tokens].to(x.dtype)


def _combine(rows: Tensor, tokens: Tensor, *, n_tokens: int) -> Tensor:
    """The sum of each token's rows."""
    if rt.route(rows) != rt.REFERENCE:
        return rt.apply(_Combine, rows, tokens, n_tokens)
    wide = rows.to(at_least_fp32(rows.dtype))
    return wide.new_zeros((n_tokens + 1, rows.shape[1])).index_add(0, tokens, wide)[:-1].to(rows.dtype)


def routed(x: Tensor, routing: Routing, *, up: GroupedLayer, down: GroupedLayer) -> Tensor:
    """The sum of `share * down(up(x))` over each token's experts, for a `down` that is linear.

    The rows of other ranks' experts come last, and nothing in them reaches a result.
    """
    if routing.all_local and vendor.takes_tokens(x, routing.choices):
        rows, ends, combine = vendor.permuted(x, routing.choices, routing.n_experts)
        return combine(down(up(rows, ends), ends), routing.shares)
    experts, places = rt.sort_ids(routing.choices.flatten(), routing.n_experts)
    numbers = torch.arange(routing.n_experts, dtype=experts.dtype, device=x.device)
    ends, is_local = rt.ends_of(numbers, experts, routing.n_experts), experts < routing.n_experts
    tokens = (places // routing.choices.shape[-1]).where(is_local, len(x))
    inner = up(_spread(x, tokens), ends)
    shares = routing.shares.flatten().gather(0, places).where(is_local, 0)
    inner = (inner * shares[:, None]).to(inner.dtype)  # on the narrower side of `down`
    return _combine(down(inner, ends), tokens, n_tokens=len(x)).to(x.dtype)
