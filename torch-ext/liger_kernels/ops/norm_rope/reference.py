"""The heads' norms and RoPE as separate ops, each of which has its own reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from ..norm.op import norm
from ..norm.reference import NormOptions
from ..rope import reference as rope
from ..rope.op import rotate
from ..rope.reference import Pair, RopeOptions


class NormRopeInputs(NamedTuple):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None


class NormRopeOptions(NamedTuple):
    rope: RopeOptions
    eps: float
    weight_offset: float  #: added to each weight that is not None


def check(
    q: rt.TensorLike,
    k: rt.TensorLike,
    cos: rt.TensorLike,
    sin: rt.TensorLike,
    q_weight: rt.TensorLike | None,
    k_weight: rt.TensorLike | None,
    options: NormRopeOptions,
) -> None:
    rope.check(q, k, cos, sin, options.rope)
    rt.check_floats(q=q, q_weight=q_weight, k_weight=k_weight)
    rt.check_shape(q.shape[-1:], q_weight=q_weight, k_weight=k_weight)
    rt.check_number("eps", options.eps, 0)
    rt.check_number("offset", options.weight_offset)


def reference(inputs: NormRopeInputs, options: NormRopeOptions) -> Pair:
    wide = at_least_fp32(torch.promote_types(inputs.q.dtype, inputs.k.dtype))

    def unrounded(x: Tensor, weight: Tensor | None) -> Tensor:
        offset = 0.0 if weight is None else options.weight_offset
        return norm(x, weight, NormOptions(options.eps, offset, rounding="gemma", out_dtype=wide))

    q, k = unrounded(inputs.q, inputs.q_weight), unrounded(inputs.k, inputs.k_weight)
    return rotate(q, k, inputs.cos, inputs.sin, options.rope)
