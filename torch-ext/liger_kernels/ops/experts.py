"""Taking tokens to their experts and back, in one pass each way. The experts' matmuls are the caller's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from .embedding import sum_by_index

#: A layer of every expert, on rows that are sorted by expert, given where each expert's rows end.
Grouped = Callable[[Tensor, Tensor], Tensor]


class _Moved(torch.autograd.Function):
    """A token's row `spread` to its places, or else the sum over these. A place of token `n_tokens` is not summed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, n_tokens: int, spread: bool) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.reverse = n_tokens, not spread
        return x.index_select(0, tokens.clamp(max=n_tokens - 1)) if spread else sum_by_index(x, tokens, n_tokens, -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _moved(dy, ctx.saved_tensors[0], *ctx.reverse), None, None, None


def _moved(x: Tensor, tokens: Tensor, n_tokens: int, spread: bool) -> Tensor:
    if rt.route(x) != rt.FORMULA:
        return rt.apply(_Moved, x, tokens, n_tokens, spread)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if spread:
        return F.pad(wide, (0, 0, 0, 1))[tokens].to(x.dtype)
    return wide.new_zeros((n_tokens + 1, x.shape[1])).index_add(0, tokens, wide)[:-1].to(x.dtype)


def routed(x: Tensor, choices: Tensor, shares: Tensor, n_experts: int, up: Grouped, down: Grouped) -> Tensor:
    """The sum of `shares * down(up(x))` over each token's `choices` of experts, for a `down` that is linear.

    A choice of `n_experts` or more is another rank's. Its rows come last, and nothing in them reaches a result.
    """
    experts, places = choices.flatten().sort(stable=True)
    numbers = torch.arange(n_experts, dtype=experts.dtype, device=x.device)
    ends, here = torch.searchsorted(experts, numbers, right=True, out_int32=True), experts < n_experts
    tokens = (places // choices.shape[-1]).where(here, len(x))
    inner = up(_moved(x, tokens, len(x), True), ends)
    inner = (inner * shares.flatten().gather(0, places).where(here, 0)[:, None]).to(inner.dtype)  # the narrower side
    return _moved(down(inner, ends), tokens, len(x), False).to(x.dtype)
