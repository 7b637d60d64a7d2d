"""Checking a loss's head and options, and putting them in the form that the ops take."""

import re
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .._runtime import autocast_dtype, check_choice, check_floats, check_shape, is_dtensor
from ..ops.lm_head.chunks import MAX_BYTES, Linear, Memory
from ..ops.token_stats.shards import WHOLE, Shard

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def renamed(
    names: Mapping[str, str],
    check: Callable[Parameters, Result],
    /,
    *arguments: Parameters.args,
    **named: Parameters.kwargs,
) -> Result:
    """Runs a check of the cross entropies, and puts the caller's names for the arguments into its errors."""
    try:
        return check(*arguments, **named)
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None


def refuse_sharded(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor, where this loss needs a whole tensor: pass {name}.full_tensor()")


def check_class_weight(name: str, weight: Tensor | None, like: Tensor, vocabulary: int) -> None:
    check_floats(input=like, **{name: weight})
    check_shape((vocabulary,), **{name: weight})
    refuse_sharded(**{name: weight})
    if weight is not None and weight.requires_grad:
        raise ValueError(f"{name} gets no gradient, so it must not require one")


def checked_linear(input: Tensor, weight: Tensor, bias: Tensor | None, shard: Shard = WHOLE) -> Linear:
    """The arguments of `F.linear`, by its rules: one dtype, or any under autocast."""
    check_floats(input=input, weight=weight, bias=bias)
    if weight is None or weight.dim() != 2 or weight.shape[1] != input.shape[-1] or shard.words(weight.shape[0]) == 0:
        got = None if weight is None else tuple(weight.shape)
        raise ValueError(f"weight must have shape (vocabulary, {input.shape[-1]}), not {got}")
    refuse_sharded(input=input, weight=weight, bias=bias)
    check_shape(weight.shape[:1], bias=bias)
    dtype = autocast_dtype(input.device) if input.dtype != torch.float64 else None
    if dtype is None and weight.dtype != input.dtype:
        raise TypeError(f"weight is {weight.dtype} and input is {input.dtype}: outside autocast they must agree")
    rows = input.flatten(0, -2) if input.dim() > 1 else input[None]
    return Linear(rows.to(dtype or input.dtype), weight, bias)


def checked_memory(
    linear: Linear, max_bytes: int, accum_dtype: torch.dtype | None = None, chunk_mem_const: int | None = None
) -> Memory:
    """`chunk_mem_const` is Liger's way to give `max_bytes`: that many times the size of the hidden states."""
    check_choice((None, torch.float32, linear.weight.dtype), accum_dtype=accum_dtype)
    if not isinstance(max_bytes, (int, torch.SymInt)) or max_bytes < 1:
        raise ValueError(f"max_bytes must be a positive int, not {max_bytes!r}")
    if chunk_mem_const is None:
        return Memory(max_bytes, accum_dtype)
    if type(chunk_mem_const) is not int or chunk_mem_const < 1 or max_bytes != MAX_BYTES:
        raise ValueError(f"chunk_mem_const must be a positive int, given without max_bytes, not {chunk_mem_const!r}")
    return Memory(chunk_mem_const * linear.hidden.numel() * linear.hidden.dtype.itemsize, accum_dtype)
