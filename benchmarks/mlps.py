"""Whole MLPs at Llama 3 8B's size: forward + backward in wall time, and peak memory."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from liger_kernels import nn

from .case import LIGER, Case, Result, Settings, contenders, peer
from .timing import peak_bytes, race, wall_us

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu_pytorch_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
}


def mlp(name: str, activation: str, tokens: int, s: Settings) -> Result:
    """Beside a tiled MLP, eager is checkpointed whole, so that it too keeps only its input."""
    config = SimpleNamespace(hidden_size=s.size(4096), intermediate_size=s.size(14336), hidden_act=activation)
    x, liger = s.randn(1, tokens, 4096), peer("liger_kernel.transformers", s)
    ours, theirs = (space and getattr(space, name)(config).to(x) for space in (nn, liger))

    def plain(x: Tensor) -> Tensor:
        return ours.down_proj(ACTIVATIONS[activation](ours.gate_proj(x)) * ours.up_proj(x))

    def eager(x: Tensor) -> Tensor:
        return checkpoint(plain, x, use_reentrant=False) if "Tiled" in name else plain(x)

    def step(function: Any) -> Any:
        return torch.autograd.grad(function(x), (x, *(theirs if function is theirs else ours).parameters()), x.detach())

    steps = {who: partial(step, function) for who, function in contenders(s, ours, eager, **{LIGER: theirs}).items()}
    times = race(steps, partial(wall_us, seconds=0.15), s.device, s.rounds)
    return Result(times, None, {who: peak_bytes(steps[who], s.device) for who in times})


CASES = [
    Case("mlp", "LigerMLP, 8192 tokens", partial(mlp, "LigerMLP", "silu", 8192)),
    Case("mlp", "Tiled SwiGLU, 32768 tokens", partial(mlp, "LigerTiledSwiGLUMLP", "silu", 32768)),
    Case("mlp", "Tiled GeGLU, 32768 tokens", partial(mlp, "LigerTiledGEGLUMLP", "gelu_pytorch_tanh", 32768)),
]
