"""The mixing of the streams in PyTorch.

`mixing[..., i, o]` is the share of stream i that goes to stream o. Without it, each stream goes to itself.
"""

import torch
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from .._shared.streams import check_streams


def check(x: rt.TensorLike, f_out: rt.TensorLike, h_post: rt.TensorLike, mixing: rt.TensorLike | None) -> None:
    rt.require(f_out=f_out, h_post=h_post)
    rt.check_floats(x=x, f_out=f_out, h_post=h_post, h_res=mixing)
    check_streams(x)
    rt.check_shape((*x.shape[:-2], x.shape[-1]), f_out=f_out)
    rt.check_shape(x.shape[:-1], h_post=h_post)
    rt.check_shape((*x.shape[:-1], x.shape[-2]), h_res=mixing)


def reference(x: Tensor, f_out: Tensor, h_post: Tensor, mixing: Tensor | None, dtype: torch.dtype) -> Tensor:
    wide = at_least_fp32(dtype)
    mixed = x.to(wide)
    if mixing is not None:  # not a matmul, which autocast would narrow
        mixed = (mixing.to(wide).unsqueeze(-1) * mixed.unsqueeze(-2)).sum(-3)
    return (mixed + h_post.to(wide).unsqueeze(-1) * f_out.unsqueeze(-2)).to(dtype)
