"""An RMSNorm with the linear layers behind it: attention's q, k and v."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import _runtime as rt
from ..ops.norm import passes as norm_passes
from ..ops.norm.op import norm
from ..ops.norm.passes import NormSaved, NormWanted
from ..ops.norm.reference import Norm, NormOptions
from .node import Node, as_rows, feeding_matmuls, gains_from_node
from .projection import Dense, ParameterGrads, Prepared, Projection


class _Inputs(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    qkv: Projection


class _Saved(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_stats: Tensor | None
    qkv: Prepared


class _Grads(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    qkv: ParameterGrads


@dataclass
class NormQKV(Node[_Inputs, _Saved]):
    """`as_residual` makes x the first output, so that the norm's kernel adds x's other gradient."""

    options: NormOptions
    as_residual: bool

    def forward(self, inputs: _Inputs) -> tuple[tuple[Tensor, ...], _Saved]:
        normed = norm_passes.forward(inputs.x, inputs.norm_weight, self.options, keep_stats=True)
        qkv = inputs.qkv.prepare(normed.output)
        # Autograd would not let the caller change an output in place if that were a view.
        outputs = [y.detach() if rt.private.is_view(y) else y for y in qkv.outputs(normed.output)]
        saved = _Saved(inputs.x, inputs.norm_weight, normed.stats, qkv)
        return (inputs.x, *outputs) if self.as_residual else tuple(outputs), saved

    def backward(self, saved: _Saved, output_grads: tuple[Tensor, ...]) -> _Grads:
        residual_grad, of_layers = (output_grads[0], output_grads[1:]) if self.as_residual else (None, output_grads)
        qkv_grads = [as_rows(grad) for grad in of_layers]
        of_norm = norm_passes.backward(
            NormSaved(saved.x, saved.norm_weight, saved.norm_stats),
            saved.qkv.input_grad(qkv_grads),
            self.options,
            NormWanted(weight_grad=rt.wants_grad(saved.norm_weight), recomputed=saved.qkv.needs_input()),
            summed_grad=residual_grad,
        )
        return _Grads(of_norm.input, of_norm.weight, qkv=saved.qkv.parameter_grads(of_norm.recomputed, qkv_grads))


def norm_qkv(x: Tensor, rms: Norm, qkv: Projection, *, as_residual: bool = True) -> tuple[Tensor, ...]:
    """x, to serve as the residual from here on, then each linear layer's output for the norm of x.

    Without `as_residual`, the node expects no other gradient for x, and the first result is x itself.
    """
    if not gains_from_node(x, (rms.weight,), (qkv,)):
        if isinstance(qkv, Dense) and (shards := rt.row_shards((x,), (rms.weight, *qkv.parameters()))):
            rms = Norm(shards.replica(rms.weight), rms.options)
            passed_on, *outputs = norm_qkv(shards.local(x), rms, qkv.replica(shards), as_residual=as_residual)
            return shards.joined(passed_on) if as_residual else x, *map(shards.joined, outputs)
        return x, *qkv.forward(norm(x, rms.weight, rms.options))
    dtype = rt.autocast_dtype(x.device)
    node = NormQKV(feeding_matmuls(rms.options, dtype), as_residual)
    if dtype is not None:
        qkv = qkv.autocast(dtype, input_dtype=rms.options.out_dtype or x.dtype)
    outputs = node(_Inputs(x, rms.weight, qkv))
    return outputs if as_residual else (x, *outputs)
