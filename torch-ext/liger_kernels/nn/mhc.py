"""Manifold-constrained hyper-connections (mHC, arXiv:2512.24880), with Liger-Kernel's names.

`x` holds each token's residual streams, with shape (..., streams, width). For N streams, `phi` has shape
(N x width, N x N + 2 x N), `b` has one element for each of its columns, and each `alpha` has one in all.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _runtime as rt
from ..ops.mhc_coefficients.op import mhc_coefficients, open_connection
from ..ops.mhc_coefficients.reference import Coefficients, MhcOptions, MhcParameters
from ..ops.mhc_post.op import liger_mhc_post_res
from ..ops.mhc_pre.op import liger_mhc_pre

__all__ = [
    "LigerMHC",
    "LigerMHCCoeffsFunction",
    "LigerMHCPostResFunction",
    "LigerMHCPreFunction",
    "liger_mhc_apply",
    "liger_mhc_coeffs",
    "liger_mhc_forward",
    "liger_mhc_post_res",
    "liger_mhc_pre",
]
#: `h_pre`, `h_post` and `h_res`
Triple = tuple[Tensor, Tensor, Tensor]


def _options(tmax: int, rms_eps: float, pre_eps: float, sinkhorn_eps: float, post_mult: float) -> MhcOptions:
    rt.check_count("tmax", tmax)
    rt.check_number("rms_eps", rms_eps, 0)
    rt.check_number("pre_eps", pre_eps)
    rt.check_number("sinkhorn_eps", sinkhorn_eps, 0)
    rt.check_number("post_mult", post_mult)
    return MhcOptions(
        iterations=tmax,
        rms_eps=rms_eps,
        pre_eps=pre_eps,
        sinkhorn_eps=sinkhorn_eps,
        post_mult=post_mult,
        features_first=True,
    )


def _check_dtype(x: Tensor, allow_fp32: bool) -> None:
    rt.check_floats(x=x)
    if x.dtype.itemsize > 2 and not allow_fp32:
        raise TypeError(f"x must be bfloat16 or float16 unless allow_fp32 is set, not {x.dtype}")


def _parameters(x: Tensor, phi: Tensor, b: Tensor, **alphas: Tensor) -> MhcParameters:
    rt.require(phi=phi, b=b)
    for name, alpha in alphas.items():
        if not isinstance(alpha, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(alpha).__name__}")
        if alpha.numel() != 1 or alpha.device != x.device:
            raise ValueError(f"{name} must have one element, on {x.device}, not {alpha.numel()} on {alpha.device}")
    scalars = [alpha.reshape(()) if alpha.dim() else alpha for alpha in alphas.values()]
    return MhcParameters(phi, b, torch.stack(scalars))


def _as_triple(coefficients: Coefficients) -> Triple:
    pre, post, res = coefficients
    assert post is not None and res is not None
    return pre, post, res


def liger_mhc_coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> Triple:
    """`h_pre` and `h_post`, of shape (..., streams), and `h_res` after `tmax` Sinkhorn iterations, in fp32."""
    _check_dtype(x, allow_fp32)
    parameters = _parameters(x, phi, b, alpha_pre=alpha_pre, alpha_post=alpha_post, alpha_res=alpha_res)
    return _as_triple(mhc_coefficients(x, parameters, _options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)))


def liger_mhc_apply(
    x: Tensor, f_out: Tensor, h_pre: Tensor, h_post: Tensor, h_res: Tensor, *, return_x_in: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`liger_mhc_post_res`, and with `return_x_in` also `liger_mhc_pre`."""
    output = liger_mhc_post_res(x, f_out, h_post, h_res)
    return (output, liger_mhc_pre(x, h_pre)) if return_x_in else output


def _input_dtype(layer: Callable[[Tensor], Tensor], default: torch.dtype) -> torch.dtype:
    """That of its first parameter, passing over quantised ones."""
    for parameter in layer.parameters() if hasattr(layer, "parameters") else ():
        if parameter.dtype in rt.FLOATS:
            return parameter.dtype
    return default


def liger_mhc_forward(
    x: Tensor,
    layer: Callable[[Tensor], Tensor],
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    return_coeffs: bool = False,
) -> Tensor | tuple[Tensor, Triple]:
    """The streams after `layer`, which gets their weighted sum in the dtype of its parameters.

    This is faster than the three steps called one by one, since a single pass adds up the streams' three gradients.
    """
    _check_dtype(x, allow_fp32)
    parameters = _parameters(x, phi, b, alpha_pre=alpha_pre, alpha_post=alpha_post, alpha_res=alpha_res)
    x_in, connection = open_connection(x, parameters, _options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult))
    f_out = layer(x_in.to(_input_dtype(layer, x.dtype)))
    if not isinstance(f_out, Tensor):
        raise TypeError(f"layer must return a tensor, not {type(f_out).__name__}")
    output = connection.close(f_out, x.dtype, rows_are_sources=False)
    return (output, _as_triple(connection.coefficients)) if return_coeffs else output


class LigerMHC(nn.Module):
    """`layer`, which maps (..., c) to (..., c), between `hc` residual streams. It maps (..., hc, c) to the same."""

    def __init__(
        self,
        layer: nn.Module,
        *,
        hc: int,
        c: int,
        tmax: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        phi_dtype: torch.dtype = torch.float16,
        allow_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.layer, self.hc, self.c = layer, rt.check_count("hc", hc), rt.check_count("c", c)
        n_logits = _options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult).count_logits(hc)
        self.tmax, self.rms_eps, self.pre_eps, self.sinkhorn_eps = tmax, rms_eps, pre_eps, sinkhorn_eps
        self.post_mult, self.allow_fp32 = post_mult, allow_fp32

        device = next((parameter.device for parameter in layer.parameters()), None)
        self.phi = nn.Parameter(0.02 * torch.randn(hc * c, n_logits, dtype=phi_dtype, device=device))
        self.b = nn.Parameter(torch.zeros(n_logits, dtype=torch.float32, device=device))
        self.alpha_pre = nn.Parameter(self.b.new_ones(()))
        self.alpha_post = nn.Parameter(self.b.new_ones(()))
        self.alpha_res = nn.Parameter(self.b.new_ones(()))

    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[-2:]) != (self.hc, self.c):
            raise ValueError(f"x must have shape (..., {self.hc}, {self.c}), not {tuple(x.shape)}")
        output = liger_mhc_forward(
            x,
            self.layer,
            self.phi,
            self.b,
            self.alpha_pre,
            self.alpha_post,
            self.alpha_res,
            allow_fp32=self.allow_fp32,
            tmax=self.tmax,
            rms_eps=self.rms_eps,
            pre_eps=self.pre_eps,
            sinkhorn_eps=self.sinkhorn_eps,
            post_mult=self.post_mult,
        )
        assert isinstance(output, Tensor)
        return output

    def extra_repr(self) -> str:
        return f"hc={self.hc}, c={self.c}, tmax={self.tmax}"


class LigerMHCCoeffsFunction:
    @staticmethod
    def apply(
        x: Tensor,
        phi: Tensor,
        b: Tensor,
        alpha_pre: Tensor,
        alpha_post: Tensor,
        alpha_res: Tensor,
        allow_fp32: bool,
        tmax: int,
        rms_eps: float,
        pre_eps: float,
        sinkhorn_eps: float,
        post_mult: float,
    ) -> Triple:
        return liger_mhc_coeffs(
            x,
            phi,
            b,
            alpha_pre,
            alpha_post,
            alpha_res,
            allow_fp32=allow_fp32,
            tmax=tmax,
            rms_eps=rms_eps,
            pre_eps=pre_eps,
            sinkhorn_eps=sinkhorn_eps,
            post_mult=post_mult,
        )


class LigerMHCPreFunction:
    @staticmethod
    def apply(x: Tensor, h_pre: Tensor) -> Tensor:
        return liger_mhc_pre(x, h_pre)


class LigerMHCPostResFunction:
    @staticmethod
    def apply(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
        return liger_mhc_post_res(x, f_out, h_post, h_res)
