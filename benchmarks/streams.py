"""Hyper-connections and attention residuals: forward + backward in wall time, with the peak memory.

torch.compile takes one to three minutes to compile each case of mHC.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_kernels import nn
from liger_kernels._check.specs.attn_res import eager_attn_res

from .case import LIGER, Case, Result, Settings, contenders, peer, training_step
from .step_ops import LIGER_FUNCTIONS
from .timing import bytes_per_us, peak_bytes, race, wall_us

STREAMS, EPS = 4, 1e-6


@torch.library.custom_op("liger_benchmarks::layer", mutates_args=())
def layer(x: Tensor) -> Tensor:
    """The cheapest layer that, like attention or an MLP, no compiler can fuse with what surrounds it."""
    return x.clone()


layer.register_fake(lambda x: torch.empty_like(x))
layer.register_autograd(lambda _, grad: layer(grad))


def eager_mhc(x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor) -> Tensor:
    """Written for the compiler: the projection is in 16 bits, and the mixing is elementwise, which it can fuse."""
    flat, sizes = x.flatten(-2), [STREAMS, STREAMS, STREAMS**2]
    projected = (flat @ phi.to(x.dtype)) * torch.rsqrt(flat.float().square().mean(-1, keepdim=True) + EPS)
    groups = zip(projected.split(sizes, -1), (alpha_pre, alpha_post, alpha_res), b.split(sizes), strict=True)
    pre, post, res = (group * alpha + bias for group, alpha, bias in groups)
    res = res.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + EPS
    for step in range(39):
        res = res / (res.sum(-1 if step % 2 else -2, keepdim=True) + EPS)
    output = layer((pre.sigmoid().unsqueeze(-1) * x).sum(-2).to(x.dtype))
    mixed = (res.unsqueeze(-1) * x.unsqueeze(-3)).sum(-2)
    return (mixed + 2 * post.sigmoid().unsqueeze(-1) * output.unsqueeze(-2)).to(x.dtype)


def mhc_of(functions: Any) -> Any:
    return functions and (lambda x, *parameters: functions.liger_mhc_forward(x, layer, *parameters))


def mhc_inputs(s: Settings, phi_dtype: torch.dtype) -> list[Tensor]:
    x, n_logits = s.randn(8192, STREAMS, 4096), STREAMS * (STREAMS + 2)
    phi = 0.02 * torch.randn(STREAMS * x.shape[-1], n_logits, dtype=phi_dtype, device=s.device)
    small = torch.zeros(n_logits, device=s.device), *torch.ones(3, device=s.device).unbind()
    return [x, *(tensor.clone().requires_grad_() for tensor in (phi, *small))]


def _race(s: Settings, functions: dict[str, Any], inputs: Sequence[Tensor], least_bytes: float) -> Result:
    steps = {name: training_step(function, inputs) for name, function in functions.items()}
    times = race(steps, wall_us, s.device, s.rounds)
    peaks = {name: peak_bytes(steps[name], s.device) for name in times}
    return Result(times, least_bytes / bytes_per_us(s.device, wall_us), peaks)


def mhc(phi_dtype: torch.dtype, s: Settings) -> Result:
    """The floor moves the streams eight times and one stream nine times, four of them in the layer.

    Forward they are read before the layer, and read and written after it. Backward, both they and their gradient are
    read on either side of it, and the new gradient is written.
    """
    inputs = mhc_inputs(s, phi_dtype)
    functions = contenders(s, mhc_of(nn), eager_mhc, **{LIGER: mhc_of(peer(LIGER_FUNCTIONS, s))})
    return _race(s, functions, inputs, (8 + 9 / STREAMS) * inputs[0].nbytes)


def attn_res(s: Settings) -> Result:
    V, liger = s.randn(8, 8192, 4096), peer(LIGER_FUNCTIONS, s)
    inputs = [V, (0.02 * s.randn(4096, grad=False)).requires_grad_(), s.randn(4096)]
    functions = contenders(s, nn.liger_attn_res, eager_attn_res, **{LIGER: liger and liger.liger_attn_res})
    return _race(s, functions, inputs, (3 + 2 / len(V)) * V.nbytes)


CASES = [
    Case("streams", "mHC, 8192 tokens x 4 x 4096", partial(mhc, torch.bfloat16)),
    Case("streams", "mHC, the same with phi in fp32", partial(mhc, torch.float32)),
    Case("streams", "Attention residuals, 8 blocks of 8192 x 4096", attn_res),
]
