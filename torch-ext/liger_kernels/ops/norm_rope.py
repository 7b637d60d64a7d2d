"""RMSNorm of each head of q and k, then RoPE, as Qwen3 and Gemma 3 have them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _runtime as rt
from ._heads import Options, check, dense, empty, head_strides, readable, strides_of, without
from ._norm_rope_kernels import norm_rope_kernel
from ._tiles import Maybe
from .norm import plan_sum_of_parts, rms_norm
from .rope import Pair, described, rotate

_MAX_SIZE = 512  # the kernel holds a head whole, on every chip


def _check(q: Any, k: Any, cos: Any, sin: Any, q_weight: Any, k_weight: Any, norm: Any, options: Options) -> None:
    check(q, k, cos, sin, options)
    rt.check_floats(q=q, q_weight=q_weight, k_weight=k_weight)
    rt.check_shape(q.shape[-1:], q_weight=q_weight, k_weight=k_weight)
    rt.check_number("eps", norm[0], 0)
    rt.check_number("offset", norm[1])


@rt.planned
def _plan(specs: tuple[Any, ...], form: tuple[Any, ...]) -> tuple[rt.Launch, rt.Launch | None, Any, Any]:
    q_dtype, k_dtype, transposed, weights_wanted, eps, offset, head_axis, rotary_dim, per_pair = form
    (q, k, cos, sin, q_weight, k_weight, dq, dk), copy = readable(*(t and rt.Spec(*t) for t in specs))
    _check(q, k, cos, sin, q_weight, k_weight, (eps, offset), (head_axis, rotary_dim, per_pair, False, False, -1, -1))
    head_axis %= len(q.shape)
    arguments = strides_of(q, k, cos, sin, head_axis, transposed, False)
    del arguments["cos_axis"], arguments["sin_axis"]
    for name, x in (("dq", dq or q), ("dk", dk or k)):
        arguments |= head_strides(name, x.shape, x.strides, head_axis)

    batch, steps, size = (1, *without(q.shape, head_axis))[-3:]
    pairs, rest = max(8, rt.ceil_pow2(rotary_dim // 2)), max(8, rt.ceil_pow2(size - rotary_dim))
    itemsize = max(t.dtype.itemsize for t in (q, k, dq, dk) if t)
    streamed = 2 * (itemsize * (2 if dq else 1) + max(q_dtype.itemsize, k_dtype.itemsize))
    width = 2 * pairs + (rest if rotary_dim < size else 0)
    tiles = rt.plan_tiles(
        rt.chip(q.device), rt.Pattern.HEAD_SUMS if dq else rt.Pattern.NORMED_HEADS, width, streamed, 12 if dq else 4
    )
    rows = max(1, tiles.rows * tiles.cols // rt.ceil_pow2(width))
    q_rows, k_rows = (min(rows, rt.ceil_pow2(x.shape[head_axis])) for x in (q, k))
    if not dq:
        tiles = tiles._replace(warps=max(1, tiles.warps * max(q_rows, k_rows) // rows))
    programs = tiles.grid(batch * steps)
    launch = rt.Launch(
        norm_rope_kernel, q.device, tiles, programs, copy, n_tokens=batch * steps, n_steps=steps, **arguments,
        eps=float(eps), offset=float(offset), Q_HEADS=q.shape[head_axis], K_HEADS=k.shape[head_axis], SIZE=size,
        HALF=rotary_dim // 2, PER_PAIR=per_pair, Q_ROWS=q_rows, K_ROWS=k_rows, PAIRS=pairs, REST=rest,
        STAGES=tiles.stages,
    )  # fmt: skip
    total = plan_sum_of_parts(q.device, programs, size) if weights_wanted else None
    return launch, total, dense(q.shape, transposed), dense(k.shape, transposed)


def _fake(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, *rest: Any) -> Any:
    form = rest[2:]
    heads = (x.new_empty_strided(x.shape, dense(x.shape, form[2]), dtype=form[i]) for i, x in enumerate((q, k)))
    return *heads, *(w.new_empty(w.shape) if form[3] else None for w in (q_weight, k_weight))


@rt.opaque(
    "norm_rope(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor q_weight, Tensor k_weight, Tensor? dq, Tensor? dk,"
    " ScalarType q_dtype, ScalarType k_dtype, bool transposed, bool weights_wanted, float eps, float offset,"
    " int head_axis, SymInt rotary_dim, bool per_pair) -> (Tensor, Tensor, Tensor?, Tensor?)",
    _fake,
)
def _launch(*arguments: Any) -> tuple[Tensor, Tensor, Maybe, Maybe]:
    """The new q and k. With dq and dk, the gradients of q, k and, if wanted, the two weights."""
    tensors, form = arguments[:8], arguments[8:]
    launch, sum_parts, q_strides, k_strides = _plan(tuple(map(rt.spec, tensors)), form)
    q, k, _, _, q_weight, k_weight, _, _ = tensors
    outputs = empty(q, q_strides, form[0]), empty(k, k_strides, form[1])
    if sum_parts is None:
        launch(*tensors, *outputs, None)
        return *outputs, None, None
    parts = q.new_empty((2 * launch.programs, q.shape[-1]), dtype=torch.float32)
    sums = q_weight.new_empty(q_weight.shape), k_weight.new_empty(k_weight.shape)
    launch(*tensors, *outputs, parts)
    sum_parts(parts, *sums)
    return *outputs, *sums


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, cos: Any, sin: Any, q_weight: Any, k_weight: Any, form: Any) -> Pair:
        ctx.save_for_backward(q, k, cos, sin, q_weight, k_weight)
        ctx.form = (q.dtype, k.dtype, form[2], q_weight.requires_grad or k_weight.requires_grad, *form[4:])
        return _launch(q, k, cos, sin, q_weight, k_weight, None, None, *form)[:2]

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("rms_norm_rope")
        dq, dk, dq_weight, dk_weight = _launch(*ctx.saved_tensors, dq, dk, *ctx.form)
        return dq, dk, None, None, dq_weight, dk_weight, None


def norm_and_rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, options: Options,
    q_weight: Tensor, k_weight: Tensor, eps: float, offset: float,
) -> Pair:  # fmt: skip
    """`rotate` after each head's RMSNorm. Only the result is rounded."""
    way = rt.route(q, k, cos, sin, q_weight, k_weight)
    apart = way == rt.FORMULA or q.dim() < 3 or not 0 < q.shape[-1] <= _MAX_SIZE or options[3] or options[4]
    apart = apart or (way == rt.AUTOGRAD and (cos.requires_grad or sin.requires_grad))
    if apart or is_compiling():
        _check(q, k, cos, sin, q_weight, k_weight, (eps, offset), options)
    if apart:
        wide = torch.promote_types(torch.promote_types(q.dtype, k.dtype), torch.float32)
        q, k = (
            rms_norm(x, w, eps, offset=offset, rounding="gemma", dtype=wide) for x, w in ((q, q_weight), (k, k_weight))
        )
        return rotate(q, k, cos, sin, q_dtype, k_dtype, options)
    strides = q.stride()
    form = (q_dtype, k_dtype, bool(strides[-3] < strides[-2]), False, eps, offset, options[0], options[1], options[2])
    if way == rt.AUTOGRAD:
        return rt.apply(_NormRope, q, k, cos, sin, q_weight, k_weight, form)
    return _launch(q, k, cos, sin, q_weight, k_weight, None, None, *form)[:2]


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
    cos, sin, options = described(q, k, cos, sin, unsqueeze_dim, rotary_dim, False)
    return norm_and_rotate(q, k, cos, sin, q.dtype, k.dtype, options, q_weight, k_weight, eps, offset)
