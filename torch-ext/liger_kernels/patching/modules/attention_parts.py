"""What attention's edited code calls. Each is a method of the module, and does what the code that it replaces did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._recognize import latent_keys as names
from ..._recognize.adapters import is_adapted
from ..._recognize.attention_input import ITSELF
from ..._recognize.linears import fusable_projection
from ..._recognize.premises import Premises
from ..._recognize.probe import Function
from ..._runtime.private import submodules_of
from ...fused.gated_output import gated_output
from ...fused.norm_qkv import norm_qkv
from ...ops.latent_keys.op import latent_keys
from ..record import LORA, ran, skipped
from .norms import fusable_norm
from .pending import Pending, PendingGate, PendingNorm, PendingReshape, Piece, TurnedTail, settled
from .rotary import NORMED_ROPE

LATENT_NORM, LATENT_KEYS, GATED_OUTPUT = "latent norm + projection", "latent keys and values", "gate + projection"


class Projected(NamedTuple):
    """Attention's input once the layer has applied the projections to it.

    `attention_input` has seen that it has no other use, or else that `ITSELF` is among the outputs.
    """

    shape: torch.Size
    outputs: dict[str, Tensor]

    def take(self, name: str) -> Tensor:
        """It lets go of each output but the last, which still tells the dtype and the device."""
        return self.outputs.pop(name) if len(self.outputs) > 1 else self.outputs[name]

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.outputs.values())).dtype

    @property
    def device(self) -> torch.device:
        return next(iter(self.outputs.values())).device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]


def input_itself(self: nn.Module, x: Tensor | Projected) -> Tensor:
    return x.outputs[ITSELF] if isinstance(x, Projected) else x


def masked(self: nn.Module, function: Function, x: Tensor | Projected, mask: Tensor | None) -> Tensor | Projected:
    """`function(x, mask)`, which scales each token. The linear layers have no biases, so it may come after them."""
    if not isinstance(x, Projected):
        return function(x, mask)
    return Projected(x.shape, {name: function(output, mask) for name, output in x.outputs.items()})


def as_tensor(self: nn.Module, x: object) -> object:
    return settled(x)


def _with_pending_input(self: nn.Module, name: str, x: PendingNorm | PendingGate) -> Tensor | None:
    """A linear layer's output from one node with what comes before it, or None if it has to be called."""
    kernel = LATENT_NORM if isinstance(x, PendingNorm) else GATED_OUTPUT
    projection = fusable_projection(self, (name,))
    if isinstance(projection, str):
        skipped(self, kernel, projection)
        return None
    ran(self, kernel, x.x)
    if isinstance(x, PendingGate):
        return gated_output(x.x, x.gate, projection)
    _, output = norm_qkv(x.x, x.rms, projection, as_residual=False)
    return output


def apply_part(self: nn.Module, name: str, x: Any) -> Any:
    """`self.name(x)`"""
    if isinstance(x, Projected):
        if name in x.outputs:
            return x.take(name)
        x = x.outputs[ITSELF]
    if isinstance(x, Pending):
        if isinstance(x, (PendingNorm, PendingGate)) and x.value is None:
            if (output := _with_pending_input(self, name, x)) is not None:
                return output
        x = settled(x)
    part = submodules_of(self).get(name)
    if part is None or type(part) is nn.Linear or not is_adapted(part):
        return (getattr(self, name) if part is None else part)(x)
    projection = fusable_projection(self, (name,))
    if isinstance(projection, str):
        skipped(part, LORA, projection)
        return part(x)
    ran(part, LORA, x)
    (output,) = projection.forward(x)
    return output


def _pending_norm(self: nn.Module, name: str, x: object) -> PendingNorm | str:
    part = submodules_of(self).get(name)
    if part is None or not isinstance(x, Tensor) or not x.dim():
        return "is no norm"
    rms = fusable_norm(part, x.dtype, x.shape[-1])
    if isinstance(rms, str):
        return rms
    ran(part, "rms_norm", x, rms.weight)
    return PendingNorm(x, rms)


def head_norm(self: nn.Module, name: str, x: Any) -> Any:
    """`self.name(x)`, for a rotation to compute."""
    pending = _pending_norm(self, name, settled(x))
    if isinstance(pending, str):
        skipped(self, NORMED_ROPE, f"{name} {pending}")
        return apply_part(self, name, x)
    return pending


def latent_norm(self: nn.Module, name: str, x: Any) -> Any:
    """`self.name(x)`, for a linear layer's node to compute if it is a norm."""
    pending = _pending_norm(self, name, x) if torch.is_grad_enabled() and not torch.compiler.is_compiling() else ""
    return apply_part(self, name, x) if isinstance(pending, str) else pending


def reshaped_gate(self: nn.Module, x: Any, *shape: Any) -> Any:
    """`x.reshape(*shape)`"""
    return PendingReshape(x, shape) if type(x) is Tensor and not torch.compiler.is_compiling() else x.reshape(*shape)


def times_gate(self: nn.Module, *, x: Any, gate: Any) -> Any:
    """`x * gate.sigmoid()`"""
    if type(x) is Tensor and x.is_floating_point() and x.dim() and not torch.compiler.is_compiling():
        if isinstance(gate, PendingReshape) and gate.value is None and gate.would_be_like(x):
            return PendingGate(x, gate.x)
        gate = settled(gate)
        if type(gate) is Tensor and (gate.shape, gate.dtype, gate.device) == (x.shape, x.dtype, x.device):
            return PendingGate(x, gate)
        skipped(self, GATED_OUTPUT, "the gate has another shape or dtype than what it multiplies")
    return x * settled(gate).sigmoid()


def split_channels(self: nn.Module, x: Tensor, sizes: list[int]) -> tuple[Piece, Piece]:
    head, tail = torch.split(x, sizes, dim=-1)
    return Piece(x, head, is_tail=False), Piece(x, tail, is_tail=True)


def join_channels(self: nn.Module, head: Any, tail: Any) -> Tensor:
    if isinstance(head, Piece) and isinstance(tail, TurnedTail) and tail.source is head.source:
        if not head.is_tail and head.value is None:  # nobody has seen it, so nobody has changed it
            return tail.whole
    return torch.cat((settled(head), settled(tail)), dim=-1)


def cut(self: nn.Module, x: Tensor, index: Any, axis: int) -> Sequence[Tensor]:
    """`torch.tensor_split(x, [index], axis)`. The backward of a slice fills and copies, even if it has all of x."""
    if type(index) is int and type(x) is Tensor and index == x.shape[axis]:
        return x, x.narrow(axis, index, 0)
    return torch.tensor_split(x, [index], dim=axis)


def concatenated(self: nn.Module, tensors: Any, axis: int) -> Tensor:
    """`torch.cat(tensors, axis)`, without a copy of a single result in training."""
    if type(tensors) is list and len(tensors) == 1 and not torch.compiler.is_compiling():
        (x,) = tensors
        if torch.is_grad_enabled() and x.grad_fn is not None and x.is_contiguous() and -x.dim() <= axis < x.dim():
            return x
    return torch.cat(tensors, dim=axis)


def keys_method(name: str, plain: Function, premises: Premises) -> Function:
    """For the method of that name, which `makes_latent_keys`."""

    def keys_and_values(self: nn.Module, latent: Any, shared: Tensor) -> tuple[Tensor, Tensor]:
        method = getattr(self, name)
        if torch.compiler.is_compiling():  # it joins the copies by itself
            return method(settled(latent), shared)
        latent = latent if isinstance(latent, PendingNorm) else settled(latent)
        own_size, value_size = getattr(self, names.OWN_SIZE), getattr(self, names.VALUE_SIZE)
        *tokens, _ = latent.shape
        fits = len(tokens) == 3 and tokens[1] == 1 and shared.shape == (*tokens, getattr(self, names.SHARED_SIZE))
        if not fits or getattr(method, "__func__", None) is not plain or not premises.hold():
            skipped(self, LATENT_KEYS, f"{name} has been replaced, or was called in a way that we did not probe")
            return method(settled(latent), shared)
        batch, _, steps = tokens
        kv = apply_part(self, names.UP_PROJECTION, latent).view(batch, steps, -1, own_size + value_size)
        ran(self, LATENT_KEYS, kv, shared)
        k, v = latent_keys(kv, shared.squeeze(1), value_size)
        return k.transpose(1, 2), v.transpose(1, 2)

    return keys_and_values


METHODS: tuple[Function, ...] = (
    *(input_itself, masked, as_tensor, apply_part, head_norm, latent_norm),
    *(reshaped_gate, times_gate, split_channels, join_channels, cut, concatenated),
)
