"""Manifold-constrained hyper-connections: Liger's three steps, the whole, and the forms that models have."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.mhc import liger_mhc_coeffs, liger_mhc_forward, liger_mhc_post_res, liger_mhc_pre
from ...ops.mhc_coefficients.op import open_connection
from ...ops.mhc_coefficients.reference import MhcOptions, MhcParameters
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep, wide

STREAMS, EPS, ITERATIONS = 4, 1e-6, 20
_GATES = 2 * STREAMS
_LOGITS = _GATES + STREAMS**2
_WIDTHS = Sweep("hidden", (4096, 577))
_MODEL_WIDTH = Sweep("hidden", (4096,))


def _inputs(new: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """A lone scalar's gradient may cancel to less than its rounding, so the biases and the scales are one tensor."""
    features = STREAMS * new.hidden
    return new.rows(STREAMS, new.hidden), new(features, _LOGITS, scale=features**-0.5), new(_LOGITS + 3)


def _apart(joined: Tensor) -> tuple[Tensor, ...]:
    return joined[:-3], *joined[-3:].unbind()


def eager_coefficients(x: Tensor, phi: Tensor, b: Tensor, *alphas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, flat = x.shape[-2], wide(x).flatten(-2)
    projected = F.rms_norm(flat, flat.shape[-1:], eps=EPS) @ phi.to(flat.dtype)
    groups = zip(projected.split([n, n, n * n], -1), alphas, b.split([n, n, n * n]), strict=True)
    pre, post, res = (group * alpha + bias for group, alpha, bias in groups)
    res = res.unflatten(-1, (n, n)).softmax(-1) + EPS
    for step in range(2 * ITERATIONS - 1):
        res = res / (res.sum(-1 if step % 2 else -2, keepdim=True) + EPS)
    return pre.sigmoid(), 2 * post.sigmoid(), res


def eager_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    return (h_pre.unsqueeze(-1) * wide(x)).sum(-2).to(x.dtype)


def eager_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    return h_post.to(x.dtype).unsqueeze(-1) * f_out.unsqueeze(-2) + h_res.to(x.dtype) @ x


def _forward(x: Tensor, phi: Tensor, joined: Tensor) -> Tensor:
    output = liger_mhc_forward(x, torch.sin, phi, *_apart(joined), allow_fp32=True)
    assert isinstance(output, Tensor)
    return output


def _eager_forward(x: Tensor, phi: Tensor, joined: Tensor) -> Tensor:
    pre, post, res = eager_coefficients(x, phi, *_apart(joined))
    return eager_post_res(x, eager_pre(x, pre).sin(), post, res)


def _gates_inputs(new: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    features = STREAMS * new.hidden
    return new.rows(STREAMS, new.hidden), new(_GATES, features, scale=features**-0.5), new(_GATES + 2)


def _without_mixing(x: Tensor, weight: Tensor, joined: Tensor) -> Tensor:
    parameters = MhcParameters(weight, joined[:-2], joined[-2:])
    layer_input, connection = open_connection(x, parameters, MhcOptions(groups=2))
    return connection.close(layer_input.sin(), x.dtype, rows_are_sources=True)


def _eager_without_mixing(x: Tensor, weight: Tensor, joined: Tensor) -> Tensor:
    flat = wide(x).flatten(-2)
    projected = F.linear(F.rms_norm(flat, flat.shape[-1:], eps=EPS), wide(weight)).unflatten(-1, (2, STREAMS))
    pre, post = (projected * joined[-2:, None] + joined[:-2].view(2, STREAMS)).sigmoid().unbind(-2)
    return x + (2 * post).to(x.dtype).unsqueeze(-1) * eager_pre(x, pre).sin().unsqueeze(-2)


_spec = partial(OpSpec, sweep=_WIDTHS, benchmarks=())
SPECS = [
    _spec(
        "liger_mhc_coeffs",
        inputs=_inputs,
        ours=lambda x, phi, joined: liger_mhc_coeffs(x, phi, *_apart(joined), allow_fp32=True),
        eager=lambda x, phi, joined: eager_coefficients(x, phi, *_apart(joined)),
        sweep=_MODEL_WIDTH,
    ),
    _spec(
        "liger_mhc_pre",
        inputs=lambda new: (new.rows(STREAMS, new.hidden), new.rows(STREAMS)),
        ours=liger_mhc_pre,
        eager=eager_pre,
    ),
    _spec(
        "liger_mhc_post_res",
        inputs=lambda new: (
            new.rows(STREAMS, new.hidden),
            new.rows(new.hidden),
            new.rows(STREAMS),
            new.rows(STREAMS, STREAMS),
        ),
        ours=liger_mhc_post_res,
        eager=eager_post_res,
    ),
    _spec(
        "liger_mhc_forward",
        inputs=_inputs,
        ours=_forward,
        eager=_eager_forward,
    ),
    _spec(
        "patch[hyper-connection without mixing]",
        inputs=_gates_inputs,
        ours=_without_mixing,
        eager=_eager_without_mixing,
        sweep=_MODEL_WIDTH,
    ),
]
