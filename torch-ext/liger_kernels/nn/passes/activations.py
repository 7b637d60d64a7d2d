"""The activations' separate passes."""

from functools import partial

import torch
from torch import Tensor

from ...ops.affine_norm.op import liger_dyt
from ..autograd_functions import LigerFusedGateUpSiLUMulFunction, LigerSiLUMulFunction
from ..functional import liger_geglu
from ..relu_squared import liger_relu_squared
from ._autograd import gradients

__all__ = [
    "geglu_backward",
    "geglu_forward",
    "liger_dyt_bwd",
    "liger_dyt_fwd",
    "relu_squared_backward",
    "relu_squared_forward",
    "swiglu_backward",
    "swiglu_forward",
    "swiglu_fused_gate_up_backward",
    "swiglu_fused_gate_up_forward",
]


@torch.no_grad()
def swiglu_forward(a: Tensor, b: Tensor, gate_multiplier: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    return a, b, LigerSiLUMulFunction.apply(a, b, gate_multiplier)


def swiglu_backward(a: Tensor, b: Tensor, dc: Tensor, gate_multiplier: float = 1.0) -> tuple[Tensor, ...]:
    return gradients(partial(LigerSiLUMulFunction.apply, gate_multiplier=gate_multiplier), (a, b), dc)


@torch.no_grad()
def swiglu_fused_gate_up_forward(y: Tensor) -> tuple[Tensor, Tensor]:
    return y, LigerFusedGateUpSiLUMulFunction.apply(y)


def swiglu_fused_gate_up_backward(y: Tensor, dc: Tensor, in_place: bool = False) -> Tensor:
    (dy,) = gradients(LigerFusedGateUpSiLUMulFunction.apply, (y,), dc)
    return dy


@torch.no_grad()
def geglu_forward(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return a, b, liger_geglu(a, b)


def geglu_backward(a: Tensor, b: Tensor, dc: Tensor) -> tuple[Tensor, ...]:
    return gradients(liger_geglu, (a, b), dc)


@torch.no_grad()
def relu_squared_forward(X: Tensor) -> Tensor:
    return liger_relu_squared(X)


def relu_squared_backward(X: Tensor, dY: Tensor) -> Tensor:
    (dx,) = gradients(liger_relu_squared, (X,), dY)
    return dx


@torch.no_grad()
def liger_dyt_fwd(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return liger_dyt(x, alpha, gamma, beta)


def liger_dyt_bwd(
    dy: Tensor, x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None
) -> tuple[Tensor | None, ...]:
    return gradients(liger_dyt, (x, alpha, gamma, beta), dy)
