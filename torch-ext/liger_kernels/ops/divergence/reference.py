"""The divergences in PyTorch. A row whose int32 label is negative counts for nothing.

kind     each term                                                          x and y are
kl       p log(max(p, eps) / q)                                             log q and p
forward  p log(p / q), and "reverse" is q log(q / p)                        log q and log p
jsd      beta p log(p / m) + (1 - beta) q log(q / m), m = q + beta (p - q)  log q and log p
tvd      |q - p| / 2                                                        q and p
cosine   beta (1 - cos(x, y)), one for the row
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._shared.outputs import at_least_fp32

Kind = Literal["kl", "forward", "reverse", "jsd", "tvd", "cosine"]


class DivergenceOptions(NamedTuple):
    kind: Kind
    beta: float = 0.0
    eps: float = 0.0
    scale: float = 1.0  #: of logits, where these stand in the place of log-probabilities
    hard_loss: bool = False  #: for logits: whether the labels' cross entropy follows the divergence


def _times(probability: Tensor, log_ratio: Tensor) -> Tensor:
    return probability * log_ratio.where((probability != 0) | log_ratio.isfinite(), 0)


def terms(x: Tensor, y: Tensor, options: DivergenceOptions) -> Tensor:
    kind, beta = options.kind, options.beta
    if kind == "cosine":
        return beta * (1 - F.cosine_similarity(x, y, 1, options.eps)[:, None])
    if kind == "tvd":
        return 0.5 * (x - y).abs()
    if kind == "kl":
        return _times(y, y.where(y < 0, y.clamp(min=options.eps)).log() - x)
    if kind == "jsd":
        x, y = x.clamp(min=-1e4), y.clamp(min=-1e4)
        top = torch.maximum(x, y).detach()
        mixed = (beta * (y - top).exp() + (1 - beta) * (x - top).exp()).log()
        return beta * y.exp() * (y - top - mixed) + (1 - beta) * x.exp() * (x - top - mixed)
    return _times(y.exp(), y - x) if kind == "forward" else _times(x.exp(), x - y)


def reference(x: Tensor, y: Tensor, labels: Tensor, options: DivergenceOptions) -> Tensor:
    wide, live = at_least_fp32(torch.promote_types(x.dtype, y.dtype)), labels[:, None] >= 0
    return terms(x.to(wide).where(live, 0), y.to(wide).where(live, 0), options)
