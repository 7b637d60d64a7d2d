"""The heads' norms with RoPE as a differentiable function."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from ..norm.reference import Norm
from ..rope.heads import is_transposed, without_heads
from ..rope.op import batched_tables
from ..rope.reference import Pair, RopeOptions
from .passes import backward, forward
from .reference import NormRopeInputs, NormRopeOptions, check, reference

_MAX_SIZE = 512  # the kernel holds a head whole, on every chip


class _State(NamedTuple):
    options: NormRopeOptions
    transposed: bool
    weight_grads: bool


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: rt.Context[_State], options: NormRopeOptions, transposed: bool, *tensors: Tensor) -> Pair:
        inputs = NormRopeInputs(*tensors)
        ctx.save_for_backward(*tensors)
        ctx.state = _State(options, transposed, rt.wants_grad(inputs.q_weight) or rt.wants_grad(inputs.k_weight))
        return forward(inputs, options, transposed)

    @staticmethod
    def backward(ctx: rt.Context[_State], dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("rms_norm_rope")
        inputs, state = NormRopeInputs(*ctx.saved_tensors), ctx.state
        grads = backward(inputs, dq, dk, state.options, transposed=state.transposed, weight_grads=state.weight_grads)
        return None, None, grads.q, grads.k, None, None, grads.q_weight, grads.k_weight


def _fits_kernel(q: Tensor, rope: RopeOptions) -> bool:
    return q.dim() >= 3 and 0 < q.shape[-1] <= _MAX_SIZE and not (rope.regroups or rope.reverse)


def norm_and_rotate(inputs: NormRopeInputs, options: NormRopeOptions) -> Pair:
    """`rotate` after each head's RMSNorm. Only the result is rounded."""
    route = rt.route(*inputs)
    learns_tables = route == rt.AUTOGRAD and (inputs.cos.requires_grad or inputs.sin.requires_grad)
    if route == rt.REFERENCE or learns_tables or not _fits_kernel(inputs.q, options.rope):
        check(*inputs, options)
        return reference(inputs, options)
    if is_dynamo_compiling():
        check(*inputs, options)
    if route == rt.AUTOGRAD:
        return rt.apply(_NormRope, options, is_transposed(inputs.q), *inputs)
    return forward(inputs, options, is_transposed(inputs.q))


def norm_and_rotate_one(x: Tensor, rms: Norm, cos: Tensor, sin: Tensor, rope: RopeOptions) -> Tensor:
    """`norm_and_rotate` of a q alone."""
    inputs = NormRopeInputs(x, without_heads(x, rope.head_axis), cos, sin, rms.weight, None)
    turned, _ = norm_and_rotate(inputs, NormRopeOptions(rope, rms.options.eps, rms.options.weight_offset))
    return turned


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    unsqueeze_dim: int = 1,
    *,
    offset: float = 0.0,
    rotary_dim: int | None = None,
) -> Pair:
    """`rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)` in one pass, which rounds only its results.

    The arguments are those two functions'. The results keep q's and k's dtypes.
    """
    rt.require(q_weight=q_weight, k_weight=k_weight)
    cos, sin = batched_tables(q, k, cos, sin)
    width = cos.shape[-1]
    rotary_dim = width if rotary_dim is None else rotary_dim
    rope = RopeOptions(q.dtype, k.dtype, unsqueeze_dim, rotary_dim, per_pair=rotary_dim == 2 * width)
    return norm_and_rotate(NormRopeInputs(q, k, cos, sin, q_weight, k_weight), NormRopeOptions(rope, eps, offset))
