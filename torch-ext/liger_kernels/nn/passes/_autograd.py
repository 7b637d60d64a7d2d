"""A function's gradients, for a caller that is inside an autograd Function of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Differentiated(NamedTuple):
    results: tuple[Any, ...]
    grads: tuple[Any, ...]  #: for each input a tensor, or None if the input is None or its gradient is not wanted


def differentiated(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    *upstream: Tensor | None,
    wanted: Sequence[bool] | None = None,
) -> Differentiated:
    """`upstream` is the gradient of the first few results. With none, or None, it is 1 for the first."""
    wanted = [True] * len(inputs) if wanted is None else wanted
    wants = [want and isinstance(x, Tensor) and x.is_floating_point() for x, want in zip(inputs, wanted, strict=True)]
    leaves: list[Any] = [
        x.detach().requires_grad_(want) if isinstance(x, Tensor) else x for x, want in zip(inputs, wants, strict=True)
    ]
    # These hooks keep the small graph from the caller's, which may recompute or offload all that is saved.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    given = [torch.ones_like(y) if dy is None else dy for y, dy in zip(results, upstream or (None,), strict=False)]
    for y, dy in zip(results, given, strict=False):
        if dy.numel() != y.numel():
            raise ValueError(f"the incoming gradient must have the output's shape, {tuple(y.shape)}, not {dy.shape}")
    sources = [leaf for leaf, want in zip(leaves, wants, strict=True) if want]
    given = [dy.reshape(y.shape) for y, dy in zip(results, given, strict=False)]
    found = iter(torch.autograd.grad(results[: len(given)], sources, given) if sources else ())
    values = tuple(y.detach() if isinstance(y, Tensor) else y for y in results)
    return Differentiated(values, tuple(next(found) if want else None for want in wants))


def gradients(function: Callable[..., Any], inputs: Sequence[Tensor | None], *upstream: Tensor) -> tuple[Any, ...]:
    return differentiated(function, inputs, *upstream).grads
