"""Layers for `kernels.kernelize`.

kernelize binds a layer's forward to the module that it replaces, so `self` is that module and `type(self).forward`
is its original. Each forward finds out what the original computes, returns the same in the same dtype, and runs
the original, with one warning, where it does not know its formula. A layer computes what its docstring says when it is
used by itself, and when the original is only a placeholder.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._recognize.activation_keys import ACTIVATION_KEYS
from ._recognize.activations import holds_another_function
from ._recognize.choice import (
    choose_convolution,
    choose_mlp,
    choose_norm,
    choose_rotary,
    choose_update,
    holds_a_place,
    may_replace_activation,
    may_replace_linear,
    may_replace_loss,
    warn_once,
)
from ._recognize.convolutions import ConvFormula
from ._recognize.hooks import may_call_other_ranks
from ._recognize.mlps import MlpFormula
from ._recognize.norms import NormFormula
from ._recognize.premises import has_own
from ._recognize.probe import original_function
from ._recognize.rotary import TableFormula
from ._runtime import check_choice, has_shape, why_reference
from .fused.sharded_mlp import SHARDS_ON_EVERY_RANK, in_shards, square_shards
from .losses.causal_lm import LigerForCausalLMLoss
from .losses.cross_entropy import Loss
from .ops.causal_conv.op import causal_conv1d_update
from .ops.glu.op import activated, glu
from .ops.norm.op import norm
from .ops.rope.op import rope, rotate
from .ops.rope.reference import Pair
from .patching.integrations.convolution_calls import convolve, despite, why_no_kernel

__all__ = [
    "LigerCausalConv1d",
    "LigerCausalConv1dUndilated",
    "LigerCausalConv1dUpdate",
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


def _has_no_original(module: nn.Module) -> bool:
    return isinstance(module, _Layer) or holds_a_place(type(module))


def _require(module: nn.Module, *attributes: str | None) -> None:
    """Called once reading one of them has failed, to say what the formula needs."""
    needed = [name for name in attributes if name is not None]
    missing = [name for name in needed if not hasattr(module, name)]
    if missing and _has_no_original(module):
        raise AttributeError(
            f"{type(module).__name__} has no `{'` and no `'.join(missing)}`. Without a forward of its own it gets the "
            f"layer's formula, which reads `{'`, `'.join(needed)}`"
        ) from None


def _original(module: nn.Module, *arguments: object, refused: Exception | None = None, **named: object) -> Any:
    """Runs what the layer replaced. It may broadcast what our op `refused`; if not, ours is the clearer error."""
    if refused is not None and _has_no_original(module):
        raise refused
    function = original_function(type(module))
    try:
        return function(*arguments, **named) if function else type(module).forward(module, *arguments, **named)
    except RuntimeError:
        if refused is None:
            raise
    raise refused


_LLAMA_NORM = NormFormula("variance_epsilon", promotes=True)
_GEMMA_NORM = NormFormula("eps", zero_centered=True, rounding="gemma")
_GATED_NORM = NormFormula("variance_epsilon", gated=True, activation_name="activation")


def _norm(module: nn.Module, own: NormFormula, x: Tensor, gate: Tensor | None = None) -> Tensor:
    formula = own if isinstance(module, _Layer) else choose_norm(type(module), own)
    arguments = (x,) if gate is None else (x, gate)
    if formula is None or (formula.methods and has_own(module, formula.methods)):
        return _original(module, *arguments)
    try:
        key = getattr(module, formula.activation_name) if formula.activation_name else "silu"
        activation = ACTIVATION_KEYS.get(key)
        dtype = getattr(x, "dtype", None)  # `norm` names a bad x
        weight, options = formula.of(module, dtype, activation or "")
    except AttributeError:
        _require(module, "weight", formula.eps_name, formula.activation_name)
        raise
    if activation is None:
        if _has_no_original(module):
            check_choice(ACTIVATION_KEYS, activation=key)
        warn_once(type(module), f"the kernels do not have its activation, {key}")
        return _original(module, *arguments)
    try:
        return norm(x, weight, options, gate=gate)
    except (TypeError, ValueError) as error:
        if not isinstance(x, Tensor):
            raise
        return _original(module, *arguments, refused=error)


class LigerRMSNorm(_Layer):
    """For the `RMSNorm` hook: Llama's norm, from `weight` and `variance_epsilon`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _norm(self, _LLAMA_NORM, hidden_states)


class LigerRMSNormZeroCentered(_Layer):
    """For the `RMSNormZeroCentered` hook: Gemma's norm, from `1 + weight` and `eps`."""

    def forward(self, x: Tensor) -> Tensor:
        return _norm(self, _GEMMA_NORM, x)


class LigerRMSNormGated(_Layer):
    """For the `RMSNormGated` hook: Llama's norm times the gate's `activation`."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            if _has_no_original(self):
                raise ValueError("gate must be a tensor")
            return _original(self, hidden_states)
        return _norm(self, _GATED_NORM, hidden_states, gate)


_LLAMA_ROTARY = TableFormula()


class liger_rotary_pos_emb_layer(_Layer):
    """For the `rotary_pos_emb` hook: Llama's `apply_rotary_pos_emb`."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None) -> Pair:
        formula = _LLAMA_ROTARY if isinstance(self, _Layer) else choose_rotary(type(self), _LLAMA_ROTARY)
        arguments = (q, k, cos, sin) if unsqueeze_dim is None else (q, k, cos, sin, unsqueeze_dim)
        if formula is None:
            return _original(self, *arguments)
        try:
            cos, sin = tables = formula.tables(cos, sin)
            return rotate(q, k, cos, sin, formula.options(q.dtype, k.dtype, q.shape[-1], tables, unsqueeze_dim))
        except ValueError as error:
            return _original(self, *arguments, refused=error)


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Llama's `apply_rotary_pos_emb` as a function."""
    return rope(q, k, cos, sin, unsqueeze_dim, promote=True)


_CONVOLUTION = ConvFormula()


def _convolution(
    module: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, named: dict[str, Any]
) -> Tensor:
    formula = _CONVOLUTION if isinstance(module, _Layer) else choose_convolution(type(module), _CONVOLUTION)
    if formula is None:
        return _original(module, x, weight, bias, activation, **named)
    dilation = named.get("dilation", 1)
    if _has_no_original(module):
        check_choice(formula.activations, activation=activation)
    elif obstacle := formula.obstacle(activation, dilation, named):
        warn_once(type(module), obstacle)
        return despite(obstacle, _original, module, x, weight, bias, activation, **named)
    elif why_no_kernel(formula, x, weight, named):
        return _original(module, x, weight, bias, activation, **named)
    return convolve(formula, x, weight, bias, activation, dilation, named)


class LigerCausalConv1d(_Layer):
    """For the `causal_conv1d_fn` hook: `causal_conv1d`. It takes boundaries from `seq_idx` or `cu_seq_lens_q`."""

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        named = kwargs if dilation == 1 else {**kwargs, "dilation": dilation}
        return _convolution(self, hidden_states, weight, bias, activation, named)


class LigerCausalConv1dUndilated(_Layer):
    """The same for a hook that has no `dilation`, as in transformers 5.17: `kernels` wants the signatures to match."""

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        return _convolution(self, hidden_states, weight, bias, activation, kwargs)


class LigerCausalConv1dUpdate(_Layer):
    """For the `causal_conv1d_update` hook: the function of that name."""

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        formula = _CONVOLUTION if isinstance(self, _Layer) else choose_update(type(self), _CONVOLUTION)
        arguments = hidden_states, conv_state, weight, bias
        if formula is None:
            return _original(self, *arguments, activation)
        if _has_no_original(self):
            check_choice(formula.activations, activation=activation)
        elif obstacle := formula.obstacle(activation, 1, {}):
            warn_once(type(self), obstacle)
            return _original(self, *arguments, activation)
        elif why_reference(hidden_states, weight):
            return _original(self, *arguments, activation)
        return causal_conv1d_update(*arguments, formula.kind_of(activation))


_SWIGLU, _GEGLU = MlpFormula(fixed_activation="silu"), MlpFormula(fixed_activation="gelu_tanh")


def _mlp(module: Any, x: Tensor, own: MlpFormula) -> Tensor:
    formula = own if isinstance(module, _Layer) else choose_mlp(type(module), own)
    if formula is None or (formula.methods and has_own(module, formula.methods)):
        return _original(module, x)
    if not (has_shape(x) or _has_no_original(module)):
        return _original(module, x)
    activation = formula.activation_of(module)
    if activation is None:
        reason = f"its `{formula.activation_name}` is an activation that the kernels do not have, or has hooks"
        warn_once(type(module), reason)
        return _original(module, x)
    try:
        halves = (module.gate_up_proj(x),) if formula.packed else (module.gate_proj(x), module.up_proj(x))
        down_proj = module.down_proj
    except AttributeError:
        _require(module, "gate_proj", "up_proj", "down_proj")
        raise
    return down_proj(glu(*halves, activation=activation))


class LigerSwiGLUMLP(_Layer):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. In another module's place it keeps that module's activation."""

    def forward(self, x: Tensor) -> Tensor:
        return _mlp(self, x, _SWIGLU)


class LigerGEGLUMLP(_Layer):
    """The same with GELU's tanh form."""

    def forward(self, x: Tensor) -> Tensor:
        return _mlp(self, x, _GEGLU)


def _tiled_mlp(module: Any, x: Tensor, own: MlpFormula) -> Tensor:
    formula = own if isinstance(module, _Layer) else choose_mlp(type(module), own)
    if formula is None or has_own(module, formula.methods):  # it may mix the tokens
        return _original(module, x)
    if x.dim() > 1 and may_call_other_ranks(module.children()):
        shards = SHARDS_ON_EVERY_RANK
    elif x.dim() < 2 or x.shape[-2] <= x.shape[-1]:
        shards = 1
    else:  # a graph serves every length only with a fixed number of shards
        shards = 4 if torch.compiler.is_compiling() else square_shards(x)
    return in_shards(lambda part: _mlp(module, part, own), x, shards)


class LigerTiledSwiGLUMLP(_Layer):
    """`LigerSwiGLUMLP` for long sequences: it keeps only its input for the backward, and pays a second forward."""

    def forward(self, x: Tensor) -> Tensor:
        return _tiled_mlp(self, x, _SWIGLU)


class LigerTiledGEGLUMLP(_Layer):
    """The same for `LigerGEGLUMLP`."""

    def forward(self, x: Tensor) -> Tensor:
        return _tiled_mlp(self, x, _GEGLU)


class LigerLinear(_Layer):
    """`F.linear` with `weight`, and `bias` if there is one. That keeps only its input, so tiling would save nothing."""

    def forward(self, input: Tensor) -> Tensor:
        if not (isinstance(self, _Layer) or may_replace_linear(type(self))):
            return _original(self, input)
        module: Any = self
        try:
            weight = module.weight
        except AttributeError:
            _require(module, "weight")
            raise
        return F.linear(input, weight, getattr(module, "bias", None))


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
    ) -> Loss:
        head = hidden_states, lm_head_weight, lm_head_bias
        arguments = logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, *head
        if isinstance(self, _Layer) or may_replace_loss(type(self)):
            return LigerForCausalLMLoss(*arguments, **kwargs)
        return _original(self, *arguments, **kwargs)


def _computes(module: nn.Module, activation: str) -> bool:
    if isinstance(module, _Layer):
        return True
    if not may_replace_activation(type(module), activation):
        return False
    return not holds_another_function(module, activation) or holds_a_place(type(module))


# torch has one kernel each for SiLU and the two GELUs. It runs at the memory's speed and launches quicker than Triton.


class LigerSiLU(_Layer):
    """For the `SiLU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input) if _computes(self, "silu") else _original(self, input)


class LigerGELU(_Layer):
    """For the `GeLU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input) if _computes(self, "gelu") else _original(self, input)


class LigerGELUTanh(_Layer):
    """For the `GeluTanh`, `NewGELU` and `FastGELU` hooks, which spell out the same function."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh") if _computes(self, "gelu_tanh") else _original(self, input)


class LigerQuickGELU(_Layer):
    """For the `QuickGELU` hook."""

    def forward(self, input: Tensor) -> Tensor:
        return activated(input, "quick_gelu") if _computes(self, "quick_gelu") else _original(self, input)
