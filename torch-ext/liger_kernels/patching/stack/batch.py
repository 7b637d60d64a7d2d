"""Which tokens of a batch the layers need, and the sequences that these form. All of it is worked out on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sequences(NamedTuple):
    """The needed tokens of a (rows, length) batch, in their order."""

    shape: torch.Size
    places: Tensor  #: of each in the flattened batch
    bounds: Tensor  #: 0, then where each sequence ends among them, in int32
    longest: int
    #: Padding that is scored and comes before its row's real tokens sees nothing. Each is a sequence by itself.
    is_blind: Tensor | None = None
    #: False if padding is needed after a real token. That sees others and is not seen, which only a mask can say.
    are_apart: bool = True
    has_gaps: bool = False  #: whether padding lies between a row's real tokens, where a window would count it
    are_left_aligned: bool = False  #: whether each row is one sequence from its first position on

    @property
    def are_whole_rows(self) -> bool:
        return self.are_left_aligned and len(self.places) == self.shape.numel()


def _sequences(needed: Tensor, starts: Tensor) -> Sequences:
    places = needed.flatten().nonzero()[:, 0]
    bounds = F.pad(starts.flatten()[places].nonzero()[:, 0], (0, 1), value=len(places)).int()
    return Sequences(needed.shape, places, bounds, longest=int(bounds.diff().max()))


def packed(position_ids: Tensor) -> Sequences | None:
    """As transformers reads them: a sequence ends wherever they do not rise by one. None if each row is just one."""
    starts = F.pad(position_ids.diff() != 1, (1, 0), value=True)
    return _sequences(torch.ones_like(starts), starts) if starts.sum() > len(starts) else None


def whole_rows(shape: torch.Size) -> Sequences:
    rows, length = shape
    bounds = torch.arange(0, rows * length + 1, length, dtype=torch.int32)
    return Sequences(shape, torch.arange(rows * length), bounds, longest=length, are_left_aligned=True)


def unpadded(is_real: Tensor, is_scored: Tensor | None, *, blind_tokens_see_all: bool) -> Sequences:
    """For a batch with a real token. Eager attention gives a token that may see nothing the mean of its whole row."""
    scored_padding = torch.zeros_like(is_real) if is_scored is None else is_scored & ~is_real
    if blind_tokens_see_all:
        scored_padding = scored_padding.any(1, keepdim=True) & ~is_real
    n_real_so_far = is_real.cumsum(1)
    is_blind = scored_padding & (n_real_so_far == 0)
    sequences = _sequences(is_real | scored_padding, starts=is_blind | (is_real & (n_real_so_far == 1)))
    follows_padding = is_real[:, 1:] & ~is_real[:, :-1]
    n_scored_padding, n_blind = int(scored_padding.sum()), int(is_blind.sum())
    return sequences._replace(
        is_blind=is_blind.flatten()[sequences.places] if n_blind else None,
        are_apart=n_scored_padding == (0 if blind_tokens_see_all else n_blind),
        has_gaps=bool((follows_padding & (n_real_so_far[:, 1:] > 1)).any()),
        are_left_aligned=not (n_scored_padding or follows_padding.any()),
    )
