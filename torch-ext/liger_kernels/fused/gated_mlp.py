"""A gated MLP, `down(activation(gate(x)) * up(x))`: by itself, and with the residual and the norm before it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.glu import passes as glu_passes
from ..ops.glu.op import glu
from ..ops.norm import passes as norm_passes
from ..ops.norm.op import add_norm
from ..ops.norm.passes import NormSaved, NormWanted
from ..ops.norm.reference import Norm, NormOptions
from .node import Node, as_rows, feeding_matmuls, gains_from_node
from .projection import ParameterGrads, Projection


class MLP(NamedTuple):
    gate_up: Projection  #: two layers, or one whose output is the gate and then up
    down: Projection
    activation: str


class _Inputs(NamedTuple):
    x: Tensor
    gate_up: Projection
    down: Projection
    residual: Tensor | None = None
    norm_weight: Tensor | None = None


class _Saved(NamedTuple):
    hidden: Tensor  #: x, or with a norm the sum that it took
    gate_up: Projection
    down: Projection
    gate: Tensor  #: both halves, where one layer gives them
    up: Tensor | None
    norm_weight: Tensor | None = None
    norm_stats: Tensor | None = None


class _Grads(NamedTuple):
    x: Tensor | None
    gate_up: ParameterGrads
    down: ParameterGrads
    residual: Tensor | None = None
    norm_weight: Tensor | None = None


class _Activations(NamedTuple):
    gate: Tensor
    up: Tensor | None
    output_rows: Tensor


class _InnerGrads(NamedTuple):
    gate_up_outputs: list[Tensor]
    down: ParameterGrads


def _gate_and_up(gate_up: Projection, x: Tensor) -> tuple[Tensor, Tensor | None]:
    outputs = iter(gate_up.forward(x))
    return next(outputs), next(outputs, None)


def _forward(x: Tensor, inputs: _Inputs, activation: str) -> _Activations:
    gate, up = _gate_and_up(inputs.gate_up, as_rows(x))
    (output_rows,) = inputs.down.forward(glu_passes.forward(gate, up, activation, packed=up is None))
    return _Activations(gate, up, output_rows)


def _as_output(rows: Tensor, x: Tensor) -> Tensor:
    """With x's leading axes. Detached, since autograd would not let the caller change a view in place."""
    return rows.view(*x.shape[:-1], rows.shape[1]).detach()


def _back_to_gate_and_up(saved: _Saved, output_grad: Tensor, activation: str) -> _InnerGrads:
    """Through `down` and the activation. The gated product, which is down's input, exists only in here."""
    dy = as_rows(output_grad if output_grad.dtype == saved.gate.dtype else output_grad.to(saved.gate.dtype))
    of_glu = glu_passes.backward(
        saved.gate,
        saved.up,
        saved.down.input_grad([dy]),  # a projection takes a gradient for each of its layers
        activation,
        packed=saved.up is None,
        recompute_output=saved.down.needs_input(),
    )
    halves = [of_glu.gate] if of_glu.up is None else [of_glu.gate, of_glu.up]
    return _InnerGrads(gate_up_outputs=halves, down=saved.down.parameter_grads(of_glu.recomputed, [dy]))


@dataclass
class GatedMLP(Node[_Inputs, _Saved]):
    activation: str

    def forward(self, inputs: _Inputs) -> tuple[Tensor, _Saved]:
        gate, up, output_rows = _forward(inputs.x, inputs, self.activation)
        return _as_output(output_rows, inputs.x), _Saved(inputs.x, inputs.gate_up, inputs.down, gate, up)

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        (output_grad,) = output_grads
        inner = _back_to_gate_and_up(saved, output_grad, self.activation)
        return _Grads(
            x=saved.gate_up.input_grad(inner.gate_up_outputs).view_as(saved.hidden),
            gate_up=saved.gate_up.parameter_grads(as_rows(saved.hidden), inner.gate_up_outputs),
            down=inner.down,
        )


@dataclass
class ResidualNormMLP(Node[_Inputs, _Saved]):
    """With summed = x + residual and y the MLP of its norm: summed + y if it `adds_output`, and else y and summed."""

    options: NormOptions
    activation: str
    adds_output: bool

    def forward(self, inputs: _Inputs) -> tuple[Tensor | tuple[Tensor, Tensor], _Saved]:
        normed, summed, stats = norm_passes.forward(
            inputs.x, inputs.norm_weight, self.options, residual=inputs.residual, keep_stats=True
        )
        assert summed is not None
        gate, up, output_rows = _forward(normed, inputs, self.activation)
        saved = _Saved(summed, inputs.gate_up, inputs.down, gate, up, inputs.norm_weight, stats)
        if self.adds_output:
            return summed + output_rows.view_as(summed), saved
        return (_as_output(output_rows, summed), summed), saved

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        if self.adds_output:
            (output_grad,) = output_grads
            summed_grad = output_grad
        else:
            output_grad, summed_grad = output_grads
        inner = _back_to_gate_and_up(saved, output_grad, self.activation)
        of_norm = norm_passes.backward(
            NormSaved(saved.hidden, saved.norm_weight, saved.norm_stats),
            saved.gate_up.input_grad(inner.gate_up_outputs),
            self.options,
            NormWanted(weight_grad=rt.wants_grad(saved.norm_weight), recomputed=saved.gate_up.needs_input()),
            summed_grad=summed_grad,
        )
        return _Grads(
            x=of_norm.input,
            gate_up=saved.gate_up.parameter_grads(of_norm.recomputed, inner.gate_up_outputs),
            down=inner.down,
            residual=of_norm.input,
            norm_weight=of_norm.weight,
        )


def _autocast(mlp: MLP, dtype: torch.dtype | None) -> MLP:
    return mlp if dtype is None else MLP(mlp.gate_up.autocast(dtype), mlp.down.autocast(dtype), mlp.activation)


def gated_mlp(x: Tensor, mlp: MLP) -> Tensor:
    if not gains_from_node(x, (), (mlp.gate_up, mlp.down)):
        (output,) = mlp.down.forward(glu(*mlp.gate_up.forward(x), activation=mlp.activation))
        return output
    dtype = rt.autocast_dtype(x.device)
    mlp = _autocast(mlp, dtype)
    return GatedMLP(mlp.activation)(_Inputs(x if dtype is None else x.to(dtype), mlp.gate_up, mlp.down))


def _residual_node(x: Tensor, residual: Tensor, rms: Norm, mlp: MLP, *, adds_output: bool) -> Any:
    dtype = rt.autocast_dtype(x.device)
    mlp = _autocast(mlp, dtype)
    node = ResidualNormMLP(feeding_matmuls(rms.options, dtype), mlp.activation, adds_output=adds_output)
    return node(_Inputs(x, mlp.gate_up, mlp.down, residual=residual, norm_weight=rms.weight))


def mlp_of_sum(x: Tensor, residual: Tensor, rms: Norm, mlp: MLP) -> tuple[Tensor, Tensor]:
    """The MLP of the norm of `x + residual`, and that sum."""
    if gains_from_node(x, (residual, rms.weight), (mlp.gate_up, mlp.down)):
        return _residual_node(x, residual, rms, mlp, adds_output=False)
    normed, summed = add_norm(x, residual, rms.weight, rms.options)
    return gated_mlp(normed, mlp), summed


def residual_mlp(x: Tensor, residual: Tensor, rms: Norm, mlp: MLP) -> Tensor:
    """The two results of `mlp_of_sum`, added: a layer's second half."""
    if gains_from_node(x, (residual, rms.weight), (mlp.gate_up, mlp.down)):
        return _residual_node(x, residual, rms, mlp, adds_output=True)
    normed, summed = add_norm(x, residual, rms.weight, rms.options)
    return summed + gated_mlp(normed, mlp)
