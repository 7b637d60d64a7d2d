"""Where the tokens lie while the layers run, and the layers' calls for that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._recognize.token_mixing import CACHES, TOKEN_AXES, is_for_each_token, is_scalar
from ..._runtime import ceil_div, ceil_pow2, copy_to_device
from ..._runtime.private import tree_map_only
from .attention import Bounds, FlatMask, Kind, Padding
from .batch import Sequences
from .calls import LayerCall
from .masks import Mask
from .mixers import MixerMask, PaddedCache

#: A graph's number of tokens is a multiple of this, and its number of sequences a multiple of the other.
GRAIN, _SEQUENCE_GRAIN = 256, 8
#: Numbers that change with every batch and that no layer of a graph reads. Each value would make a bucket.
_BATCH_COUNTS = ("num_items_in_batch", "max_length_q", "max_length_k")


class LaidOutCalls(NamedTuple):
    calls: list[LayerCall]
    tensors: list[Tensor]  #: all that they hold, each once. A graph's are shared with nothing else


def _round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


class Layout(ABC):
    """In a graph's layout, filler follows the tokens. Nothing sees it, and it gets no gradient."""

    is_for_graph: bool
    n_tokens: int  #: with the filler

    @abstractmethod
    def gather(self, tensor: Tensor, axis: int = -2) -> Tensor:
        """For a tensor whose tokens lie along this axis, and its rows along the one before. A graph gets a copy."""

    @abstractmethod
    def spread(self, hidden: Tensor) -> Tensor:
        """Back to (rows, length, ...), with zeros for the padding."""

    @abstractmethod
    def key(self) -> tuple[object, ...]:
        """What a graph depends on beside its tensors' shapes."""

    @abstractmethod
    def _masks(self, pending: Sequence[Mask], position_ids: Tensor | None, tensors: list[Tensor]) -> list[object]:
        """What takes the place of each. The tensors in them are added to `tensors`."""

    def laid_out(self, x: Tensor, calls: Sequence[LayerCall], pending: Sequence[Mask]) -> LaidOutCalls:
        """For calls that hold these masks, on hidden states that have the shape of `x` in the batch."""
        tensors: list[Tensor] = []
        masks = self._masks(pending, calls[0].named.get("position_ids"), tensors)
        replaced = dict(zip(map(id, pending), masks, strict=True))  # layers share their values

        def gathered(tensor: Tensor, axis: int) -> Tensor:
            tensors.append(self.gather(tensor, axis))
            return tensors[-1]

        def replacement(name: str | None, value: Any) -> object:
            if id(value) in replaced:
                return replaced[id(value)]
            if is_scalar(value):
                return None if self.is_for_graph and name in _BATCH_COUNTS else value
            if name in TOKEN_AXES:
                replaced[id(value)] = tree_map_only(Tensor, partial(gathered, axis=TOKEN_AXES[name]), value)
            elif name in CACHES:
                replaced[id(value)] = PaddedCache(value, self.spread_heads)
            elif name is None and is_for_each_token(value, x):
                replaced[id(value)] = gathered(value, -2)
            # Anything else only passes through the layer. A graph must not keep this step's.
            return replaced.get(id(value), None if self.is_for_graph else value)

        return LaidOutCalls([call.with_arguments(replacement) for call in calls], tensors)

    def spread_record(self, rows: Tensor) -> Tensor:
        """What a hook has collected in a layer, with or without an axis for the batch."""
        return self.spread(rows) if rows.dim() == 3 else self.spread(rows.unsqueeze(0)).flatten(0, 1)

    def spread_heads(self, heads: Tensor) -> Tensor:
        return self.spread(heads.transpose(1, 2)).transpose(1, 2)


class LongerRows(Layout):
    """A graph's layout for whole rows, whose attention needs no mask."""

    is_for_graph = True

    def __init__(self, shape: torch.Size) -> None:
        rows, self.length = shape
        self.longer = _round_up(self.length, max(1, GRAIN // ceil_pow2(rows)))
        self.n_tokens = rows * self.longer

    def gather(self, tensor: Tensor, axis: int = -2) -> Tensor:
        return F.pad(tensor, (0, 0) * (-axis - 1) + (0, self.longer - self.length)).contiguous()

    def spread(self, hidden: Tensor) -> Tensor:
        return hidden[:, : self.length].contiguous()

    def key(self) -> tuple[object, ...]:
        return ()

    def _masks(self, pending: Sequence[Mask], position_ids: Tensor | None, tensors: list[Tensor]) -> list[object]:
        return [None] * len(pending)


def hides_no_earlier_token(mask: Mask, length: int) -> bool:
    """Other than the padding."""
    return mask.is_plain(length) and (mask.window() or length) >= length


def fits_varlen(sequences: Sequences, mask: Mask) -> bool:
    """Whether attention within each sequence is what the mask asks for."""
    length = sequences.shape[1]
    is_plain = hides_no_earlier_token(mask, length) if sequences.has_gaps else mask.is_plain(length)
    return sequences.are_apart and is_plain


def _with_filler(sequences: Sequences, n_filler: int) -> Sequences:
    """It repeats the batch's first position, and is one more sequence. Empty ones follow."""
    n_tokens, is_blind = len(sequences.places) + n_filler, sequences.is_blind
    n_more = _round_up(len(sequences.bounds), _SEQUENCE_GRAIN) + 1 - len(sequences.bounds)
    return sequences._replace(
        places=torch.cat((sequences.places, sequences.places[:1].expand(n_filler))),
        bounds=F.pad(sequences.bounds, (0, n_more), value=n_tokens),
        longest=max(GRAIN, ceil_pow2(sequences.longest)),
        is_blind=None if is_blind is None else F.pad(is_blind, (0, n_filler)),
    )


class OneRow(Layout):
    """The needed tokens alone, as a batch of one."""

    def __init__(
        self, sequences: Sequences, device: torch.device, kind: Kind, *, varlen: bool, for_graph: bool
    ) -> None:
        self.n_needed, self.kind, self.varlen, self.is_for_graph = len(sequences.places), kind, varlen, for_graph
        self.sequences = _with_filler(sequences, -self.n_needed % GRAIN) if for_graph else sequences
        self.n_tokens = len(self.sequences.places)
        self.places = copy_to_device(self.sequences.places, device)
        #: For packed rows, which only need another shape.
        self.is_whole = not for_graph and self.n_needed == sequences.shape.numel()

    def gather(self, tensor: Tensor, axis: int = -2) -> Tensor:
        shape = list(tensor.shape)
        shape[axis - 1] = self.sequences.shape[0]  # the rows may share their positions
        flat = tensor.expand(shape).flatten(axis - 1, axis)
        return (flat if self.is_whole else flat.index_select(axis, self.places.to(tensor.device))).unsqueeze(axis - 1)

    def spread(self, hidden: Tensor) -> Tensor:
        shape, places, tokens = self.sequences.shape, self.places.to(hidden.device), hidden.squeeze(0)
        if self.is_whole:
            return tokens.unflatten(0, shape)
        if self.n_tokens > self.n_needed:
            places, tokens = places[: self.n_needed], tokens[: self.n_needed]
        padded = tokens.new_zeros((shape.numel(), *tokens.shape[1:])).index_copy_(0, places, tokens)
        return padded.unflatten(0, shape)

    def spread_record(self, rows: Tensor) -> Tensor:
        tokens = rows.reshape(1, -1, rows.shape[-1])
        if tokens.shape[1] != self.n_tokens:  # from a layer that had its padding
            tokens = tokens.index_select(1, self.places.to(rows.device))
        return super().spread_record(tokens if rows.dim() == 3 else tokens[0])

    def key(self) -> tuple[object, ...]:
        return (self.sequences.longest,)

    def _padded_mask(self, pending: Mask) -> object:
        is_simple = self.kind == "sdpa" and self.sequences.are_left_aligned and not pending.is_for_mixers
        if is_simple and hides_no_earlier_token(pending, self.sequences.shape[1]):
            return None  # the padding comes last, so causal attention hides it
        return pending.made_for_padding()

    def _masks(self, pending: Sequence[Mask], position_ids: Tensor | None, tensors: list[Tensor]) -> list[object]:
        sequences, device = self.sequences, self.places.device
        bounds = None
        if self.varlen:
            is_blind = None if sequences.is_blind is None else copy_to_device(sequences.is_blind, device)
            on_device = copy_to_device(sequences.bounds, device)
            bounds = Bounds(on_device, sequences.bounds.tolist()[1:], sequences.longest, is_blind)
            tensors += [bounds.bounds] if is_blind is None else [bounds.bounds, is_blind]

        def flat(mask: Mask) -> FlatMask | MixerMask:
            if mask.is_for_mixers:
                return MixerMask(mask.made_for_padding(), self.spread, self.gather)
            window, padded_mask = mask.window(), cache(partial(self._padded_mask, mask))
            padding = Padding(self.spread_heads, partial(self.gather, axis=-3), padded_mask, position_ids)
            # For whole rows that need no mask, SDPA may have a faster kernel.
            needs_no_mask = sequences.are_whole_rows and hides_no_earlier_token(mask, sequences.longest)
            return FlatMask(
                self.kind,
                bounds if fits_varlen(sequences, mask) and (self.is_for_graph or not needs_no_mask) else None,
                window if window is not None and window < sequences.longest else None,
                None if self.is_for_graph else padding,
            )

        return [flat(mask) for mask in pending]

    def _with_padding(self, function: Callable[[Tensor], Tensor], hidden: Tensor, x: Tensor) -> Tensor:
        """The padding gets its values from `x`, since a function may have no gradient at zero."""
        filler = x.detach().to(hidden.device, hidden.dtype).flatten(0, 1)
        padded = filler.index_copy(0, self.places.to(hidden.device), hidden.squeeze(0))
        return self.gather(function(padded.view_as(x)))

    def through_layers(
        self, x: Tensor, calls: Sequence[LayerCall], masks: Sequence[Mask], padded_layers: Collection[int]
    ) -> Tensor:
        """From the batch's hidden states to the last layer's in this layout."""
        hidden, made = self.gather(x), cache(self._padded_mask) if padded_layers else self._padded_mask
        for number, call in enumerate(self.laid_out(x, calls, masks).calls):
            if number in padded_layers:
                hidden = self._with_padding(calls[number].with_masks(made).run, hidden, x)
            else:
                hidden = call.run(hidden)
            for interlude in call.interludes:
                hidden = self._with_padding(interlude.run, hidden, x)
        return hidden
