"""Whether a method makes latent attention's keys and values as `ops/latent_keys` does."""

from typing import Any

import torch
from torch import Tensor

from ..ops.latent_keys.reference import reference
from .premises import verdict
from .probe import SCALES, Function, OnlyKnownOps, any_function, examine, noise, same, stand_in

#: The part that the method applies to the latent, and the attributes with the sizes of a head's three pieces.
UP_PROJECTION, OWN_SIZE, SHARED_SIZE, VALUE_SIZE = "kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
_OPS = ("transpose", "new_empty", "copy_")


def _agrees(
    method: Function, *, heads: int, own: int, shared: int, value: int, dtype: torch.dtype, scale: float = 1.0
) -> bool:
    latent, rotated = noise(2, 1, 5, heads * (own + value), scale=scale), noise(2, 1, 5, shared, seed=1, scale=scale)
    factors = noise(latent.shape[-1], seed=2)

    def up_projection(x: Tensor) -> Tensor:
        return any_function(x * factors).to(dtype)

    attributes = {UP_PROJECTION: up_projection, OWN_SIZE: own, SHARED_SIZE: shared, VALUE_SIZE: value}
    module: Any = stand_in(type("Holder", (), {"method": method}), **attributes)
    bound = module.method
    with OnlyKnownOps(also=_OPS):
        got = bound(latent, rotated)
    if dtype != torch.float32:
        return all(each.dtype == dtype for each in got)
    want = reference(up_projection(latent).view(2, 5, heads, -1), rotated[:, 0], value)
    return all(same(a, b.transpose(1, 2), latent, rotated) for a, b in zip(got, want, strict=True))


def _probe(method: Function) -> bool:
    return (
        all(_agrees(method, heads=3, own=4, shared=2, value=7, dtype=torch.float32, scale=each) for each in SCALES)
        and _agrees(method, heads=2, own=9, shared=6, value=3, dtype=torch.float32)
        and _agrees(method, heads=2, own=4, shared=2, value=4, dtype=torch.bfloat16)
    )


@verdict
def makes_latent_keys(method: Function) -> bool:
    """For `method(self, latent, shared)`, both as (batch, 1, tokens, size)."""
    return UP_PROJECTION in method.__code__.co_names and bool(examine(_probe, method).formula)
