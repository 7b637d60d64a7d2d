"""The forward and backward of mHC's coefficients."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_grad, empty_like
from .._shared.partial_sums import PartialSum
from .._shared.streams import count_tokens
from .kernels import mhc_coefficients_backward_kernel, mhc_coefficients_kernel
from .projection.passes import Projection, ProjectionBackward, StreamGrads
from .reference import Coefficients, MhcOptions, MhcParameters, check

_GPU_CELLS = 512


class Saved(NamedTuple):
    """A few numbers for each token. All are None after a forward that has no backward."""

    projected: Tensor | None
    rstd: Tensor | None
    divisors: Tensor | None  #: of Sinkhorn's normalisations


class Result(NamedTuple):
    coefficients: Coefficients
    saved: Saved


class Wanted(NamedTuple):
    """The parameters that want a gradient."""

    weight: bool
    bias: bool
    scale: bool


class Incoming(NamedTuple):
    """The gradients that a backward starts from."""

    coefficients: Coefficients
    layer_input: Tensor | None  #: of the streams' sum, weighted by `pre`
    residual: Tensor | None  #: what the streams have got from elsewhere


class Grads(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None


def _token_tiles(x: Layout) -> rt.Tiles:
    """`rows` tokens, each with a square of `cols` by `cols`."""
    slots = rt.ceil_pow2(x.shape[-2])
    cells = slots * max(slots, 8)  # Ascend pads the last axis to 32 bytes
    tiles = rt.plan_tiles(rt.chip(x.device), rt.Pattern.MAP, cells, streamed=16, fp32_values=16)
    rows = min(64, tiles.rows * tiles.cols // cells) if tiles.unfused else _GPU_CELLS // slots**2
    return tiles._replace(rows=max(1, rows), cols=slots)


class _ForwardPlan(NamedTuple):
    project: Projection
    launch: rt.Launch


@rt.planned
def _plan_forward(
    x: Layout, weight: Layout, bias: Layout, scale: Layout, options: MhcOptions, save: bool
) -> _ForwardPlan:
    check(x, weight, bias, scale, options)
    project, tiles = Projection(x, options), _token_tiles(x)
    launch = rt.Launch(
        mhc_coefficients_kernel,
        x.device,
        tiles,
        programs=tiles.grid(rt.ceil_div(project.n_tokens, tiles.rows)),
        n_tokens=project.n_tokens,
        rms_eps=float(options.rms_eps),
        pre_eps=float(options.pre_eps),
        post_eps=float(options.post_eps),
        sinkhorn_eps=float(options.sinkhorn_eps),
        post_mult=float(options.post_mult),
        N=x.shape[-2],
        M=project.n_logits,
        FEATURES=x.shape[-2] * x.width,
        SPANS=project.n_spans,
        ITERATIONS=options.iterations,
        SLOTS=tiles.cols,
        ROWS=tiles.rows,
    )
    return _ForwardPlan(project, launch)


class _BackwardPlan(NamedTuple):
    launch: rt.Launch
    bias_sum: PartialSum
    scale_sum: PartialSum
    project: ProjectionBackward


@rt.planned
def _plan_backward(
    x: Layout,
    weight: Layout,
    bias: Layout,
    scale: Layout,
    dinput: Layout | None,
    dresidual: Layout | None,
    options: MhcOptions,
    wanted: Wanted,
) -> _BackwardPlan:
    """A launch is for one set of dtypes and Nones, so these are arguments although no tile depends on them."""
    tiles, n_tokens = _token_tiles(x), count_tokens(x)
    n_tiles = rt.ceil_div(n_tokens, tiles.rows)
    launch = rt.Launch(
        mhc_coefficients_backward_kernel,
        x.device,
        tiles,
        programs=tiles.grid(n_tiles),
        n_tokens=n_tokens,
        post_mult=float(options.post_mult),
        N=x.shape[-2],
        M=bias.width,
        GROUPS=options.groups,
        FEATURES=x.shape[-2] * x.width,
        ITERATIONS=options.iterations,
        SLOTS=tiles.cols,
        ROWS=tiles.rows,
    )
    return _BackwardPlan(launch, PartialSum(bias, n_tiles), PartialSum(scale, n_tiles), ProjectionBackward(x, options))


def _empty_result(x: Tensor, options: MhcOptions, save: bool, **_: object) -> Result:
    pre = x.new_empty(x.shape[:-1], dtype=torch.float32)
    tokens, n_streams, has_res = pre.shape[:-1], pre.shape[-1], options.groups > 2
    coefficients = Coefficients(
        pre,
        post=torch.empty_like(pre) if options.groups > 1 else None,
        res=pre.new_empty((*pre.shape, n_streams)) if has_res else None,
    )
    saved = Saved(
        projected=pre.new_empty((*tokens, options.count_logits(n_streams))) if save else None,
        rstd=pre.new_empty(tokens) if save else None,
        divisors=pre.new_empty((2 * options.iterations - 1, *pre.shape)) if save and has_res else None,
    )
    return Result(coefficients, saved)


@rt.op_pass("mhc_coefficients_forward", outputs=_empty_result)
def forward(x: Tensor, parameters: MhcParameters, options: MhcOptions, *, save: bool) -> Result:
    x, (weight, bias, scale) = x.contiguous(), (parameter.contiguous() for parameter in parameters)
    plan = _plan_forward(layout(x), layout(weight), layout(bias), layout(scale), options, save)
    result, sums = _empty_result(x, options, save), plan.project(x, weight)
    plan.launch(sums.products, sums.squares, bias, scale, *result.coefficients, *result.saved)
    return result


def _parameter_grads(parameters: MhcParameters, wanted: Wanted) -> list[Tensor | None]:
    return [empty_grad(parameter, is_wanted) for parameter, is_wanted in zip(parameters, wanted, strict=True)]


def _empty_grads(x: Tensor, parameters: MhcParameters, wanted: Wanted, **_: object) -> Grads:
    return Grads(empty_like(x), *_parameter_grads(parameters, wanted))


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


@rt.op_pass("mhc_coefficients_backward", outputs=_empty_grads)
def backward(
    x: Tensor,
    parameters: MhcParameters,
    result: Result,
    incoming: Incoming,
    options: MhcOptions,
    wanted: Wanted,
    *,
    may_overwrite_residual: bool = False,
) -> Grads:
    """`may_overwrite_residual` lets x's gradient take that one's place. It is not for compiled code."""
    x, (weight, bias, scale) = x.contiguous(), (parameter.contiguous() for parameter in parameters)
    dinput, dresidual = _contiguous(incoming.layer_input), _contiguous(incoming.residual)
    plan = _plan_backward(
        layout(x), layout(weight), layout(bias), layout(scale), layout(dinput), layout(dresidual), options, wanted
    )
    dx = dresidual if may_overwrite_residual and dresidual is not None else empty_like(x)
    grads, n_tokens = Grads(dx, *_parameter_grads(parameters, wanted)), count_tokens(x)

    dproducts, decay = x.new_empty((n_tokens, len(bias))), x.new_empty(n_tokens, dtype=torch.float32)
    bias_parts, scale_parts = plan.bias_sum.parts_for(grads.bias), plan.scale_sum.parts_for(grads.scale)
    dpre, dpost, dres = map(_contiguous, incoming.coefficients)
    res = result.coefficients.res
    plan.launch(dpre, dpost, dres, res, bias, scale, *result.saved, dproducts, decay, bias_parts, scale_parts)
    plan.bias_sum.add_up(bias_parts, grads.bias)
    plan.scale_sum.add_up(scale_parts, grads.scale)
    plan.project(x, weight, StreamGrads(dproducts, decay, result.coefficients.pre, dinput, dresidual), dx, grads.weight)
    return grads
