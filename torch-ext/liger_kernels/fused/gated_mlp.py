"""A gated MLP, `down(activation(gate(x)) * up(x))`: by itself, and with the residual and the norm before it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.glu import passes as glu_passes
from ..ops.glu.op import glu
from ..ops.norm import passes as norm_passes
from ..ops.norm.op import add_norm, norm, norm_of_residual
from ..ops.norm.passes import NormSaved, NormWanted
from ..ops.norm.reference import Norm, NormOptions
from .node import Late, Node, as_rows, feeding_matmuls, gains_from_node
from .projection import Dense, ParameterGrads, Prepared, Projection


class MLP(NamedTuple):
    gate_up: Projection  #: two layers, or one whose output is the gate and then up
    down: Projection
    activation: str
    limit: float | None = None  #: of `glu`'s clamps


class _Gating(NamedTuple):
    activation: str
    limit: float | None


class _Inputs(NamedTuple):
    x: Tensor
    gate_up: Projection
    down: Projection
    residual: Tensor | None = None
    norm_weight: Tensor | None = None


class _Saved(NamedTuple):
    hidden: Tensor  #: x, or with a norm the sum that it took
    gate_up: Prepared
    down: Prepared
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
    """All of the forward but down's large matmul."""

    gate_up: Prepared
    down: Prepared
    gate: Tensor
    up: Tensor | None
    product: Tensor


class _InnerGrads(NamedTuple):
    gate_up_outputs: list[Tensor]
    down: ParameterGrads


def _forward(x: Tensor, inputs: _Inputs, gating: _Gating) -> _Activations:
    rows = as_rows(x)
    gate_up = inputs.gate_up.prepare(rows)
    outputs = iter(gate_up.outputs(rows))
    gate, up = next(outputs), next(outputs, None)
    product = glu_passes.forward(gate, up, gating.activation, packed=up is None, limit=gating.limit)
    return _Activations(gate_up, inputs.down.prepare(product), gate, up, product)


def _late_output(x: Tensor, down: Prepared, product: Tensor, *others: Tensor) -> Late:
    """With x's leading axes."""
    output = product.new_empty((*x.shape[:-1], down.width(0)))
    return Late(output, lambda: down.outputs(product, out=as_rows(output)), others)


def _back_to_gate_and_up(saved: _Saved, output_grad: Tensor, gating: _Gating) -> _InnerGrads:
    """Through `down` and the activation. The gated product, which is down's input, exists only in here."""
    dy = as_rows(output_grad if output_grad.dtype == saved.gate.dtype else output_grad.to(saved.gate.dtype))
    of_glu = glu_passes.backward(
        saved.gate,
        saved.up,
        saved.down.input_grad([dy]),  # a projection takes a gradient for each of its layers
        gating.activation,
        packed=saved.up is None,
        limit=gating.limit,
        recompute_output=saved.down.needs_input(),
        may_overwrite_dy=not torch.compiler.is_compiling(),
    )
    halves = [of_glu.gate] if of_glu.up is None else [of_glu.gate, of_glu.up]
    return _InnerGrads(gate_up_outputs=halves, down=saved.down.parameter_grads(of_glu.recomputed, [dy]))


@dataclass
class GatedMLP(Node[_Inputs, _Saved]):
    gating: _Gating

    def forward(self, inputs: _Inputs) -> tuple[Late, _Saved]:
        gate_up, down, gate, up, product = _forward(inputs.x, inputs, self.gating)
        return _late_output(inputs.x, down, product), _Saved(inputs.x, gate_up, down, gate, up)

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        (output_grad,) = output_grads
        inner = _back_to_gate_and_up(saved, output_grad, self.gating)
        return _Grads(
            x=saved.gate_up.input_grad(inner.gate_up_outputs).view_as(saved.hidden),
            gate_up=saved.gate_up.parameter_grads(as_rows(saved.hidden), inner.gate_up_outputs),
            down=inner.down,
        )


#: Of the MLP's output y and the norm's input `summed`.
_Gives = Literal["summed + y", "y, summed", "y"]


@dataclass
class ResidualNormMLP(Node[_Inputs, _Saved]):
    """y is the MLP of the norm of summed, which is x + residual, or x alone if there is no residual."""

    options: NormOptions
    gating: _Gating
    gives: _Gives
    has_residual: bool

    def forward(self, inputs: _Inputs) -> tuple[Late, _Saved]:
        normed, summed, stats = norm_passes.forward(
            inputs.x, inputs.norm_weight, self.options, residual=inputs.residual, keep_stats=True
        )
        summed = inputs.x if summed is None else summed
        gate_up, down, gate, up, product = _forward(normed, inputs, self.gating)
        saved = _Saved(summed, gate_up, down, gate, up, inputs.norm_weight, stats)
        if self.gives == "y":
            return _late_output(summed, down, product), saved
        if self.gives == "y, summed":
            return _late_output(summed, down, product, summed), saved
        output = summed.new_empty(summed.shape, dtype=torch.promote_types(summed.dtype, product.dtype))

        def write() -> None:
            (output_rows,) = down.outputs(product)
            torch.add(summed, output_rows.view_as(summed), out=output)

        return Late(output, write), saved

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        output_grad, summed_grad = output_grads[0], None if self.gives == "y" else output_grads[-1]
        inner = _back_to_gate_and_up(saved, output_grad, self.gating)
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
            residual=of_norm.input if self.has_residual else None,
            norm_weight=of_norm.weight,
        )


def _autocast(mlp: MLP, dtype: torch.dtype | None, input_dtype: torch.dtype) -> MLP:
    if dtype is None:
        return mlp
    return MLP(mlp.gate_up.autocast(dtype, input_dtype), mlp.down.autocast(dtype, dtype), mlp.activation, mlp.limit)


class OnRank(NamedTuple):
    """An MLP's DTensors as this rank's plain tensors."""

    shards: rt.RowShards
    x: Tensor
    residual: Tensor | None
    norm_weight: Tensor | None
    mlp: MLP


def on_rank(x: Tensor, mlp: MLP, residual: Tensor | None = None, norm_weight: Tensor | None = None) -> OnRank | None:
    """None unless the tokens are sharded, and every rank has all the weights."""
    gate_up, down = mlp.gate_up, mlp.down
    if not (rt.is_dtensor(x) and isinstance(gate_up, Dense) and isinstance(down, Dense)):
        return None
    shards = rt.row_shards((x, residual), (norm_weight, *gate_up.parameters(), *down.parameters()))
    if shards is None:
        return None
    mlp = MLP(gate_up.replica(shards), down.replica(shards), mlp.activation, mlp.limit)
    return OnRank(shards, shards.local(x), shards.local(residual), shards.replica(norm_weight), mlp)


def gated_mlp(x: Tensor, mlp: MLP) -> Tensor:
    if not gains_from_node(x, (), (mlp.gate_up, mlp.down)):
        if own := on_rank(x, mlp):
            return own.shards.joined(gated_mlp(own.x, own.mlp))
        (output,) = mlp.down.forward(glu(*mlp.gate_up.forward(x), activation=mlp.activation, limit=mlp.limit))
        return output
    dtype = rt.autocast_dtype(x.device)
    mlp = _autocast(mlp, dtype, x.dtype)
    node = GatedMLP(_Gating(mlp.activation, mlp.limit))
    return node(_Inputs(x if dtype is None else x.to(dtype), mlp.gate_up, mlp.down))


def _residual_node(
    x: Tensor, residual: Tensor | None, rms: Norm, mlp: MLP, gives: _Gives, *, unread: bool = False
) -> Any:
    dtype = rt.autocast_dtype(x.device)
    if dtype is not None:
        summed_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        mlp = _autocast(mlp, dtype, rms.options.out_dtype or summed_dtype)
    gating = _Gating(mlp.activation, mlp.limit)
    node = ResidualNormMLP(feeding_matmuls(rms.options, dtype), gating, gives, has_residual=residual is not None)
    return node(_Inputs(x, mlp.gate_up, mlp.down, residual=residual, norm_weight=rms.weight), unread=unread)


def _normed_and_summed(x: Tensor, residual: Tensor | None, rms: Norm) -> tuple[Tensor, Tensor]:
    if residual is None:
        return norm_of_residual(x, rms.weight, rms.options)
    return add_norm(x, residual, rms.weight, rms.options)


def norm_mlp(x: Tensor, rms: Norm, mlp: MLP) -> Tensor:
    """The MLP of the norm of x."""
    if gains_from_node(x, (rms.weight,), (mlp.gate_up, mlp.down)):
        return _residual_node(x, None, rms, mlp, "y")
    if own := on_rank(x, mlp, None, rms.weight):
        return own.shards.joined(norm_mlp(own.x, Norm(own.norm_weight, rms.options), own.mlp))
    return gated_mlp(norm(x, rms.weight, rms.options), mlp)


def mlp_of_sum(x: Tensor, residual: Tensor | None, rms: Norm, mlp: MLP) -> tuple[Tensor, Tensor]:
    """The MLP of the norm of `x + residual`, and that sum. Without a residual, x is the sum."""
    if gains_from_node(x, (residual, rms.weight), (mlp.gate_up, mlp.down)):
        return _residual_node(x, residual, rms, mlp, "y, summed")
    if own := on_rank(x, mlp, residual, rms.weight):
        y, summed = mlp_of_sum(own.x, own.residual, Norm(own.norm_weight, rms.options), own.mlp)
        return own.shards.joined(y), own.shards.joined(summed)
    normed, summed = _normed_and_summed(x, residual, rms)
    return gated_mlp(normed, mlp), summed


def residual_mlp(x: Tensor, residual: Tensor | None, rms: Norm, mlp: MLP, *, unread: bool = False) -> Tensor:
    """The two results of `mlp_of_sum`, added: a layer's second half. If `unread`, its values may be anything."""
    if gains_from_node(x, (residual, rms.weight), (mlp.gate_up, mlp.down)):
        return _residual_node(x, residual, rms, mlp, "summed + y", unread=unread)
    if own := on_rank(x, mlp, residual, rms.weight):
        rms = Norm(own.norm_weight, rms.options)
        return own.shards.joined(residual_mlp(own.x, own.residual, rms, own.mlp, unread=unread))
    normed, summed = _normed_and_summed(x, residual, rms)
    return summed + gated_mlp(normed, mlp)
