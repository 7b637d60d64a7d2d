"""Checking labels and counting the ignored ones, with as little waiting for the device as can be."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_shape, copy_to_host, is_integer, leaves_checks_to_host, may_wait, positions, private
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
    if not is_integer(ignore_index):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}")


def check_integers(name: str, ids: object) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in _LABEL_DTYPES:
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be a tensor of integers, not {kind}")


def _host_checks(device: torch.device, *, wait: bool) -> bool:
    """`wait` says whether the caller lets the host wait where the device could check by itself."""
    return may_wait(device) if wait else leaves_checks_to_host(device)


def _kept(live: Tensor, n_live: int, skip_ignored: bool) -> Tensor | None:
    return positions(live, n_live) if skip_ignored and n_live < len(live) * (1 - _WORTH_SKIPPING) else None


def pending_labels(
    target: Tensor, like: Tensor, *, vocabulary: int, ignore_index: int, skip_ignored: bool, n_live: int | None = None
) -> PendingLabels:
    """Starts to count the labels of `like`'s rows. Where the host must not wait, a bad one is a device assertion.

    `n_live` is the count for labels that the host has checked already.
    """
    check_integers("target", target)
    refuse_sharded(input=like, target=target)
    check_shape(like.shape[:-1], target=target)
    if target.device != like.device:
        raise ValueError(f"target is on {target.device}, but input is on {like.device}")
    if not 0 < vocabulary <= _MAX_VOCABULARY:
        raise ValueError(f"input or weight must give from 1 to {_MAX_VOCABULARY} classes, not {vocabulary}")
    check_ignore_index(ignore_index)
    target = target.flatten().long()
    live = target != ignore_index
    if n_live is not None:
        return PendingLabels(torch.where(live, target, -1).int(), wait=lambda: _kept(live, n_live, skip_ignored))
    known = (target >= 0) & (target < vocabulary)
    labels, bad = torch.where(live & known, target, -1).int(), live & ~known
    if not _host_checks(like.device, wait=skip_ignored):
        private.assert_on_device(~bad.any(), "target holds a label that is neither in the vocabulary nor ignore_index")
        return PendingLabels(labels, wait=lambda: None)
    read = copy_to_host(torch.stack((live, bad)).sum(1))

    def wait() -> Tensor | None:
        n_counted, n_bad = read().tolist()
        if n_bad:
            label = target[bad][0].item()
            raise ValueError(f"target holds {label}, which is neither in [0, {vocabulary}) nor ignore_index")
        return _kept(live, n_counted, skip_ignored)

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
    check_integers(name, ids)
    if ids.dim() == 0 or ids.shape[:-1] != target.shape:
        raise ValueError(f"{name} must have target's shape, {tuple(target.shape)}, and one more axis, not {ids.shape}")
    if ids.device != target.device:
        raise ValueError(f"{name} is on {ids.device}, but target is on {target.device}")
    rows = ids.reshape(target.numel(), ids.shape[-1]).long()
    bad = (rows < -1) | (rows >= vocabulary)
    if not _host_checks(ids.device, wait=wait):
        private.assert_on_device(~bad.any(), f"{name} holds an id that is neither in the vocabulary nor -1")
    elif bad.any():
        raise ValueError(f"{name} holds {rows[bad][0].item()}, which is neither in [0, {vocabulary}) nor -1")
    return rows.masked_fill(bad, -1)


class LabelCount(NamedTuple):
    """Of the labels that a loss scores, all of which are in the vocabulary."""

    n_live: int
    is_worth_skipping: bool


#: Which position a label scores: the one before its own, its own, or for all that is known either.
Alignment = Literal["next", "own", "either"]


class EarlyLabels(NamedTuple):
    """Labels that are copied to the host before the model runs, so that nothing later has to wait for the device."""

    given: Tensor
    on_host: Callable[[], Tensor]
    ignore_index: int
    alignment: Alignment

    def fit(self, shape: torch.Size) -> bool:
        """Whether there is one for each position of a (rows, length) batch."""
        is_flat = self.given.shape == (shape.numel(),) and (self.alignment == "own" or shape[0] == 1)
        return is_flat or self.given.shape == shape

    def scored(self) -> Tensor:
        """For each position, on the host."""
        live = self.on_host() != self.ignore_index
        if self.alignment == "own":
            return live
        next_is_live = F.pad(live[..., 1:], (0, 1))
        return next_is_live if self.alignment == "next" else next_is_live | live

    def counted(self, vocabulary: int) -> LabelCount | None:
        """None if a label is bad, which the loss then finds and names."""
        labels = self.on_host()
        ignored = labels == self.ignore_index
        least, most = labels.masked_fill(ignored, 0).aminmax()
        if least < 0 or most >= vocabulary:
            return None
        n_ignored = int(ignored.sum())
        return LabelCount(int(self.scored().sum()), is_worth_skipping=n_ignored > labels.numel() * _WORTH_SKIPPING)


def early_labels(labels: object, ignore_index: object, alignment: Alignment) -> EarlyLabels | None:
    """None where the host must not wait, or for arguments that the loss refuses."""
    if type(labels) is not Tensor or labels.dtype not in _LABEL_DTYPES or not isinstance(ignore_index, int):
        return None
    if not may_wait(labels.device) or not labels.numel() or not labels.dim():
        return None
    return EarlyLabels(labels, copy_to_host(labels.long()), ignore_index, alignment)


def early_causal_labels(labels: object, shift_labels: object, ignore_index: object) -> EarlyLabels | None:
    """Those that a causal loss scores: `shift_labels` if it is given them."""
    if shift_labels is None:
        return early_labels(labels, ignore_index, "next")
    return early_labels(shift_labels, ignore_index, "own")
