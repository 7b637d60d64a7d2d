"""Layers for `kernels.kernelize`.

kernelize binds a layer's forward to the module that it replaces, so `self` is that module and `type(self).forward`
is its original. Each forward finds out what the original computes, returns the same in the same dtype, and runs
the original where it does not know the body. A layer that is used by itself computes what its docstring says.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._bodies import (
    ACTIVATION_KEYS,
    mlp_activation,
    mlp_body,
    norm_arguments,
    norm_body,
    original_function,
    rotary_arguments,
    rotary_body,
)
from .losses.causal_lm import LigerForCausalLMLoss
from .ops.glu import activated, glu
from .ops.norm import norm
from .ops.rope import rope, rotate
from .ops.shards import in_shards, square_shards

__all__ = [
    "LigerForCausalLMLoss",
    "LigerForCausalLMLossLayer",
    "LigerGEGLUMLP",
    "LigerGELU",
    "LigerGELUTanh",
    "LigerLinear",
    "LigerQuickGELU",
    "LigerRMSNorm",
    "LigerRMSNormGated",
    "LigerRMSNormZeroCentered",
    "LigerSiLU",
    "LigerSwiGLUMLP",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_layer",
]


class _Layer(nn.Module):
    has_backward = True
    can_torch_compile = True


def _original(module: nn.Module, *arguments: Any, refused: ValueError | None = None) -> Any:
    """Runs what the layer replaced. It may broadcast what our op `refused`; if not, ours is the clearer error."""
    if refused is not None and isinstance(module, _Layer):
        raise refused
    function = original_function(type(module))
    try:
        return function(*arguments) if function else type(module).forward(module, *arguments)
    except RuntimeError:
        if refused is None:
            raise
    raise refused


def _norm(module: Any, x: Tensor, gate: Tensor | None, own: tuple[Any, ...]) -> Tensor:
    body = own if isinstance(module, _Layer) else norm_body(type(module))
    arguments = (x,) if gate is None else (x, gate)
    if body is None:
        return _original(module, *arguments)
    activation = ACTIVATION_KEYS.get(getattr(module, body[-1])) if body[-1] else "silu"
    if activation is None:
        return _original(module, *arguments)
    weight, options = norm_arguments(module, body, getattr(x, "dtype", None), activation)  # `norm` names a bad x
    try:
        return norm(x, None, gate, weight, None, options)
    except ValueError as error:
        return _original(module, *arguments, refused=error)


class LigerRMSNorm(_Layer):
    """For the `RMSNorm` hook: Llama's norm, from `weight` and `variance_epsilon`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _norm(self, hidden_states, None, ("variance_epsilon", 0.0, "llama", True, None))


class LigerRMSNormZeroCentered(_Layer):
    """For the `RMSNormZeroCentered` hook: Gemma's norm, from `1 + weight` and `eps`."""

    def forward(self, x: Tensor) -> Tensor:
        return _norm(self, x, None, ("eps", 1.0, "gemma", False, None))


class LigerRMSNormGated(_Layer):
    """For the `RMSNormGated` hook: Llama's norm times the gate's `activation`."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            return _original(
                self, hidden_states, refused=ValueError("gate must be a tensor") if isinstance(self, _Layer) else None
            )
        return _norm(self, hidden_states, gate, ("variance_epsilon", 0.0, "llama", False, "activation"))


_LLAMA_ROTARY = (False, False, False, False, False, "promoted", 1)


class liger_rotary_pos_emb_layer(_Layer):
    """For the `rotary_pos_emb` hook: Llama's `apply_rotary_pos_emb`."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None) -> Any:
        body = _LLAMA_ROTARY if isinstance(self, _Layer) else rotary_body(type(self))
        arguments = (q, k, cos, sin) if unsqueeze_dim is None else (q, k, cos, sin, unsqueeze_dim)
        if body is None:
            return _original(self, *arguments)
        try:
            return rotate(q, k, *rotary_arguments(body, q, k, cos, sin, unsqueeze_dim))
        except ValueError as error:
            return _original(self, *arguments, refused=error)


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Llama's `apply_rotary_pos_emb` as a function."""
    return rope(q, k, cos, sin, unsqueeze_dim, promote=True)


def _mlp(module: Any, x: Tensor, own: str) -> Tensor:
    body = (False, None, own) if isinstance(module, _Layer) else mlp_body(type(module))
    if body is None:
        return _original(module, x)
    packed, activation = body[0], mlp_activation(module, body)
    if activation is None:
        return _original(module, x)
    halves = (module.gate_up_proj(x),) if packed else (module.gate_proj(x), module.up_proj(x))
    return module.down_proj(glu(*halves, activation=activation))


class LigerSwiGLUMLP(_Layer):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. In another module's place it keeps that module's activation."""

    def forward(self, x: Tensor) -> Tensor:
        return _mlp(self, x, "silu")


class LigerGEGLUMLP(_Layer):
    """The same with GELU's tanh form."""

    def forward(self, x: Tensor) -> Tensor:
        return _mlp(self, x, "gelu_tanh")


def _tiled_mlp(module: Any, x: Tensor, own: str) -> Tensor:
    if not isinstance(module, _Layer) and mlp_body(type(module)) is None:  # it may mix the tokens
        return _original(module, x)
    if x.dim() < 2 or x.shape[-2] <= x.shape[-1]:
        shards = 1
    else:  # a graph serves every length only with a fixed number of shards
        shards = 4 if torch.compiler.is_compiling() else square_shards(x)
    return in_shards(lambda part: _mlp(module, part, own), x, shards)


class LigerTiledSwiGLUMLP(_Layer):
    """`LigerSwiGLUMLP` for long sequences: it keeps only its input for the backward, and pays a second forward."""

    def forward(self, x: Tensor) -> Tensor:
        return _tiled_mlp(self, x, "silu")


class LigerTiledGEGLUMLP(_Layer):
    """The same for `LigerGEGLUMLP`."""

    def forward(self, x: Tensor) -> Tensor:
        return _tiled_mlp(self, x, "gelu_tanh")


class LigerLinear(_Layer):
    """`F.linear` with `weight` and `bias`. That keeps only its input, so tiling would save nothing."""

    def forward(self, input: Tensor) -> Tensor:
        module: Any = self
        return F.linear(input, module.weight, module.bias) if isinstance(self, _Layer) else _original(self, input)


class LigerForCausalLMLossLayer(_Layer):
    """For the `ForCausalLMLoss` hook: `LigerForCausalLMLoss`."""

    def forward(
        self,
        logits: Tensor | None,
        labels: Tensor | None,
        vocab_size: int | None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        hidden_states: Tensor | None = None,
        lm_head_weight: Tensor | None = None,
        lm_head_bias: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        head = hidden_states, lm_head_weight, lm_head_bias
        return LigerForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, *head, **kwargs
        )


# torch has one kernel each for SiLU and the two GELUs. It runs at the memory's speed and launches quicker than Triton.


class LigerSiLU(_Layer):
    """For the `SiLU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input)


class LigerGELU(_Layer):
    """For the `GeLU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input)


class LigerGELUTanh(_Layer):
    """For the `GeluTanh`, `NewGELU` and `FastGELU` hooks, which spell out the same function."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh")


class LigerQuickGELU(_Layer):
    """For the `QuickGELU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return activated(input, "quick_gelu")
