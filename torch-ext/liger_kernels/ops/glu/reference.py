"""The gated activations in PyTorch."""

from torch import Tensor

from ... import _runtime as rt
from .._shared.activations import ACTIVATIONS


def check(
    gate: rt.TensorLike, up: rt.TensorLike | None, activation: str, *, packed: bool, limit: float | None = None
) -> None:
    rt.check_floats(gate=gate, up=up)
    rt.check_shape(gate.shape, up=up)
    rt.check_choice(ACTIVATIONS, activation=activation)
    if limit is not None:
        rt.check_number("limit", limit, 0, closed=False)
    if packed and gate.shape[-1] % 2:
        raise ValueError(f"without up, gate holds both halves, so its last axis must be even, not {gate.shape[-1]}")


def reference(gate: Tensor, up: Tensor | None, activation: str, *, packed: bool, limit: float | None = None) -> Tensor:
    """If `packed`, gate's last axis holds the gate and then up. Otherwise, without up, it is the activation alone."""
    if packed:
        gate, up = gate.chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), None if up is None else up.clamp(-limit, limit)
    y = ACTIVATIONS[activation](gate)  # rounds to gate's dtype
    return y if up is None else y * up
