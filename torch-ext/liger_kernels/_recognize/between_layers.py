"""What the methods do that a backbone calls between its layers. `layer_stack.py` has the two forms of such a call."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import private
from .probe import Function, UnknownForward, examine, noise, stand_in
from .token_mixing import BATCH, is_scalar, require_no_mixing, rewired

_CHOSEN = [[True, False, True], [False, True, True]]


def _small(value: object, shape: torch.Size) -> object:
    """For a choice among the tokens, or a row for each chosen one."""
    if is_scalar(value):
        return value
    if isinstance(value, Tensor) and value.dtype == torch.bool and value.shape == shape[:2]:
        return torch.tensor(_CHOSEN)
    if isinstance(value, Tensor) and value.is_floating_point() and value.shape[1:] == shape[2:]:
        return noise(sum(map(sum, _CHOSEN)), shape[2]).detach()
    raise UnknownForward(f"it is given a {type(value).__name__} that we cannot place")


def _probe(method: Any, shape: torch.Size, inputs: Sequence[object], named: Mapping[str, object]) -> bool:
    if not inspect.ismethod(method):
        raise UnknownForward("it is no method")
    function, owner = rewired(method.__func__), stand_in(type(method.__self__))
    small, small_named = [_small(each, shape) for each in inputs], {k: _small(v, shape) for k, v in named.items()}
    x = noise(*BATCH, shape[2], seed=3).detach()
    require_no_mixing(lambda x: function(owner, x, *small, **small_named), x)
    return True


def why_interlude_may_mix(
    method: Function, shape: torch.Size, inputs: Sequence[object], named: Mapping[str, object]
) -> str | None:
    """For a call on hidden states of this shape, with these further arguments."""
    return examine(_probe, method, shape, inputs, named).why_unknown or None


def _leaves(tree: object) -> list[Any]:
    leaves: list[Any] = []
    private.tree_map_only(object, leaves.append, tree)
    return leaves


def _is_same(got: object, given: object) -> bool:
    if not (isinstance(got, Tensor) and isinstance(given, Tensor)):
        return got is given
    is_whole = (got.shape, got.stride(), got.dtype) == (given.shape, given.stride(), given.dtype)
    return is_whole and got.untyped_storage() is given.untyped_storage() and not private.version_of(got)


def _returns_its_inputs(method: Function, n_results: int, inputs: Sequence[object], named: dict[str, object]) -> bool:
    def without_values(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    given = private.tree_map_only(Tensor, without_values, tuple(inputs))
    want, results = _leaves(given[:n_results]), method(*given, **named)
    keys = [[list(each) for each in values if isinstance(each, dict)] for values in (results, given[:n_results])]
    got = _leaves(results)
    return keys[0] == keys[1] and len(got) == len(want) and all(map(_is_same, got, want))


def filters_nothing(method: Function, n_results: int, inputs: Sequence[object], named: dict[str, object]) -> bool:
    """Whether this call returns its first arguments whole, whatever their values are."""
    return bool(examine(_returns_its_inputs, method, n_results, inputs, named).formula)
