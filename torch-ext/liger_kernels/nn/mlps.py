"""Gated MLPs, built from a transformers config, with the parameter names of the modules that they stand in for."""

from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._recognize.linears import fusable_mlp
from .._runtime import check_choice, check_floats, check_number, check_shape, require
from ..fused.gated_mlp import MLP, gated_mlp
from ..fused.projection import dense
from ..ops.glu.op import geglu, swiglu
from .moe import LigerFusedMoEFunction

__all__ = [
    "LigerBlockSparseTop2MLP",
    "LigerExperts",
    "LigerFalconH1MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerGEGLUMLP",
    "LigerGEGLUMLPForGemma4",
    "LigerHunyuanV1SwiGLUMLP",
    "LigerMLP",
    "LigerMLPFunction",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
]

#: A transformers config, or anything else with its attributes. transformers need not be installed.
Config: TypeAlias = Any


def _first(config: Config, *names: str) -> Any:
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    raise ValueError(f"config must have {' or '.join(names)}")


def _require_silu(config: Config) -> None:
    check_choice(("silu", "swish"), hidden_act=_first(config, "hidden_activation", "hidden_act"))


class _MLP(nn.Module):
    def __init__(self, config: Config, intermediate_size: int | None) -> None:
        super().__init__()
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = config.intermediate_size if intermediate_size is None else intermediate_size
        bias = getattr(config, "mlp_bias", False)
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias)


class LigerSwiGLUMLP(_MLP):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, config: Config, intermediate_size: int | None = None) -> None:
        _require_silu(config)
        super().__init__(config, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    pass


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    """Shared or not, Hunyuan's MLP has the same shape."""

    def __init__(self, config: Config, layer_idx: int | None = None, is_shared_mlp: bool = False) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerFalconH1SwiGLUMLP(LigerSwiGLUMLP):
    """`config.mlp_multipliers` scale the gate and the result."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x) * self.gate_multiplier, self.up_proj(x))) * self.down_multiplier


class LigerFalconH1MLP(LigerFalconH1SwiGLUMLP):
    pass


class LigerMLPFunction:
    @staticmethod
    def apply(
        input: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor,
        gate_multiplier: float = 1.0,
        down_multiplier: float = 1.0,
    ) -> Tensor:
        """A SwiGLU MLP without biases."""
        require(gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight)
        check_number("gate_multiplier", gate_multiplier)
        check_number("down_multiplier", down_multiplier)
        check_floats(input=input, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight)
        check_shape((len(gate_weight), input.shape[-1]), gate_weight=gate_weight, up_weight=up_weight)
        check_shape((len(down_weight), len(gate_weight)), down_weight=down_weight)
        if gate_multiplier == 1:
            y = gated_mlp(input, MLP(dense(gate_weight, up_weight), dense(down_weight), "silu"))
        else:
            gate = F.linear(input, gate_weight) * gate_multiplier
            y = F.linear(swiglu(gate, F.linear(input, up_weight)), down_weight)
        return y if down_multiplier == 1 else y * down_multiplier


class LigerMLP(LigerSwiGLUMLP):
    """Keeps no gated product for the backward, unless a projection has an adapter or a hook."""

    def forward(self, x: Tensor) -> Tensor:
        mlp = fusable_mlp(self, "silu")
        return super().forward(x) if isinstance(mlp, str) else gated_mlp(x, mlp)


class LigerGEGLUMLP(_MLP):
    """`down_proj(gelu(gate_proj(x)) * up_proj(x))`, in GELU's tanh form unless the config names the exact one."""

    def __init__(self, config: Config, intermediate_size: int | None = None) -> None:
        name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None) or "gelu_new"
        check_choice(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), hidden_act=name)
        super().__init__(config, intermediate_size)
        self.approximate = "none" if name == "gelu" else "tanh"

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(geglu(self.gate_proj(x), self.up_proj(x), approximate=self.approximate))


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """With `use_double_wide_mlp`, the last layers, which share their keys and values, are twice as wide."""

    def __init__(self, config: Config, layer_idx: int | None = None) -> None:
        shared = getattr(config, "num_kv_shared_layers", 0) if getattr(config, "use_double_wide_mlp", False) else 0
        wide = layer_idx is not None and shared > 0 and layer_idx >= config.num_hidden_layers - shared
        super().__init__(config, config.intermediate_size * (2 if wide else 1))


class LigerPhi3SwiGLUMLP(nn.Module):
    """One projection gives the gate and then the up half."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        _require_silu(config)
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)))


class LigerBlockSparseTop2MLP(nn.Module):
    """One expert of Mixtral in transformers 4: `w1` is the gate, `w3` is up and `w2` is down."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        _require_silu(config)
        self.hidden_dim, self.ffn_dim = config.hidden_size, config.intermediate_size
        self.w1 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)
        self.w2 = nn.Linear(self.ffn_dim, self.hidden_dim, bias=False)
        self.w3 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x), self.w3(x)))


class LigerExperts(nn.Module):
    """All of a layer's experts, uninitialised as in transformers 5."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        _require_silu(config)
        self.num_experts = _first(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.hidden_dim = config.hidden_size
        self.intermediate_dim = _first(config, "moe_intermediate_size", "intermediate_size")
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        check_shape((*hidden_states.shape[:-1], self.hidden_dim), hidden_states=hidden_states)
        if top_k_index.is_floating_point():
            raise TypeError(f"top_k_index must be a tensor of integers, not {top_k_index.dtype}")
        x, k = hidden_states.reshape(-1, self.hidden_dim), top_k_index.shape[-1]
        if top_k_index.numel() != len(x) * k or top_k_weights.shape != top_k_index.shape:
            raise ValueError(f"top_k_index and top_k_weights must both have a row for each of {len(x)} tokens")
        choices, shares = top_k_index.reshape(-1, k), top_k_weights.reshape(-1, k)
        return LigerFusedMoEFunction.apply(x, self.gate_up_proj, self.down_proj, choices, shares).view(
            hidden_states.shape
        )
