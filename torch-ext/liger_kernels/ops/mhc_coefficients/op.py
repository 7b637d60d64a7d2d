"""mHC's coefficients as a differentiable function: alone, or as the first half of a whole hyper-connection."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from ..mhc_post.op import mix_streams
from ..mhc_pre import passes as weighted_sum
from ..mhc_pre.op import liger_mhc_pre
from .passes import Incoming, Result, Saved, Wanted, backward, forward
from .reference import Coefficients, MhcOptions, MhcParameters, check, reference


class _State(NamedTuple):
    options: MhcOptions
    wanted: Wanted
    owns_residual_grad: bool


class _Coefficients(torch.autograd.Function):
    """Gives the three coefficients, and with `connect` also the layer's input and the streams again.

    The streams have three gradients: through the coefficients, the layer's input and their mixing. Where the mixing
    reads them from this node, all three arrive here, and one pass adds them up.
    """

    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        options: MhcOptions,
        connect: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor | None, ...]:
        result = forward(x, MhcParameters(weight, bias, scale), options, save=True)
        pre, post, res = result.coefficients
        ctx.save_for_backward(x, weight, bias, scale, pre, res, *result.saved)
        wanted = Wanted(weight.requires_grad, bias.requires_grad, scale.requires_grad)
        # A mixing's backward makes a new tensor, which only this node gets. Without one, it passes the caller's on.
        ctx.state = _State(options, wanted, owns_residual_grad=res is not None and not is_dynamo_compiling())
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        if not connect:
            return pre, post, res, None, None
        return pre, post, res, weighted_sum.forward(x, pre), x.view_as(x) if post is not None else None

    @staticmethod
    def backward(
        ctx: rt.Context[_State],
        dpre: Tensor | None,
        dpost: Tensor | None,
        dres: Tensor | None,
        dinput: Tensor | None,
        dresidual: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        rt.first_order_only("mhc_coeffs")
        x, weight, bias, scale, pre, res, *saved = ctx.saved_tensors
        options, wanted, owns_residual_grad = ctx.state
        if dinput is not None:
            through_input = weighted_sum.backward(x, pre, dinput, x_grad=False).h_pre
            dpre = through_input if dpre is None else dpre + through_input
        dcoefficients = Coefficients(
            pre=torch.zeros_like(pre) if dpre is None else dpre,
            post=torch.zeros_like(pre) if dpost is None and options.groups > 1 else dpost,
            res=torch.zeros_like(res) if dres is None and options.groups > 2 else dres,
        )
        grads = backward(
            x,
            MhcParameters(weight, bias, scale),
            Result(Coefficients(pre, None, res), Saved(*saved)),
            Incoming(dcoefficients, dinput, dresidual),
            options,
            wanted,
            may_overwrite_residual=owns_residual_grad,
        )
        return None, None, grads.x, grads.weight, grads.bias, grads.scale


def mhc_coefficients(x: Tensor, parameters: MhcParameters, options: MhcOptions) -> Coefficients:
    """For streams of shape (..., streams, width)."""
    route = rt.route(x, *parameters)
    if route == rt.REFERENCE or x.numel() == 0:
        check(x, *parameters, options)
        return reference(x, parameters, options)
    if route == rt.DIRECT:
        return forward(x, parameters, options, save=False).coefficients
    pre, post, res, _, _ = rt.apply(_Coefficients, options, False, x, *parameters)
    return Coefficients(pre, post, res)


class Connection(NamedTuple):
    """A hyper-connection while its layer runs."""

    coefficients: Coefficients
    streams: Tensor  #: for `close` alone, since their gradient is overwritten

    def close(self, layer_output: Tensor, dtype: torch.dtype, *, rows_are_sources: bool) -> Tensor:
        """The new streams. `res[..., i, j]` goes from stream i to stream j if `rows_are_sources`, else from j to i."""
        _, post, res = self.coefficients
        assert post is not None
        mixing = res if res is None or rows_are_sources else res.mT.contiguous()
        return mix_streams(self.streams, layer_output, post, mixing, dtype)


def open_connection(x: Tensor, parameters: MhcParameters, options: MhcOptions) -> tuple[Tensor, Connection]:
    """The layer's input, and what makes the new streams from the layer's output."""
    if rt.route(x, *parameters) != rt.AUTOGRAD or x.numel() == 0:
        coefficients = mhc_coefficients(x, parameters, options)
        return liger_mhc_pre(x, coefficients.pre), Connection(coefficients, x)
    pre, post, res, layer_input, streams = rt.apply(_Coefficients, options, True, x.contiguous(), *parameters)
    return layer_input, Connection(Coefficients(pre, post, res), x if streams is None else streams)
