"""Values that attention's edited code has put off, so that one kernel can compute them together with their use.

`attention_flow` has seen to it that each is settled before it reaches code that does not expect it.
"""

from typing import Any

from torch import Tensor

from ...fused.gated_output import gated
from ...ops.norm.op import norm
from ...ops.norm.reference import Norm


class Pending:
    value: Tensor | None = None  #: once it has been settled

    def compute(self) -> Tensor:
        raise NotImplementedError  # an abstract base class would make `isinstance` several times as slow

    def transpose(self, first: int, second: int) -> "Tensor | Pending":
        return settled(self).transpose(first, second)

    def view(self, *shape: Any) -> "Tensor | Pending":
        return settled(self).view(*shape)


def settled(x: Any) -> Any:
    """A pending value as a tensor, and anything else as it is."""
    if not isinstance(x, Pending):
        return x
    if x.value is None:
        x.value = x.compute()
    return x.value


def _sizes(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the arguments of `view` or `reshape`."""
    return tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape


class PendingNorm(Pending):
    def __init__(self, x: Tensor, rms: Norm) -> None:
        self.x, self.rms = x, rms
        self.shape, self.dtype = x.shape, rms.options.out_dtype or x.dtype

    def compute(self) -> Tensor:
        return norm(self.x, self.rms.weight, self.rms.options)

    def transpose(self, first: int, second: int) -> Tensor | Pending:
        if self.value is not None or self.x.dim() - 1 in (first, second):
            return settled(self).transpose(first, second)
        return PendingNorm(self.x.transpose(first, second), self.rms)

    def view(self, *shape: Any) -> Tensor | Pending:
        if self.value is not None or _sizes(shape)[-1:] != (self.shape[-1],):
            return settled(self).view(*shape)
        return PendingNorm(self.x.reshape(*shape), self.rms)


class PendingReshape(Pending):
    """It would be a copy for a gate that has q's heads between its own."""

    def __init__(self, x: Tensor, shape: tuple[Any, ...]) -> None:
        self.x, self.sizes = x, _sizes(shape)

    def compute(self) -> Tensor:
        return self.x.reshape(self.sizes)

    def would_be_like(self, other: Tensor) -> bool:
        x, sizes = self.x, self.sizes
        if (x.numel(), len(sizes), x.dtype, x.device) != (other.numel(), other.dim(), other.dtype, other.device):
            return False
        return sizes.count(-1) < 2 and all(size in (-1, n) for size, n in zip(sizes, other.shape, strict=True))


class PendingGate(Pending):
    def __init__(self, x: Tensor, gate: Tensor) -> None:
        self.x, self.gate = x, gate

    def compute(self) -> Tensor:
        return gated(self.x, self.gate)


class Piece(Pending):
    """One of the two that a tensor's channels have been split into. `source` is that tensor."""

    def __init__(self, source: Tensor, piece: Tensor, *, is_tail: bool) -> None:
        self.source, self.piece, self.is_tail = source, piece, is_tail

    def compute(self) -> Tensor:
        return self.piece


class TurnedTail(Pending):
    """The second `Piece` of `source` after its rotation, which has written the first one beside it into `whole`."""

    def __init__(self, source: Tensor, whole: Tensor, width: int) -> None:
        self.source, self.whole, self.width = source, whole, width

    def compute(self) -> Tensor:
        return self.whole[..., -self.width :]
