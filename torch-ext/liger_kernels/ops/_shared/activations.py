"""The activations by name, in PyTorch and inside a kernel."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from ..._runtime import jit, tl

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: F.relu(x).square(),
}


@jit
def activate(x, KIND: tl.constexpr):
    """An activation and its derivative. The compiler drops the one that is not used."""
    if KIND == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        y, slope = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "relu2":
        kept = tl.where(x < 0.0, 0.0, x)  # unlike a maximum, this passes NaN on
        y, slope = kept * kept, 2.0 * kept
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
        slope = y * (1.0 - y)
    else:  # x * sigmoid(u). Triton has no tanh on every backend, and 1 + tanh(v) = 2 * sigmoid(2 * v).
        if KIND == "gelu_tanh":
            u = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            du = 1.5957691216057308 + 0.21406444881780073 * x * x
        elif KIND == "quick_gelu":
            u, du = 1.702 * x, 1.702
        else:
            u, du = x, 1.0
        s = tl.sigmoid(u)
        y = x * s
        slope = s + y * (1.0 - s) * du
    return y, slope


@jit
def activate_clamped(x, KIND: tl.constexpr, LIMIT: tl.constexpr):
    """`activate` of a gate that is clamped from above, unless LIMIT is None. A NaN passes, as in torch."""
    if LIMIT is None:
        y, slope = activate(x, KIND)
    else:
        y, slope = activate(tl.where(x > LIMIT, LIMIT, x), KIND)
        slope = tl.where(x > LIMIT, 0.0, slope)
    return y, slope


@jit
def clamp_both_ways(x, LIMIT: tl.constexpr):
    """x within LIMIT of zero, and the derivative. None is no limit."""
    if LIMIT is None:
        y, slope = x, 1.0
    else:
        y, slope = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x)), tl.where(tl.abs(x) > LIMIT, 0.0, 1.0)
    return y, slope


@jit
def tanh_and_slope(u):
    """tanh, which Triton lacks on some backends. The exponential form cancels near 0, where the series serves."""
    u2, e = u * u, tl.exp2(tl.abs(u) * -2.8853900817779268)
    series, r = u + u * u2 * (-1 / 3 + u2 * (2 / 15 + u2 * (-17 / 315 + u2 * (62 / 2835)))), 1.0 / (1.0 + e)
    return tl.where(u2 < 0.1, series, tl.where(u < 0.0, e - 1.0, 1.0 - e) * r), 4.0 * e * r * r
