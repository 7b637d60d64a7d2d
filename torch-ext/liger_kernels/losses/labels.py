"""Checking labels and counting the ignored ones, with as little waiting for the device as can be."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import check_shape, may_wait, positions, private, read_later
from .arguments import refuse_sharded

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)
_MAX_VOCABULARY = 2**24  # an argmax travels as an fp32 number
# Gathering the live tokens costs about as much as computing one token in a hundred.
_WORTH_SKIPPING = 1 / 64


class PendingLabels(NamedTuple):
    labels: Tensor  #: flat and in int32, with -1 for the ignored
    #: Waits for the device, raises for a bad label, and gives the positions of the tokens to compute, or None for all.
    wait: Callable[[], Tensor | None]


class Labels(NamedTuple):
    labels: Tensor
    kept: Tensor | None


def check_ignore_index(ignore_index: object) -> None:
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")


def _check_integers(name: str, ids: object) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in _LABEL_DTYPES:
        raise TypeError(f"{name} must be a tensor of integers, not {getattr(ids, 'dtype', type(ids).__name__)}")


def pending_labels(
    target: Tensor, like: Tensor, *, vocabulary: int, ignore_index: int, skip_ignored: bool
) -> PendingLabels:
    """Starts to count the labels of `like`'s rows. Where the host must not wait, a bad one is a device assertion."""
    _check_integers("target", target)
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
        private.assert_on_device(~bad.any(), "target holds a label that is neither in the vocabulary nor ignore_index")
        return PendingLabels(labels, wait=lambda: None)
    read = read_later(torch.stack((live, bad)).sum(1))

    def wait() -> Tensor | None:
        n_live, n_bad = read()
        if n_bad:
            label = target[bad][0].item()
            raise ValueError(f"target holds {label}, which is neither in [0, {vocabulary}) nor ignore_index")
        return positions(live, n_live) if skip_ignored and n_live < len(live) * (1 - _WORTH_SKIPPING) else None

    return PendingLabels(labels, wait)


def checked_labels(
    target: Tensor, like: Tensor, *, vocabulary: int, ignore_index: int, skip_ignored: bool = False
) -> Labels:
    """`pending_labels`, waited for at once."""
    labels, wait = pending_labels(
        target, like, vocabulary=vocabulary, ignore_index=ignore_index, skip_ignored=skip_ignored
    )
    return Labels(labels, kept=wait())


def checked_ids(name: str, ids: Tensor | None, target: Tensor, vocabulary: int, *, wait: bool) -> Tensor:
    """Some token ids for each target, padded with -1, as (tokens, k) in int64. None gives k = 0.

    Unless the host may `wait` for the device, a bad id is a device assertion.
    """
    if ids is None:
        return target.new_empty((target.numel(), 0), dtype=torch.int64)
    _check_integers(name, ids)
    if ids.dim() == 0 or ids.shape[:-1] != target.shape:
        raise ValueError(f"{name} must have target's shape, {tuple(target.shape)}, and one more axis, not {ids.shape}")
    if ids.device != target.device:
        raise ValueError(f"{name} is on {ids.device}, but target is on {target.device}")
    rows = ids.reshape(target.numel(), ids.shape[-1]).long()
    bad = (rows < -1) | (rows >= vocabulary)
    if not may_wait(ids.device) or not (wait or ids.device.type == "cpu"):
        private.assert_on_device(~bad.any(), f"{name} holds an id that is neither in the vocabulary nor -1")
    elif bad.any():
        raise ValueError(f"{name} holds {rows[bad][0].item()}, which is neither in [0, {vocabulary}) nor -1")
    return rows.masked_fill(bad, -1)


def count_labels_early(labels: Tensor | None, ignore_index: int) -> Callable[[int], bool]:
    """Counts them before the model runs. The result tells, for a vocabulary's size, if the loss should wait for them.

    It need not where all are valid and too few are ignored for skipping to pay.
    """
    if type(labels) is not Tensor or labels.dtype != torch.int64 or not isinstance(ignore_index, int):
        return lambda _: True
    if not may_wait(labels.device) or not (n_labels := labels.numel()):
        return lambda _: True
    ignored = labels == ignore_index
    read = read_later(torch.stack((ignored.sum(), *labels.masked_fill(ignored, 0).aminmax())))

    def worth_waiting(vocabulary: int) -> bool:
        n_ignored, least, most = read()
        return n_ignored > n_labels * _WORTH_SKIPPING or least < 0 or most >= vocabulary

    return worth_waiting
