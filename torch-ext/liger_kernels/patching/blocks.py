"""Norms, gated MLPs and squared ReLU.

Each forward steps aside for a call that it was not probed with, and once another tool has given the class a new one.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from .._bodies import (
    ACTIVATION_KEYS,
    EPS_NAMES,
    activation_of,
    mlp_activation,
    mlp_body,
    norm_arguments,
    norm_body,
    switched_norm_body,
)
from .._hooks import parameters_of
from .._runtime import autocast_dtype
from ..ops.glu import activated, glu
from ..ops.norm import norm
from ..ops.sublayers import Linears, Norm, gated_mlp
from .experts import experts_swap
from .record import ran, skipped
from .swap import OTHER_CALL, Forward, Left, Swap, constants_of, plain_class, swap_of


def rms_of(module: Any, dtype: torch.dtype, width: int | None = None) -> Norm | str:
    """What our RMSNorm would do to an input of that dtype and width, or why this module cannot be fused as one."""
    constants = constants_of(module, _rms_norm_forward)
    if isinstance(constants, str):
        return constants
    body, n_inputs = constants
    if n_inputs != 1:
        return "is gated"
    weight, options = norm_arguments(module, body, dtype)
    if weight is None or width is None or weight.shape == (width,):
        return weight, options
    return "has a weight of another shape"


def _rms_norm_forward(base: Any, body: tuple[Any, ...], n_inputs: int) -> Forward:
    plain, activation_name = base.forward, body[-1]

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        activation = ACTIVATION_KEYS.get(getattr(self, activation_name)) if activation_name else "silu"
        if named or len(inputs) != n_inputs or inputs[-1] is None or not activation or base.forward is not plain:
            skipped(self, "rms_norm", OTHER_CALL)
            return base.forward(self, *inputs, **named)
        weight, options = norm_arguments(self, body, inputs[0].dtype, activation)
        try:
            ran(self, "rms_norm", *inputs, weight)
            return norm(inputs[0], None, inputs[1] if n_inputs == 2 else None, weight, None, options)
        except ValueError:
            skipped(self, "rms_norm", "only PyTorch broadcasts its shapes")
            return plain(self, *inputs)

    return forward


def _layer_norm_forward(base: Any) -> Forward:
    plain = base.forward

    def forward(self: Any, input: torch.Tensor) -> Any:
        if base.forward is not plain or input.shape[-1:] != self.normalized_shape:
            skipped(self, "layer_norm", OTHER_CALL)
            return base.forward(self, input)
        ran(self, "layer_norm", input, self.weight)
        widened = not input.is_cpu and input.dtype != torch.float64 and autocast_dtype(input.device) is not None
        options = (self.eps, 0.0, "gemma", "silu", True, torch.float32 if widened else None)  # as autocast has it
        return norm(input, None, None, self.weight, self.bias, options)

    return forward


def norm_swap(module: nn.Module) -> Swap | Left | None:
    cls = type(module)
    if cls.forward is nn.LayerNorm.forward:
        one_axis = len(vars(module)["normalized_shape"]) == 1
        return Swap("layer_norm", _layer_norm_forward) if one_axis else Left("it normalises over several axes")
    if module._modules or not any(name in vars(module) for name in EPS_NAMES):
        return None
    with_scale = vars(module).get("with_scale")
    body = norm_body(cls) if with_scale is None else switched_norm_body(cls, bool(with_scale))
    if body is None:
        return Left("its forward is not a known norm")
    if body[-1] and getattr(module, body[-1]) not in ACTIVATION_KEYS:
        return Left(f"no kernel has its gate's activation, {getattr(module, body[-1])}")
    return Swap("rms_norm", _rms_norm_forward, (body, len(inspect.signature(cls.forward).parameters) - 1))


def _projections(packed: bool) -> tuple[str, ...]:
    return ("gate_up_proj", "down_proj") if packed else ("gate_proj", "up_proj", "down_proj")


def mlp_of(module: Any) -> tuple[Linears, str] | str:
    """The linear layers and the activation of our gated MLP, or why this module cannot be fused as one."""
    constants = constants_of(module, _mlp_forward)
    if isinstance(constants, str):
        return f"the MLP {constants}"
    body = constants[0]
    linears = parameters_of(module, _projections(packed=body[0]))
    if isinstance(linears, str):
        return linears
    activation = mlp_activation(module, body)
    return (linears, activation) if activation else "the MLP's activation has a hook or no kernel"


def is_gated_mlp(module: nn.Module) -> bool:
    swap = swap_of(module)
    return swap is not None and swap.build is _mlp_forward


def _mlp_forward(base: Any, body: tuple[Any, ...], fuse: bool) -> Forward:
    plain, packed = base.forward, body[0]

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        parts, activation = self._modules, mlp_activation(self, body)
        if named or len(inputs) != 1 or activation is None or base.forward is not plain:
            skipped(self, "glu", OTHER_CALL if activation else "its activation has a hook or no kernel")
            return base.forward(self, *inputs, **named)
        (x,) = inputs
        if fuse and not isinstance(linears := parameters_of(self, _projections(packed)), str):
            ran(self, "glu", x)
            return gated_mlp(x, linears, activation)
        gate, up = (parts["gate_up_proj"](x), None) if packed else (parts["gate_proj"](x), parts["up_proj"](x))
        ran(self, "glu", gate, up)
        return parts["down_proj"](glu(gate, up, activation=activation))

    return forward


def for_compiler(module: Any) -> Forward:
    """The module's plain forward if it is our RMSNorm or gated MLP and may be fused, and else the module."""
    for build in (_rms_norm_forward, _mlp_forward):
        if not isinstance(constants_of(module, build), str):
            return partial(plain_class(module).forward, module)
    return module


def _relu_squared_forward(base: Any) -> Forward:
    plain = base.forward

    def forward(self: Any, input: torch.Tensor) -> Any:
        if base.forward is not plain or not input.dim():
            skipped(self, "relu_squared", OTHER_CALL)
            return base.forward(self, input)
        ran(self, "relu_squared", input)
        return activated(input, "relu2")

    return forward


def mlp_swap(module: nn.Module, fuse: bool) -> Swap | Left | None:
    if activation_of(module) == "relu2":
        return Swap("relu_squared", _relu_squared_forward)
    if "down_proj" in module._parameters:
        return experts_swap(module, fuse)
    if "down_proj" not in module._modules:
        return None
    body = mlp_body(type(module))
    if body is None:
        return Left("its forward is not a known gated MLP")
    if body[1] and activation_of(activation := getattr(module, body[1])) is None:
        return Left(f"its activation, {type(activation).__name__}, has a hook or no kernel")
    return Swap("glu", _mlp_forward, (body, fuse))
