"""Norms beyond a language model's usual ones: modulated RMSNorm, DyT, PolyNorm and GroupNorm.

Each takes x and up to three parameters (a weight, a bias and a scale), so one launcher and one autograd node serve all.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from ._norm_variant_kernels import affine_norm_kernel, group_norm_kernel, poly_norm_kernel
from ._tiles import Maybe, as_matrices, empty_like
from .norm import plan_sum_of_parts

#: kind, eps, offset, whether the normalised value is rounded, groups
Options = tuple[str, float, float, bool, int]
#: What makes a launch, the inputs to copy, the size of SUMS, and in how many parts each parameter's gradient comes.
Plan = tuple[partial[rt.Launch], list[int], int, tuple[int, ...]]
_OPTIONS = "str kind, float eps, float offset, bool rounds, SymInt groups"


def formula(x: Tensor, weight: Any, bias: Any, scale: Any, options: Options) -> Tensor:
    kind, eps, offset, rounds, groups = options
    y = x.to(torch.promote_types(x.dtype, torch.float32))

    def normalized(u: Tensor) -> Tensor:
        return u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)

    if kind == "poly":
        y, weight = weight[0] * normalized(y**3) + weight[1] * normalized(y**2) + weight[2] * normalized(y), None
    elif kind == "dyt":
        y = torch.tanh(scale * y)
    elif kind == "group":
        y = y.unflatten(1, (groups, x.shape[1] // groups)).flatten(2)
        y = F.layer_norm(y, y.shape[-1:], eps=eps).reshape(x.shape)
        weight, bias = (None if t is None else t.reshape(*t.shape, *[1] * (x.dim() - 2)) for t in (weight, bias))
    else:
        samples = math.prod(scale.shape[:-1])
        y = normalized(y.reshape(samples, math.prod(x.shape[:-1]) // max(samples, 1), x.shape[-1]))
        scale, bias = (None if t is None else t.reshape(samples, 1, x.shape[-1]) for t in (scale, bias))
        y = (y.to(x.dtype) if rounds else y) * (1 + scale.to(y.dtype))
    y = y if weight is None else y * (weight.to(y.dtype) + offset)
    return (y if bias is None else y + bias).reshape(x.shape).to(x.dtype)


def _shares(units: int, most: int, programs: int) -> int:
    """Into how many shares, up to `most`, to cut each unit of work so that few of the programs stand idle."""
    return next((n for n in range(max(1, programs // units), most) if -units * n % programs <= units * n // 4), most)


def _slots(shares: int) -> int:
    """The room in SUMS for the shares of one sum, in whole blocks of 32 bytes."""
    return max(rt.ceil_pow2(shares), 8) if shares > 1 else 0


def _plan_rows(x: rt.Spec, dy: Any, weight: Any, bias: Any, scale: Any, itemsize: int, options: Options) -> Plan:
    (kind, eps, offset, rounds, _), target = options, rt.chip(x.device)
    n_rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    per_row = kind == "modulated" and math.prod(scale.shape[:-1]) == n_rows
    samples = math.prod(scale.shape[:-1]) if scale and not per_row else 1
    needs = itemsize * (3 if dy else 2) * (1 + per_row), 8 if kind == "dyt" else 6 if dy else 5
    span = rt.plan_tiles(target, rt.Pattern.MAP, width, *needs).cols if kind == "dyt" else width  # no tanh of padding
    tiles = rt.plan_tiles(target, rt.Pattern.SUMS if dy else rt.Pattern.ROWS, span, *needs)
    across = rt.ceil_div(width, tiles.cols)
    shares = _shares(samples * across, rt.ceil_div(n_rows // samples, tiles.rows), tiles.programs)
    items, slots = shares * samples * across, 0 if kind == "dyt" else _slots(across)
    (x_stride, dy_stride, _, b_stride, scale_stride), copy = as_matrices(x, dy, weight, bias, scale)
    launch = partial(
        rt.Launch, n_rows=n_rows // samples, n_shares=shares, x_stride=x_stride, dy_stride=dy_stride, eps=eps,
        WIDTH=width, SLOTS=slots, ROWS=tiles.rows, COLS=tiles.cols, STAGES=tiles.stages,
    )  # fmt: skip
    if kind == "poly":
        return partial(launch, poly_norm_kernel, x.device, tiles, items), copy, 3 * n_rows * slots, (items, items)
    launch = partial(
        launch, affine_norm_kernel, x.device, tiles, tiles.grid(items), n_samples=samples, b_stride=b_stride,
        scale_stride=scale_stride, offset=offset, TANH=kind == "dyt", PER_ROW=per_row, ROUND=rounds,
        KEEP=tiles.keep and not per_row,
    )  # fmt: skip
    parts = (shares, 1, 1) if per_row else (shares * samples, shares, items if kind == "dyt" else shares)
    return launch, copy, n_rows * slots, parts


def _plan_groups(x: rt.Spec, dy: Any, weight: Any, bias: Any, scale: None, itemsize: int, options: Options) -> Plan:
    (_, eps, _, _, groups), target = options, rt.chip(x.device)
    n_groups, channels, length = x.shape[0] * groups, x.shape[1] // groups, math.prod(x.shape[2:])
    tiles = rt.plan_tiles(target, rt.Pattern.STREAM, channels * length, itemsize * (5 if dy else 3), 6)
    elements = tiles.rows * tiles.cols
    # A tile spans channels, so that their sums take few reductions. A few tiles are not worth a second launch.
    cols = min(max(rt.ceil_pow2(length), 16), max(elements // rt.ceil_pow2(channels), 512), elements)
    most = min(rt.ceil_div(length, cols), rt.ceil_div(channels * length, 4 * elements))
    shares = _shares(n_groups, most, tiles.grid(8 * target.cores))
    launch = partial(
        rt.Launch, group_norm_kernel, x.device, tiles, tiles.grid(n_groups * shares), n_groups=n_groups,
        n_shares=shares, length=length, eps=eps, GROUPS=groups, CHANNELS=channels, SLOTS=_slots(shares),
        ROWS=min(elements // cols, rt.ceil_pow2(channels)), COLS=cols, STAGES=tiles.stages if length > cols else 1,
    )  # fmt: skip
    copy = [i for i, t in enumerate((x, dy, weight, bias)) if t]
    return launch, copy, 2 * n_groups * _slots(shares), (shares * x.shape[0],) * 2


@rt.planned
def _plan(inputs: tuple[Any, ...], wanted: tuple[bool, ...], options: Options) -> Any:
    x, _, *parameters = specs = [t and rt.Spec(*t) for t in inputs]
    planner: Any = _plan_groups if options[0] == "group" else _plan_rows
    launch, copy, n_sums, counts = planner(*specs, max(t.dtype.itemsize for t in specs if t), options)
    # A modulation of several rows is left to torch.sum, or the batch's size would be compiled into a kernel.
    totals = [
        plan_sum_of_parts(x.device, n, t.shape[-1]) if needed and math.prod(t.shape[:-1]) == 1 else None
        for n, t, needed in zip(counts, parameters, wanted, strict=False)
    ]
    return launch(), launch(), copy, n_sums, counts, totals


def _launch(inputs: tuple[Any, ...], stats: Maybe, out: Tensor, gradients: Any, options: Options) -> None:
    """`inputs` is x, dy and the three parameters, and `gradients` the parameters', or None."""
    wanted = tuple(t is not None for t in gradients)
    first, main, copy, n_sums, counts, totals = _plan(tuple(map(rt.spec, inputs)), wanted, options)
    *read, scale = (t.contiguous() if i in copy else t for i, t in enumerate(inputs))
    dw, db, *d_scale = parts = [
        t if t is None or n == 1 else out.new_empty((n, *t.shape), dtype=torch.float32)
        for t, n in zip(gradients, counts, strict=False)
    ]
    last, sums = () if scale is None else (scale, *d_scale), None
    if n_sums:
        sums = out.new_empty(n_sums, dtype=torch.float32)
        first(*read, stats, sums, None, dw, db, *last)
    main(*read, stats, sums, out, dw, db, *last)
    for gradient, part, total in zip(gradients, parts, totals, strict=False):
        if part is not gradient and total:
            total(part, gradient, None)
        elif part is not gradient:
            gradient.copy_(part.sum(0))


def _outputs(x: Tensor, weight: Maybe, bias: Maybe, scale: Maybe, *options: Any) -> Any:
    kind = options[0]
    shape = (2, x.shape[0], options[4]) if kind == "group" else (3 if kind == "poly" else 1, *x.shape[:-1])
    return empty_like(x), None if kind == "dyt" else x.new_empty(shape, dtype=torch.float32)


@rt.opaque(
    f"norm_variant_forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? scale, {_OPTIONS}) -> (Tensor, Tensor?)",
    _outputs,
)
def forward_pass(x: Tensor, weight: Maybe, bias: Maybe, scale: Maybe, *options: Any) -> Any:
    y, stats = _outputs(x, weight, bias, scale, *options)
    _launch((x, None, weight, bias, scale), stats, y, (None, None, None), options)
    return y, stats


def _gradients(x: Tensor, dy: Tensor, weight: Any, bias: Any, scale: Any, stats: Maybe, wanted: Any, *_: Any) -> Any:
    return tuple(empty_like(t) if w else None for t, w in zip((x, weight, bias, scale), (True, *wanted), strict=True))


@rt.opaque(
    "norm_variant_backward(Tensor x, Tensor dy, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? stats,"
    f" bool[] wanted, {_OPTIONS}) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    _gradients,
)
def backward_pass(x: Tensor, dy: Tensor, weight: Any, bias: Any, scale: Any, stats: Maybe, *rest: Any) -> Any:
    gradients = _gradients(x, dy, weight, bias, scale, stats, *rest)
    _launch((x, dy, weight, bias, scale), stats, gradients[0], gradients[1:], rest[1:])
    return gradients


class _Variant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, scale: Maybe, options: Options) -> Tensor:
        y, stats = forward_pass(x, weight, bias, scale, *options)
        ctx.save_for_backward(x, weight, bias, scale, stats)
        ctx.wanted, ctx.options = [t is not None and t.requires_grad for t in (weight, bias, scale)], options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Maybe, ...]:
        rt.first_order_only("norm")
        x, *rest = ctx.saved_tensors
        return *backward_pass(x, dy, *rest, ctx.wanted, *ctx.options), None


def _run(
    kind: str, x: Tensor, weight: Maybe, bias: Maybe, scale: Maybe = None, eps: float = 0.0, offset: float = 0.0,
    rounds: bool = False, groups: int = 1,
) -> Tensor:  # fmt: skip
    rt.check_number("eps", eps, 0)
    rt.check_number("offset", offset)
    if offset and weight is None:
        raise ValueError("offset is added to weight, which is None")
    way, options = rt.route(x, weight, bias, scale), (kind, float(eps), float(offset), rounds, groups)
    if way == rt.FORMULA or x.numel() == 0:
        return formula(x, weight, bias, scale, options)
    if way == rt.AUTOGRAD:
        return rt.apply(_Variant, x, weight, bias, scale, options)
    return forward_pass(x, weight, bias, scale, *options)[0]


def _scalar(tensor: Any) -> Any:
    return tensor.reshape(1) if isinstance(tensor, Tensor) and tensor.dim() != 1 and tensor.numel() == 1 else tensor


def _modulation(name: str, values: Tensor, x: Tensor) -> Tensor:
    """`values` in a form in which each row serves the next run of x's rows."""
    rows, n_rows, axes = math.prod(values.shape[:-1]), math.prod(x.shape[:-1]), list(values.shape[:-1])
    if values.shape[-1] != x.shape[-1] or (n_rows % rows if rows else n_rows):
        raise ValueError(f"{name} must have rows of {x.shape[-1]} in a number that divides {n_rows}: {values.shape}")
    for lead in (axes, [1] * (x.dim() - values.dim()) + axes):  # lined up with x's first axis, then with its last
        while lead and lead[-1] == 1:
            lead = lead[:-1]
        if lead == list(x.shape[: len(lead)]):
            return values
    if values.dim() > x.dim() or any(m != 1 and m != n for m, n in zip(lead, x.shape, strict=False)):
        return values
    if values.dim() < x.dim():
        raise ValueError(f"{name} of {values.shape} could serve runs of rows or be broadcast: give it x's axes")
    return values.expand(x.shape)


def modulated_rms_norm(
    x: Tensor, weight: Maybe, scale: Tensor, shift: Maybe = None, eps: float = 1e-6, *, offset: float = 0.0,
    rounding: str = "llama",
) -> Tensor:  # fmt: skip
    """`rms_norm(x, weight, ...) * (1 + scale) + shift`, in x's dtype.

    Each row of `scale` and `shift` serves an equal run of x's rows: for an x of (batch, tokens, width), they may be
    (width,), (batch, width) or x's shape. With as many axes as x, they also broadcast as in PyTorch.
    """
    rt.require(scale=scale)
    rt.check_floats(x=x, weight=weight, scale=scale, shift=shift)
    rt.check_shape(x.shape[-1:], weight=weight)
    rt.check_choice(("llama", "gemma"), rounding=rounding)
    scale, shift = _modulation("scale", scale, x), None if shift is None else _modulation("shift", shift, x)
    if shift is not None and shift.numel() != scale.numel():
        raise ValueError(f"shift must have as many rows as scale, not {shift.shape} beside {scale.shape}")
    return _run("modulated", x, weight, shift, scale, eps, offset, rounding == "llama")


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Maybe, beta: Maybe) -> Tensor:
    """Dynamic tanh, `tanh(alpha * x) * gamma + beta`, in x's dtype. `alpha` has one element."""
    rt.require(alpha=alpha)
    alpha = _scalar(alpha)
    rt.check_floats(x=x, alpha=alpha, gamma=gamma, beta=beta)
    rt.check_shape((1,), alpha=alpha)
    rt.check_shape(x.shape[-1:], gamma=gamma, beta=beta)
    return _run("dyt", x, gamma, beta, alpha)


def liger_poly_norm(X: Tensor, W: Tensor, B: Maybe, eps: float = 1e-6, in_place: bool = True) -> Tensor:
    """`W[0] * rms_norm(X³) + W[1] * rms_norm(X²) + W[2] * rms_norm(X) + B`, in X's dtype. `B` has one element."""
    B = _scalar(B)
    rt.require(W=W)
    rt.check_floats(X=X, W=W, B=B)
    rt.check_shape((3,), W=W)
    rt.check_shape((1,), B=B)
    return _run("poly", X, W, B, eps=eps)


def liger_group_norm(
    X: Tensor, affine_scaling_weight: Maybe, affine_shifting_bias: Maybe, num_channels: int, num_groups: int, eps: float
) -> Tensor:
    """`F.group_norm` of (batch, channels, ...), contiguous and in X's dtype."""
    parameters = {"affine_scaling_weight": affine_scaling_weight, "affine_shifting_bias": affine_shifting_bias}
    rt.check_floats(X=X, **parameters)
    if X.dim() < 2 or X.shape[1] != num_channels:
        raise ValueError(f"X must be (batch, {num_channels}, ...), not {tuple(X.shape)}")
    check_groups(num_groups, num_channels)
    rt.check_shape(X.shape[1:2], **parameters)
    return _run("group", X.contiguous(), affine_scaling_weight, affine_shifting_bias, eps=eps, groups=num_groups)


def check_groups(num_groups: int, channels: int) -> None:
    if channels % rt.check_count("num_groups", num_groups):
        raise ValueError(f"num_groups must be a positive integer that divides {channels} channels, not {num_groups!r}")
