"""mHC's coefficients in PyTorch.

A token's N streams are flattened, RMS-normalised and projected to logits, which fall into up to three groups. Each
group has a scale, and each logit a bias:

- `pre`: N sigmoids, the streams' shares in the layer's input;
- `post`: N sigmoids, the share of the layer's result that each stream gets;
- `res`: an N x N matrix, which Sinkhorn's iteration makes doubly stochastic.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from .._shared.streams import check_streams
from ..norm.reference import rms_normalized


class MhcOptions(NamedTuple):
    groups: int = 3  #: 1 for `pre` alone, 2 for `pre` and `post`
    iterations: int = 20
    rms_eps: float = 1e-6
    pre_eps: float = 0.0
    post_eps: float = 0.0
    sinkhorn_eps: float = 1e-6
    post_mult: float = 2.0
    features_first: bool = False  #: whether the weight is (features, logits), and not as a linear layer's

    def count_logits(self, n_streams: int) -> int:
        return min(self.groups, 2) * n_streams + (n_streams * n_streams if self.groups == 3 else 0)


class MhcParameters(NamedTuple):
    weight: Tensor
    bias: Tensor
    scale: Tensor


class Coefficients(NamedTuple):
    """In fp32 or wider. The same record holds their gradients."""

    pre: Tensor
    post: Tensor | None
    res: Tensor | None


def check(
    x: rt.TensorLike, weight: rt.TensorLike, bias: rt.TensorLike, scale: rt.TensorLike, options: MhcOptions
) -> None:
    """The errors have Liger's names for the arguments."""
    rt.require(phi=weight, b=bias, alpha=scale)
    rt.check_floats(x=x, phi=weight, b=bias, alpha=scale)
    check_streams(x)
    n_logits, n_features = options.count_logits(x.shape[-2]), x.shape[-2] * x.shape[-1]
    rt.check_shape((n_features, n_logits) if options.features_first else (n_logits, n_features), phi=weight)
    rt.check_shape((n_logits,), b=bias)
    rt.check_shape((options.groups,), alpha=scale)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """The softmax is the first iteration's normalisation of the rows."""
    matrix = logits.softmax(-1) + eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def reference(x: Tensor, parameters: MhcParameters, options: MhcOptions) -> Coefficients:
    n, wide = x.shape[-2], at_least_fp32(x.dtype)
    weight, bias, scale = (parameter.to(wide) for parameter in parameters)
    normed = rms_normalized(x.flatten(-2).to(wide), options.rms_eps)
    with torch.autocast(x.device.type, enabled=False) if rt.autocast_dtype(x.device) else nullcontext():
        projected = normed @ (weight if options.features_first else weight.mT)

    def logits(group: int, count: int) -> Tensor:
        return projected.narrow(-1, group * n, count) * scale[group] + bias.narrow(0, group * n, count)

    pre, post, res = torch.sigmoid(logits(0, n)) + options.pre_eps, None, None
    if options.groups > 1:
        post = options.post_mult * torch.sigmoid(logits(1, n)) + options.post_eps
    if options.groups > 2:
        res = _sinkhorn(logits(2, n * n).unflatten(-1, (n, n)), options.iterations, options.sinkhorn_eps)
    return Coefficients(pre, post, res)
