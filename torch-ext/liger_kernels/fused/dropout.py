"""The dropouts before a projection's adapters. They draw the masks that `F.dropout` draws, and keep none of them."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt

#: One for each adapter, in the device's own format. None for a rate of 0.
Masks = list[Tensor | None]
#: Threads share a device's generator, and one that drew in between would make the backward's masks other ones.
_GENERATOR = threading.Lock()


class Dropouts(NamedTuple):
    rates: tuple[float, ...]
    shape: torch.Size
    dtype: torch.dtype  #: of the tensor that `F.dropout` would get: a GPU deals out its random numbers by that
    device: torch.device

    def draw(self) -> Masks:
        unread = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return [torch.native_dropout(unread, rate, True)[1] if rate else None for rate in self.rates]

    def draw_repeatably(self) -> tuple[Tensor, Masks]:
        """The state for `draw_again`, and the masks."""
        with _GENERATOR:
            return rt.random_state(self.device), self.draw()

    def draw_again(self, random_state: Tensor) -> Masks:
        with _GENERATOR, rt.from_random_state(self.device, random_state):
            return self.draw()


def dropped(x: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """Dropout is its own transpose, so this serves values and gradients alike."""
    return x if mask is None else torch.ops.aten.native_dropout_backward.default(x, mask, 1 / (1 - rate))
