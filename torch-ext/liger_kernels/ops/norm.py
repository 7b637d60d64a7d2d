"""Row norms: RMSNorm, with a residual or a gate, and LayerNorm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _runtime as rt
from .._runtime.specs import FLOATS
from ._norm_kernels import norm_backward_kernel, norm_forward_kernel, norm_row_means_kernel, sum_parts_kernel
from ._tiles import ACTIVATIONS, Maybe, as_matrices, empty_like, laid_out_like

#: eps, offset, rounding, activation, center, dtype
Options = tuple[float, float, str, str, bool, torch.dtype | None]


def formula(x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, options: Options) -> Any:
    eps, offset, rounding, activation, center, dtype = options
    h = x if residual is None else x + residual
    wide = torch.promote_types(h.dtype, torch.float32)
    y = h.to(wide)
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if rounding == "llama":
        y = y.to(h.dtype)
    if weight is not None:
        y = y * (weight.to(wide) + offset if offset else weight)
    if bias is not None:
        y = y + bias
    if gate is not None:
        y = y * ACTIVATIONS[activation](gate.to(wide))
    return y.to(dtype or h.dtype), h


def _check(x: Any, residual: Any, gate: Any, weight: Any, bias: Any, options: Options) -> None:
    eps, offset, rounding, activation, _, dtype = options
    rt.check_floats(x=x, residual=residual, gate=gate, weight=weight, bias=bias)
    rt.check_shape(x.shape, residual=residual, gate=gate)
    rt.check_shape(x.shape[-1:], weight=weight, bias=bias)
    rt.check_choice(("llama", "gemma"), rounding=rounding)
    rt.check_choice(ACTIVATIONS, activation=activation)
    rt.check_choice((None, *FLOATS), dtype=dtype)
    rt.check_number("eps", eps, 0)
    rt.check_number("offset", offset)
    if offset and weight is None:
        raise ValueError("offset is added to weight, which is None")


def _itemsize(*tensors: rt.Spec | None) -> int:
    return max(tensor.dtype.itemsize for tensor in tensors if tensor)


@rt.planned
def _plan_forward(x: Any, residual: Any, gate: Any, weight: Any, bias: Any, options: Options, keep: bool) -> rt.Launch:
    x, residual, gate, weight, bias = (t and rt.Spec(*t) for t in (x, residual, gate, weight, bias))
    _check(x, residual, gate, weight, bias, options)
    eps, offset, rounding, activation, center, dtype = options
    n_rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    (x_stride, residual_stride, gate_stride, _, _), copy = as_matrices(x, residual, gate, weight, bias)
    streamed = max(_itemsize(x, residual, gate), (dtype or x.dtype).itemsize) * (2 + 2 * bool(residual) + bool(gate))
    live = 3 + bool(residual) + 2 * bool(gate) + center + 2 * bool(bias)
    tiles = rt.plan_tiles(rt.chip(x.device), rt.Pattern.ROWS, width, streamed, live)
    return rt.Launch(
        norm_forward_kernel, x.device, tiles, tiles.grid(rt.ceil_div(n_rows, tiles.rows)) if width else 0, copy,
        n_rows=n_rows, x_stride=x_stride, residual_stride=residual_stride, gate_stride=gate_stride,
        eps=float(eps), offset=float(offset), WIDTH=width, CENTER=center, ROUND=rounding == "llama",
        ACTIVATION=activation, ROWS=tiles.rows, COLS=tiles.cols, STAGES=tiles.stages,
        KEEP=tiles.keep and width <= tiles.cols,
    )  # fmt: skip


def _outputs(x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, keep: bool, *options: Any) -> Any:
    h = None if residual is None else empty_like(x, torch.promote_types(x.dtype, residual.dtype))
    stats = x.new_empty((2 if options[4] else 1, *x.shape[:-1]), dtype=torch.float32) if keep else None
    return empty_like(x if h is None else h, options[5]), h, stats


_OPTIONS = "float eps, float offset, str rounding, str activation, bool center, ScalarType? dtype"


@rt.opaque(
    f"norm_forward(Tensor x, Tensor? residual, Tensor? gate, Tensor? weight, Tensor? bias, bool keep, {_OPTIONS})"
    " -> (Tensor, Tensor?, Tensor?)",
    _outputs,
)
def forward_pass(x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, keep: bool, *options: Any) -> Any:
    """The output, the sum with the residual if there is one, and if `keep` the statistics for the backward."""
    launch = _plan_forward(rt.spec(x), rt.spec(residual), rt.spec(gate), rt.spec(weight), rt.spec(bias), options, keep)
    y, h, stats = _outputs(x, residual, gate, weight, bias, keep, *options)
    launch(x, residual, gate, weight, bias, y, h, stats)
    return y, h, stats


def plan_sum_of_parts(device: torch.device, n_parts: int, width: int) -> rt.Launch:
    tiles = rt.plan_tiles(rt.chip(device), rt.Pattern.COLUMNS, width, 4, 2)
    return rt.Launch(
        sum_parts_kernel, device, tiles, tiles.grid(rt.ceil_div(width, tiles.cols)),
        n_parts=n_parts, WIDTH=width, ROWS=tiles.rows, COLS=tiles.cols,
    )  # fmt: skip


@rt.planned
def _plan_backward(
    x: Any, dy: Any, dh: Any, gate: Any, weight: Any, rest: tuple[Any, ...]
) -> tuple[rt.Launch | None, rt.Launch, rt.Launch | None, tuple[int, int]]:
    x, dy, dh, gate, weight = (t and rt.Spec(*t) for t in (x, dy, dh, gate, weight))
    dw, db, again, _, offset, rounding, activation, center, _ = rest
    n_rows, width, target = math.prod(x.shape[:-1]), x.shape[-1], rt.chip(x.device)
    shared = {"n_rows": n_rows, "offset": float(offset), "WIDTH": width, "CENTER": center, "ACTIVATION": activation}
    streamed = _itemsize(x, dy, gate) * (3 + bool(dh) + 2 * bool(gate) + again)
    live = 4 + bool(dh) + 4 * bool(gate) + bool(db) + center
    tiles = rt.plan_tiles(target, rt.Pattern.SUMS, width, streamed, live)

    across = rt.ceil_div(width, tiles.cols)
    shares = min(rt.ceil_div(n_rows, tiles.rows), max(1, tiles.programs // max(across, 1)))
    (x_stride, dy_stride, dh_stride, gate_stride, _), copy = as_matrices(x, dy, dh, gate, weight)
    shared.update(x_stride=x_stride, dy_stride=dy_stride, gate_stride=gate_stride, ROWS=tiles.rows, COLS=tiles.cols)
    main = rt.Launch(
        norm_backward_kernel, x.device, tiles, shares * across, copy, **shared,
        dh_stride=dh_stride, SUM_DW=bool(dw), SUM_DB=bool(db), ROUND=again and rounding == "llama",
        STAGES=tiles.stages, KEEP=tiles.keep,
    )  # fmt: skip
    means = None
    if across > 1:
        programs = rt.plan_tiles(target, rt.Pattern.ROWS, width, streamed, live).grid(rt.ceil_div(n_rows, tiles.rows))
        means = rt.Launch(
            norm_row_means_kernel, x.device, tiles, programs, as_matrices(x, dy, gate, weight)[1], **shared
        )
    total = plan_sum_of_parts(x.device, shares, width) if dw or db else None
    return means, main, total, (shares * (bool(dw) + bool(db)), width)


def _gradients(x: Tensor, dy: Tensor, dh: Maybe, gate: Maybe, weight: Maybe, stats: Tensor, *rest: Any) -> Any:
    dw, db = (None if dtype is None else x.new_empty(x.shape[-1], dtype=dtype) for dtype in rest[:2])
    return empty_like(x), None if gate is None else empty_like(gate), dw, db, empty_like(dy) if rest[2] else None


@rt.opaque(
    "norm_backward(Tensor x, Tensor dy, Tensor? dh, Tensor? gate, Tensor? weight, Tensor stats, ScalarType? dw,"
    f" ScalarType? db, bool again, {_OPTIONS}) -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _gradients,
)
def backward_pass(x: Tensor, dy: Tensor, dh: Maybe, gate: Maybe, weight: Maybe, stats: Tensor, *rest: Any) -> Any:
    """The gradients of x, the gate, the weight and the bias, then the forward's result.

    `rest` is the dtypes of the last two gradients (None where not wanted), whether to compute that result again, and
    the options.
    """
    find_means, main, sum_parts, parts_shape = _plan_backward(
        rt.spec(x), rt.spec(dy), rt.spec(dh), rt.spec(gate), rt.spec(weight), rest
    )
    dx, d_gate, dw, db, y = _gradients(x, dy, dh, gate, weight, stats, *rest)
    means = parts = None
    if find_means:
        means = torch.empty_like(stats)
        find_means(x, dy, gate, weight, stats, means)
    if sum_parts:
        parts = stats.new_empty(parts_shape)
    main(x, dy, dh, gate, weight, stats, means, dx, d_gate, y, parts)
    if sum_parts:
        sum_parts(parts, dw, db)
    return dx, d_gate, dw, db, y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, options: Options) -> Any:
        y, h, stats = forward_pass(x, residual, gate, weight, bias, True, *options)
        ctx.save_for_backward(x if h is None else h, gate, weight, stats)
        ctx.options = options
        ctx.wanted = [t.dtype if t is not None and t.requires_grad else None for t in (weight, bias)]
        return y if h is None else (y, h)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dh: Maybe = None) -> tuple[Maybe, ...]:
        rt.first_order_only("norm")
        x, gate, weight, stats = ctx.saved_tensors
        dx, d_gate, dw, db, _ = backward_pass(x, dy, dh, gate, weight, stats, *ctx.wanted, False, *ctx.options)
        return dx, None if dh is None else dx, d_gate, dw, db, None


def _run(way: int, x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, options: Options) -> Any:
    if way == rt.AUTOGRAD:
        return rt.apply(_Norm, x, residual, gate, weight, bias, options)
    y, h, _ = forward_pass(x, residual, gate, weight, bias, False, *options)
    return y if residual is None else (y, h)


def norm(x: Tensor, residual: Maybe, gate: Maybe, weight: Maybe, bias: Maybe, options: Options) -> Any:
    """What every norm calls. It returns the sum too if there is a residual."""
    way = rt.FORMULA if options[5] is torch.float64 else rt.route(x, weight, bias, residual, gate)
    if way == rt.FORMULA or is_compiling():
        _check(x, residual, gate, weight, bias, options)
    if way == rt.FORMULA:
        y, h = formula(x, residual, gate, weight, bias, options)
        return y if residual is None else (y, h)
    if residual is None and not x.is_contiguous():
        if gate is None and x.dim() > 2 and (swapped := x.transpose(-3, -2)).is_contiguous():  # attention's heads
            return _run(way, swapped, None, None, weight, bias, options).transpose(-3, -2)
        return laid_out_like(x, _run(way, x, None, gate, weight, bias, options))
    return _run(way, x, residual, gate, weight, bias, options)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: str = "llama",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last axis, computed in fp32.

    With `rounding="llama"` the normalised value is rounded to x's dtype before the weight multiplies it; with
    "gemma" only the result is rounded. `dtype` is the result's, by default x's.
    """
    return norm(x, None, None, weight, None, (eps, offset, rounding, "silu", False, dtype))


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: str = "llama",
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass."""
    rt.require(residual=residual)
    return norm(x, residual, None, weight, None, (eps, offset, rounding, "silu", False, dtype))


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    offset: float = 0.0,
    rounding: str = "llama",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm(x, ...) * activation(gate)`, with any activation of `glu`."""
    rt.require(gate=gate)
    return norm(x, None, gate, weight, None, (eps, offset, rounding, activation, False, dtype))


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis, in `dtype` or else in x's."""
    return norm(x, None, None, weight, bias, (eps, 0.0, "gemma", "silu", True, dtype))
