"""Attention residuals."""

import torch.nn.functional as F
from torch import Tensor

from ...ops.attn_res.op import liger_attn_res
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep, wide
from .norms import EPS


def _inputs(new: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return new(5, new.batch, new.tokens, new.hidden), new(new.hidden, scale=new.hidden**-0.5), new(new.hidden)


def eager_attn_res(V: Tensor, w_query: Tensor, w_norm: Tensor) -> Tensor:
    keys = F.rms_norm(wide(V), V.shape[-1:], eps=EPS) * w_norm
    shares = (keys * w_query).sum(-1, keepdim=True).softmax(0)
    return (shares * V).sum(0).to(V.dtype)


SPECS = [
    OpSpec("liger_attn_res", _inputs, liger_attn_res, eager_attn_res, Sweep("hidden", (4096, 128)), benchmarks=()),
]
