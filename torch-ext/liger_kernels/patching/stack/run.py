"""How the layers of one call run: from a graph, on the needed tokens alone, or as the backbone would run them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ... import _runtime as rt
from ..._recognize.token_mixing import MASK
from ..record import ran_without_op, skipped
from ..switches import Switches
from . import batch
from .attention import has_varlen_kernel
from .batch import Sequences
from .calls import PendingLayers, through_layers
from .layouts import Layout, LongerRows, OneRow, fits_varlen, hides_no_earlier_token
from .masks import Mask
from .obstacles import Obstacles, Request
from .replay import replayer_of

#: Their names in a report.
SKIP_PADDING, PACKED_ROWS, WINDOWS, REPLAY = "skip_padding", "packed rows", "sliding window", "replay"
#: With less padding than this, putting it back around attention would cost more than leaving it out saves.
_WORTH_SKIPPING = 1 / 16


class Result(NamedTuple):
    hidden: Tensor  #: the last layer's output
    layout: Layout | None = None  #: in which that is, if not in the batch's own
    shared_states: Sequence[object] = ()  #: the dicts in which the layers have left keys and values in that layout


class Reasons(NamedTuple):
    """For the report: why the layers keep their padding, if they do, and why they are not replayed."""

    padded: str | None
    no_replay: str


def note_reasons(backbone: nn.Module, named: Mapping[str, object], switches: Switches, why: Reasons) -> None:
    given = named.get(MASK)
    masks = given.values() if isinstance(given, dict) else (given,)  # ready-made ones are None without padding
    if why.padded and any(mask is not None for mask in masks):
        skipped(backbone, SKIP_PADDING, why.padded)
    if switches.replay:
        skipped(backbone, REPLAY, why.no_replay)


class Run:
    def __init__(self, request: Request, pending: PendingLayers) -> None:
        self.request, self.x = request, pending.x
        self.obstacles = Obstacles(request, pending.x, pending.calls)
        self.calls, self.masks, self.kind = self.obstacles.calls, self.obstacles.masks, self.obstacles.kind

    def through_layers(self) -> Result:
        if reason := self.obstacles.why_as_usual():
            return self._as_usual(Reasons(padded=reason, no_replay=reason))
        has_mask = self.masks[0].padding is not None
        wait_for_sequences = self._read_mask() if has_mask else self._read_positions()
        # These are looked for while the device ends its earlier work.
        why_padded, why_no_replay = self.obstacles.why_padded() if has_mask else None, self.obstacles.why_no_replay()
        sequences = wait_for_sequences()
        if isinstance(sequences, str):
            return self._as_usual(Reasons(padded=sequences, no_replay=sequences))
        if sequences is not None and why_padded:
            why = Reasons(padded=why_padded, no_replay=why_no_replay or f"the padding stays: {why_padded}")
            return self._as_usual(why, make=lambda mask: mask.made_for_padding())

        result = self._replayed(sequences) if why_no_replay is None else why_no_replay
        if isinstance(result, str):
            result = self._without_graph(sequences, why_no_replay=result)
        if sequences is not None and result.layout is not None:
            ran_without_op(self.request.backbone, SKIP_PADDING if has_mask else PACKED_ROWS)
        return result

    def _read_mask(self) -> Callable[[], Sequences | str | None]:
        """The result gives None for a batch without padding."""
        wait_for_mask, scoring = rt.copy_to_host(self.masks[0].padding), self.request.scoring

        def wait() -> Sequences | str | None:
            mask = wait_for_mask()
            is_real = mask == 1
            if is_real.all():
                return None
            if not (is_real | (mask == 0)).all() or not is_real.any():
                return "attention_mask holds other values than 0 and 1, or no 1"
            labels = None if scoring is None else scoring.labels
            is_scored = labels.scored().view(mask.shape) if labels and labels.fit(mask.shape) else None
            return batch.unpadded(is_real, is_scored, blind_tokens_see_all=self.obstacles.blind_tokens_see_all())

        return wait

    def _read_positions(self) -> Callable[[], Sequences | None]:
        """The result gives None for rows that are not packed, as transformers takes all to be when it has a cache."""
        mask = self.masks[0]
        is_counted = self.request.named.get("position_ids") is None and self.request.stack.counts_positions
        if mask.positions is None or mask.has_cache or is_counted:
            return lambda: None
        wait_for_positions = rt.copy_to_host(mask.positions)
        return lambda: batch.packed(wait_for_positions().expand(self.x.shape[:2]))

    def _has_varlen_kernel(self) -> bool:
        dtype = rt.autocast_dtype(self.x.device) or self.x.dtype
        return has_varlen_kernel(self.kind, self.x.device, dtype)

    def _is_all_varlen(self, sequences: Sequences) -> bool:
        return self._has_varlen_kernel() and all(fits_varlen(sequences, mask) for mask in self.masks)

    def _never_pads(self, sequences: Sequences) -> bool:
        needs = self.obstacles.needs
        return self._is_all_varlen(sequences) and not (needs.has_mixers or needs.padded_layers)

    def _one_row(self, sequences: Sequences, *, for_graph: bool) -> OneRow:
        assert self.kind is not None
        return OneRow(sequences, self.x.device, self.kind, varlen=self._has_varlen_kernel(), for_graph=for_graph)

    def _replayed(self, sequences: Sequences | None) -> Result | str:
        shape = self.x.shape[:2]
        layout: Layout
        if (
            sequences is None
            and self.kind == "sdpa"
            and all(hides_no_earlier_token(mask, shape[1]) for mask in self.masks)
        ):
            layout = LongerRows(shape)
        elif self.kind == "flash" and (sequences is None or self.masks[0].padding is None):
            return "without padding, flash attention waits for the device to look for packed rows"
        elif self._is_all_varlen(sequences := sequences or batch.whole_rows(shape)):
            layout = self._one_row(sequences, for_graph=True)
        else:
            return "no variable-length kernel serves this attention and this batch"
        hidden = replayer_of(self.request.backbone).replay(self.x, layout, self.calls, self.masks)
        if isinstance(hidden, str):
            return hidden
        ran_without_op(self.request.backbone, REPLAY)
        return Result(hidden, layout)

    def _whole_rows(self, why: Reasons) -> Result:
        """For a sliding window, SDPA would get a full mask and compute every score."""
        shape = self.x.shape[:2]
        if self.kind == "sdpa" and any((mask.window() or shape[1]) < shape[1] for mask in self.masks):
            sequences = batch.whole_rows(shape)
            if not self.obstacles.why_not_one_row() and self._never_pads(sequences):
                ran_without_op(self.request.backbone, WINDOWS)
                return self._in_one_row(sequences, why)
        return self._as_usual(why, make=lambda mask: mask.made_for_whole_rows())

    def _without_graph(self, sequences: Sequences | None, *, why_no_replay: str) -> Result:
        if sequences is None:
            return self._whole_rows(Reasons(padded=None, no_replay=why_no_replay))
        if self.masks[0].padding is None:  # packed rows gain only where SDPA would otherwise get a full mask
            if self.kind != "sdpa" or not self._is_all_varlen(sequences) or self.obstacles.why_not_one_row():
                return self._as_usual(Reasons(padded=None, no_replay=why_no_replay))
        elif len(sequences.places) > (1 - _WORTH_SKIPPING) * sequences.shape.numel():
            if not (self._never_pads(sequences) or self.request.switches.skip_padding):
                why = Reasons(padded="too little of the batch is unscored padding", no_replay=why_no_replay)
                return self._as_usual(why, make=lambda mask: mask.made_for_padding())
        return self._in_one_row(sequences, Reasons(padded=None, no_replay=why_no_replay))

    def _in_one_row(self, sequences: Sequences, why: Reasons) -> Result:
        self._note(why)
        layout, shared_states = self._one_row(sequences, for_graph=False), self.obstacles.shared_states()
        hidden = layout.through_layers(self.x, self.calls, self.masks, self.obstacles.needs.padded_layers)
        return Result(hidden, layout, shared_states)

    def _note(self, why: Reasons) -> None:
        note_reasons(self.request.backbone, self.request.named, self.request.switches, why)

    def _as_usual(self, why: Reasons, make: Callable[[Mask], object] = lambda mask: mask.made()) -> Result:
        self._note(why)
        return Result(through_layers(self.x, self.calls, {mask: make(mask) for mask in self.masks}))
