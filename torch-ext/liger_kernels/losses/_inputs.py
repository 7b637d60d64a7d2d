"""Checking what a loss is given, and putting it in the form that the ops take."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import autocast_dtype, check_choice, check_floats, check_shape, may_wait, positions, read_later
from ..ops._chunks import MAX_BYTES, Linear
from ..ops.linear_stats import Head

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_MAX_VOCABULARY = 2**24  # an argmax travels as an fp32 number
# Gathering the live tokens costs about as much as computing one token in a hundred.
_WORTH_SKIPPING = 1 / 64
#: Waits for the device, raises for a bad label, and gives the positions of the tokens to compute, or None for all.
Count = Callable[[], Tensor | None]


def renamed(names: dict[str, str], check: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a check of the cross entropies, and puts the caller's names for the arguments into its errors."""
    try:
        return check(*arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None


def refuse_sharded(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if type(tensor).__name__ == "DTensor":
            raise TypeError(f"{name} is a DTensor, and a loss needs whole tensors: pass {name}.full_tensor()")


def check_class_weight(name: str, weight: Any, like: Tensor, vocabulary: int) -> None:
    check_floats(input=like, **{name: weight})
    check_shape((vocabulary,), **{name: weight})
    if weight is not None and weight.requires_grad:
        raise ValueError(f"{name} gets no gradient, so it must not require one")


def check_ignore_index(ignore_index: Any) -> None:
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")


def _labels(target: Any, like: Tensor, vocabulary: int, ignore_index: int, skip_ignored: bool) -> tuple[Tensor, Count]:
    if not isinstance(target, Tensor) or target.dtype not in _LABEL_DTYPES:
        raise TypeError(f"target must be a tensor of integers, not {getattr(target, 'dtype', type(target).__name__)}")
    refuse_sharded(input=like, target=target)
    check_shape(like.shape[:-1], target=target)
    if target.device != like.device:
        raise ValueError(f"target is on {target.device}, but input is on {like.device}")
    if not 0 < vocabulary <= _MAX_VOCABULARY:
        raise ValueError(f"input or weight must give from 1 to {_MAX_VOCABULARY} classes, not {vocabulary}")
    check_ignore_index(ignore_index)
    target = target.flatten().long()
    live, known = target != ignore_index, (target >= 0) & (target < vocabulary)
    labels, bad = torch.where(live & known, target, -1).int(), live & ~known
    if not may_wait(like.device) or not (skip_ignored or like.device.type == "cpu"):
        torch._assert_async(~bad.any(), "target holds a label that is neither in the vocabulary nor ignore_index")
        return labels, lambda: None
    read = read_later(torch.stack((live, bad)).sum(1))

    def count() -> Tensor | None:
        n_live, n_bad = read()
        if n_bad:
            label = target[bad][0].item()
            raise ValueError(f"target holds {label}, which is neither in [0, {vocabulary}) nor ignore_index")
        return positions(live, n_live) if skip_ignored and n_live < len(live) * (1 - _WORTH_SKIPPING) else None

    return labels, count


def checked_labels(
    target: Any, like: Tensor, vocabulary: int, ignore_index: int, skip_ignored: bool
) -> tuple[Tensor, Tensor | None]:
    """Flat int32 labels with -1 for the ignored, and the positions of the others if skipping these pays.

    Counting them makes the host wait for the device. Where it must not, a bad label is a device assertion.
    """
    labels, count = _labels(target, like, vocabulary, ignore_index, skip_ignored)
    return labels, count()


def checked_ids(name: str, ids: Tensor | None, target: Tensor, vocabulary: int, *, wait: bool) -> Tensor:
    """Some token ids for each target, padded with -1, as (tokens, k) in int64. None gives k = 0.

    Unless the host may `wait` for the device, a bad id is a device assertion.
    """
    if ids is None:
        return target.new_empty((target.numel(), 0), dtype=torch.int64)
    if not isinstance(ids, Tensor) or ids.dtype not in _LABEL_DTYPES:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}")
    if ids.dim() == 0 or ids.shape[:-1] != target.shape:
        raise ValueError(f"{name} must have target's shape, {tuple(target.shape)}, and one more axis, not {ids.shape}")
    if ids.device != target.device:
        raise ValueError(f"{name} is on {ids.device}, but target is on {target.device}")
    rows = ids.reshape(target.numel(), ids.shape[-1]).long()
    bad = (rows < -1) | (rows >= vocabulary)
    if not may_wait(ids.device) or not (wait or ids.device.type == "cpu"):
        torch._assert_async(~bad.any(), f"{name} holds an id that is neither in the vocabulary nor -1")
    elif bad.any():
        raise ValueError(f"{name} holds {rows[bad][0].item()}, which is neither in [0, {vocabulary}) nor -1")
    return rows.masked_fill(bad, -1)


def foresee(labels: Any, ignore_index: int) -> Callable[[int], bool]:
    """Counts the labels ahead of the loss. The result tells, for a vocabulary's size, if the loss should wait for them.

    It need not where all are valid and too few are ignored for skipping to pay.
    """
    countable = type(labels) is Tensor and labels.dtype == torch.int64 and isinstance(ignore_index, int)
    if not countable or not may_wait(labels.device) or not labels.numel():
        return lambda _: True
    ignored = labels == ignore_index
    read = read_later(torch.stack((ignored.sum(), *labels.masked_fill(ignored, 0).aminmax())))

    def worth_waiting(vocabulary: int) -> bool:
        n_ignored, least, most = read()
        return n_ignored > labels.numel() * _WORTH_SKIPPING or least < 0 or most >= vocabulary

    return worth_waiting


def checked_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Linear:
    """The arguments of `F.linear`, by its rules: one dtype, or any under autocast."""
    check_floats(input=input, weight=weight, bias=bias)
    if weight is None or weight.dim() != 2 or weight.shape[1] != input.shape[-1] or weight.shape[0] == 0:
        got = None if weight is None else tuple(weight.shape)
        raise ValueError(f"weight must have shape (vocabulary, {input.shape[-1]}), not {got}")
    refuse_sharded(input=input, weight=weight, bias=bias)
    check_shape(weight.shape[:1], bias=bias)
    dtype = autocast_dtype(input.device) if input.dtype != torch.float64 else None
    if dtype is None and weight.dtype != input.dtype:
        raise TypeError(f"weight is {weight.dtype} and input is {input.dtype}: outside autocast they must agree")
    rows = input.flatten(0, -2) if input.dim() > 1 else input[None]
    return rows.to(dtype or input.dtype), weight, bias


def check_memory(weight: Tensor, accum_dtype: torch.dtype | None, max_bytes: int) -> None:
    check_choice((None, torch.float32, weight.dtype), accum_dtype=accum_dtype)
    if not isinstance(max_bytes, (int, torch.SymInt)) or max_bytes < 1:
        raise ValueError(f"max_bytes must be a positive int, not {max_bytes!r}")


def uncounted_head(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, class_weight: Tensor | None, ignore_index: int,
    skip_ignored: bool, accum_dtype: torch.dtype | None, max_bytes: int,
) -> tuple[Head, Count]:  # fmt: skip
    """The device idles from the count until the first matmul, so a caller queues what it can before it counts."""
    linear = checked_linear(input, weight, bias)
    check_class_weight("ce_weight", class_weight, input, weight.shape[0])
    check_memory(weight, accum_dtype, max_bytes)
    labels, count = _labels(target, input, weight.shape[0], ignore_index, skip_ignored)
    return Head(*linear, labels, None, class_weight), count


def checked_head(*arguments: Any) -> Head:
    """`uncounted_head`, counted at once."""
    head, count = uncounted_head(*arguments)
    return Head(head.hidden, head.weight, head.bias, head.labels, count(), head.class_weight)


def working_bytes(head: Head, max_bytes: int, chunk_mem_const: int | None) -> int:
    if chunk_mem_const is None:
        return max_bytes
    if type(chunk_mem_const) is not int or chunk_mem_const < 1 or max_bytes != MAX_BYTES:
        raise ValueError(f"chunk_mem_const must be a positive int, given without max_bytes, not {chunk_mem_const!r}")
    return chunk_mem_const * head.hidden.numel() * head.hidden.dtype.itemsize
