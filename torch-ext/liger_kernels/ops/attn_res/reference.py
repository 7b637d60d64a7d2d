"""Attention residuals in PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32


class AttnResResult(NamedTuple):
    output: Tensor
    shares: Tensor  #: (..., blocks), the softmax
    rstd: Tensor  #: (..., blocks), one over each block's root mean square


class AttnResGrads(NamedTuple):
    V: Tensor
    w_query: Tensor
    w_norm: Tensor


def check(V: rt.TensorLike, w_query: rt.TensorLike, w_norm: rt.TensorLike, eps: float) -> None:
    rt.require(w_query=w_query, w_norm=w_norm)
    rt.check_floats(V=V, w_query=w_query, w_norm=w_norm)
    if len(V.shape) < 2 or 0 in (V.shape[0], V.shape[-1]):
        raise ValueError(f"V must have shape (blocks, ..., width), with neither of the two 0, not {tuple(V.shape)}")
    rt.check_shape(V.shape[-1:], w_query=w_query, w_norm=w_norm)
    rt.check_number("eps", eps, 0)


def reference(V: Tensor, w_query: Tensor, w_norm: Tensor, eps: float) -> AttnResResult:
    values = V.to(at_least_fp32(V.dtype))
    rstd = torch.rsqrt(values.square().mean(-1) + eps)
    shares = (rstd * (values * w_query.to(values.dtype) * w_norm.to(values.dtype)).sum(-1)).softmax(0)
    output = (shares.unsqueeze(-1) * values).sum(0).to(V.dtype)
    return AttnResResult(output, shares.movedim(0, -1), rstd.movedim(0, -1))


def reference_backward(
    V: Tensor, w_query: Tensor, w_norm: Tensor, dy: Tensor, shares: Tensor, rstd: Tensor
) -> AttnResGrads:
    """For a caller without autograd. `V` is (blocks, tokens, width), and the last two are as the forward gave them."""
    wide = at_least_fp32(V.dtype)
    values, query, norm, dy = (tensor.to(wide) for tensor in (V, w_query, w_norm, dy))
    shares, rstd = (tensor.to(wide).t().unsqueeze(-1) for tensor in (shares, rstd))
    dshares, normed = (values * dy).sum(-1, keepdim=True), values * rstd
    dscores = shares * (dshares - (shares * dshares).sum(0))
    dnormed = dscores * query * norm
    dV = shares * dy + rstd * (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True))
    dproduct = (dscores * normed).sum((0, 1))
    return AttnResGrads(dV.to(V.dtype), (dproduct * norm).to(w_query.dtype), (dproduct * query).to(w_norm.dtype))
