"""Checking labels and counting the ignored ones, with as little waiting for the device as can be."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import check_shape, copy_to_host, is_integer, leaves_checks_to_host, may_wait, positions, private
from ..ops.token_stats.shards import WHOLE, Shard, from_each_rank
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


class _Report(NamedTuple):
    """What a rank of a sharded vocabulary tells the others of its ids."""

    n_live: int
    n_bad: int
    checksum: int
    layout: int  #: of the shards, as it takes them to be


def _compared_with_other_ranks(
    name: str, ids: Tensor, bad: Tensor, live: Tensor, shard: Shard, *, on_host: bool
) -> Callable[[], int | None]:
    """Ranks that disagree would wait for each other for ever, so all of them learn of a fault on any, and raise.

    The result does so, and gives the count of live ids. Unless the check is `on_host`, it is a device assertion.
    """
    checksum = ((ids + 2) * torch.arange(1, len(ids) + 1, device=ids.device)).sum()
    layout = checksum.new_full((), shard.vocabulary * 2**32 + shard.widest)
    table = from_each_rank(torch.stack((live.sum(), bad.sum(), checksum, layout)), shard)
    if not on_host:
        is_sound = (table == table[0]).all() & ~bad.any()
        private.assert_on_device(is_sound, f"{name} holds a bad id, or it or the shards differ between the ranks")
        return lambda: None
    read = copy_to_host(table)

    def wait() -> int:
        reports = [_Report(*row) for row in read().tolist()]
        own = reports[shard.rank]
        if any(report.layout != own.layout for report in reports):
            raise ValueError("the ranks differ in their number of words: give shards=VocabShards(group, sizes)")
        for rank, report in enumerate(reports):
            if report.n_bad:
                which = ids[bad][0].item() if rank == shard.rank else "an id"
                raise ValueError(f"{name} holds {which} on rank {rank}, which is not in [0, {shard.vocabulary})")
        if any(report != own for report in reports):
            raise ValueError(
                f"{name} differs between the ranks that share the vocabulary, which must all have the same tokens. "
                "A head that FSDP has sharded has to be gathered first"
            )
        return own.n_live

    return wait


def pending_labels(
    target: Tensor,
    like: Tensor,
    *,
    vocabulary: int,
    ignore_index: int,
    skip_ignored: bool,
    n_live: int | None = None,
    shard: Shard = WHOLE,
) -> PendingLabels:
    """Starts to count the labels of `like`'s rows. Where the host must not wait, a bad one is a device assertion.

    `n_live` is the count for labels that the host has checked already. With a `shard`, it is a collective call.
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
    if n_live is not None and not shard.group:
        return PendingLabels(torch.where(live, target, -1).int(), wait=lambda: _kept(live, n_live, skip_ignored))
    known = (target >= 0) & (target < vocabulary)
    labels, bad = torch.where(live & known, target, -1).int(), live & ~known
    if shard.group:  # whatever the host knows of this rank's labels, it knows nothing of the others'
        on_host = _host_checks(like.device, wait=skip_ignored and n_live is None)
        counted = _compared_with_other_ranks("target", target, bad, live, shard, on_host=on_host)

        def wait_for_all() -> Tensor | None:
            count = counted() if on_host else n_live
            return None if count is None else _kept(live, count, skip_ignored)

        return PendingLabels(labels, wait_for_all)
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
    target: Tensor,
    like: Tensor,
    *,
    vocabulary: int,
    ignore_index: int,
    skip_ignored: bool = False,
    shard: Shard = WHOLE,
) -> Labels:
    """`pending_labels`, waited for at once."""
    labels, wait = pending_labels(
        target, like, vocabulary=vocabulary, ignore_index=ignore_index, skip_ignored=skip_ignored, shard=shard
    )
    return Labels(labels, kept=wait())


class PendingIds(NamedTuple):
    ids: Tensor  #: (tokens, k) in int64, with -1 for padding and for a bad id
    wait: Callable[[], object]  #: raises for a bad id


def pending_ids(
    name: str, ids: Tensor | None, target: Tensor, vocabulary: int, *, wait: bool, shard: Shard = WHOLE
) -> PendingIds:
    """Starts to check some token ids for each target, padded with -1. None gives k = 0.

    Unless the host may `wait` for the device, a bad id is a device assertion.
    """
    if ids is None:
        return PendingIds(target.new_empty((target.numel(), 0), dtype=torch.int64), wait=lambda: None)
    check_integers(name, ids)
    if ids.dim() == 0 or ids.shape[:-1] != target.shape:
        raise ValueError(f"{name} must have target's shape, {tuple(target.shape)}, and one more axis, not {ids.shape}")
    if ids.device != target.device:
        raise ValueError(f"{name} is on {ids.device}, but target is on {target.device}")
    rows = ids.reshape(target.numel(), ids.shape[-1]).long()
    bad = (rows < -1) | (rows >= vocabulary)
    safe, on_host = rows.masked_fill(bad, -1), _host_checks(ids.device, wait=wait)
    if shard.group:
        flat = rows.flatten()
        compared = _compared_with_other_ranks(name, flat, bad.flatten(), flat >= 0, shard, on_host=on_host)
        return PendingIds(safe, compared)
    if not on_host:
        private.assert_on_device(~bad.any(), f"{name} holds an id that is neither in the vocabulary nor -1")
        return PendingIds(safe, wait=lambda: None)
    any_is_bad = copy_to_host(bad.any())

    def refuse_bad() -> None:
        if any_is_bad():
            raise ValueError(f"{name} holds {rows[bad][0].item()}, which is neither in [0, {vocabulary}) nor -1")

    return PendingIds(safe, refuse_bad)


def checked_ids(
    name: str, ids: Tensor | None, target: Tensor, vocabulary: int, *, wait: bool, shard: Shard = WHOLE
) -> Tensor:
    """`pending_ids`, waited for at once."""
    pending = pending_ids(name, ids, target, vocabulary, wait=wait, shard=shard)
    pending.wait()
    return pending.ids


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
