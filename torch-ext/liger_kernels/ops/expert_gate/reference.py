"""The experts' gate in PyTorch."""

from typing import Literal, NamedTuple

from torch import Tensor

from ... import _runtime as rt
from .._shared.activations import ACTIVATIONS

Packing = Literal["halves", "interleaved", "gate alone"]


class Gate(NamedTuple):
    """`activation(gate) * (up + up_offset)`, or without up, the activation alone."""

    activation: str | None  #: `glu`'s name for it. None leaves the gate as it is.
    packing: Packing = "halves"  #: how a row holds the gate and up
    limit: float | None = None  #: the gate is first clamped to at most this, and up to within this of zero
    up_offset: float = 0.0

    def output_width(self, width: int) -> int:
        return width if self.packing == "gate alone" else width // 2


IDENTITY = Gate(activation=None, packing="gate alone")


class Rows(NamedTuple):
    """What is known of the rows, which are sorted by expert. `shares` and `experts` may have more numbers than rows."""

    ends: Tensor  #: of each expert's. Those after the last expert's are neither read nor written.
    shares: Tensor  #: the router's, by which each row's result is multiplied
    experts: Tensor | None = None  #: each row's, if there is a bias


def check(both: rt.TensorLike, bias: rt.TensorLike | None, n_experts: int, gate: Gate) -> None:
    rt.check_floats(both=both, bias=bias)
    rt.check_shape((n_experts, both.shape[1]), bias=bias)
    if gate.packing != "gate alone" and both.shape[1] % 2:
        raise ValueError(f"the experts' first layer gives the gate and up, so its width cannot be {both.shape[1]}")


def gated(both: Tensor, gate: Gate) -> Tensor:
    first, up = both, None
    if gate.packing != "gate alone":
        first, up = both.chunk(2, -1) if gate.packing == "halves" else (both[..., ::2], both[..., 1::2])
    if gate.limit is not None:
        first, up = first.clamp(max=gate.limit), None if up is None else up.clamp(-gate.limit, gate.limit)
    y = first if gate.activation is None else ACTIVATIONS[gate.activation](first)
    return y if up is None else y * (up + gate.up_offset)


def reference(both: Tensor, bias: Tensor | None, rows: Rows, gate: Gate) -> Tensor:
    if bias is not None and rows.experts is not None:
        both = both + bias[rows.experts[: len(both)]]
    return (gated(both, gate) * rows.shares[: len(both), None]).to(both.dtype)
