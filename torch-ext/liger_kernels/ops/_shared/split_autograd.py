"""The autograd Function and the choice of route for the norms of split_rows.py, which differ only in their passes."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ... import _runtime as rt
from .split_rows import Grads, Parameters, Result, Wanted, wanted_of

Options = TypeVar("Options")


def _serve_every_row(parameters: Parameters) -> bool:
    """A modulation with several rows has each for a run of x's, which a shard would count anew."""
    return all(each is None or each.shape[:-1].numel() == 1 for each in parameters)


def differentiable(
    reference: Callable[[Tensor, Parameters, Options], Tensor],
    forward: Callable[[Tensor, Parameters, Options], Result],
    backward: Callable[[Tensor, Tensor, Parameters, Tensor | None, Options, Wanted], Grads],
) -> Callable[[Tensor, Parameters, Options], Tensor]:
    """The op, for arguments that the caller has checked."""

    class SplitNorm(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: rt.Context[tuple[Options, Wanted]], options: Options, x: Tensor, *tensors: Tensor | None
        ) -> Tensor:
            parameters = Parameters(*tensors)
            result = forward(x, parameters, options)
            ctx.save_for_backward(x, result.stats, *parameters)
            ctx.state = options, wanted_of(parameters)
            return result.output

        @staticmethod
        def backward(ctx: rt.Context[tuple[Options, Wanted]], dy: Tensor) -> tuple[Tensor | None, ...]:
            rt.first_order_only("norm")
            x, stats, *parameters = ctx.saved_tensors
            options, wanted = ctx.state
            return None, *backward(x, dy, Parameters(*parameters), stats, options, wanted)

    def op(x: Tensor, parameters: Parameters, options: Options) -> Tensor:
        route = rt.route(x, *parameters)
        if route == rt.REFERENCE and (shards := rt.row_shards((x,), parameters)) and _serve_every_row(parameters):
            return shards.joined(op(shards.local(x), Parameters(*map(shards.replica, parameters)), options))
        if route == rt.REFERENCE or x.numel() == 0:
            return reference(x, parameters, options)
        if route == rt.AUTOGRAD:
            return rt.apply(SplitNorm, options, x, *parameters)
        return forward(x, parameters, options).output

    return op
