"""The end of a gated attention: its sigmoid gate with the linear layer behind it, which does not keep their product."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import _runtime as rt
from ..ops.glu import passes as glu_passes
from ..ops.glu.op import glu
from .node import Node, as_rows, gains_from_node
from .projection import ParameterGrads, Prepared, Projection

_ACTIVATION = "sigmoid"


class _Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    layer: Projection


class _Saved(NamedTuple):
    x: Tensor
    gate: Tensor
    layer: Prepared


class _Grads(NamedTuple):
    x: Tensor
    gate: Tensor
    layer: ParameterGrads


@dataclass
class GatedOutput(Node[_Inputs, _Saved]):
    def forward(self, inputs: _Inputs) -> tuple[Tensor, _Saved]:
        x, gate = inputs.x, inputs.gate
        product = glu_passes.forward(gate, x.view(gate.shape), _ACTIVATION, packed=False).view(x.shape)
        layer = inputs.layer.prepare(product)
        (output,) = layer.outputs(product)
        # Autograd would not let the caller change the output in place if that were a view.
        return output.detach() if rt.private.is_view(output) else output, _Saved(x, gate, layer)

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        x, gate, layer = saved
        rows = [as_rows(grad) for grad in output_grads]
        of_glu = glu_passes.backward(
            gate,
            x.view(gate.shape),
            layer.input_grad(rows).view(gate.shape),
            _ACTIVATION,
            packed=False,
            recompute_output=layer.needs_input(),
            may_overwrite_dy=True,
        )
        assert of_glu.up is not None
        product = None if of_glu.recomputed is None else of_glu.recomputed.view(-1, x.shape[-1])
        return _Grads(of_glu.up.view(x.shape), of_glu.gate, layer.parameter_grads(product, rows))


def gated(x: Tensor, gate: Tensor) -> Tensor:
    """`x * sigmoid(gate)`. The gate may have any shape of x's size, so that gaps between its heads need no copy."""
    return glu(gate, x.reshape(gate.shape), activation=_ACTIVATION).view(x.shape)


def gated_output(x: Tensor, gate: Tensor, layer: Projection) -> Tensor:
    """One linear layer's output for `gated(x, gate)`."""
    dtype = rt.autocast_dtype(x.device)
    if x.dtype != gate.dtype or dtype not in (None, x.dtype) or not gains_from_node(x, (gate,), (layer,)):
        (output,) = layer.forward(gated(x, gate))
        return output
    if dtype is not None:
        layer = layer.autocast(dtype, input_dtype=dtype)
    return GatedOutput()(_Inputs(x.contiguous(), gate, layer))
