"""The head and its loss together: forward + backward in wall time, and the memory held beyond the gradients."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_kernels as lk

from .case import EAGER, LIGER, OURS, Case, Result, Settings, contenders, peer, training_step
from .timing import Step, peak_bytes, race, wall_us


def head(s: Settings, shape: tuple[int, ...], vocabulary: int, grad: bool = True) -> tuple[Tensor, Tensor]:
    """Hidden states of that shape, and a weight for them."""
    x, weight = s.randn(*shape, grad=grad), s.randn(vocabulary, shape[-1], grad=grad)
    weight.data *= 0.02
    return x, weight


def bare_matmuls(x: Tensor, weight: Tensor, heads: int = 1) -> Step:
    """The logits of each head, and the two gradients of the first."""
    x, weight = x.detach().flatten(0, -2), weight.detach()
    gradient = x @ weight.T
    return lambda: (*(x @ weight.T for _ in range(heads)), gradient @ weight, gradient.T @ x)


def race_losses(s: Settings, functions: dict[str, Any], inputs: list[Tensor], floor: Step | float | None) -> Result:
    """`floor` is a step to time beside them, or microseconds."""
    steps = {name: training_step(function, inputs) for name, function in functions.items()}
    racers = steps | {"floor": floor} if callable(floor) else steps
    times = race(racers, partial(wall_us, seconds=0.25), s.device, s.rounds)
    peaks = {name: peak_bytes(step, s.device) for name, step in steps.items() if name in times}
    floor_us = times.pop("floor", None) if callable(floor) else floor
    gradients = sum(t.nbytes for t in inputs if t.requires_grad)
    return Result(times, floor_us, {name: peak and peak - gradients for name, peak in peaks.items()})


def _eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy((x @ weight.T).float(), target)


def fused_linear(tokens: int, width: int, vocabulary: int, ignored: float, s: Settings, alone: bool = False) -> Result:
    x, weight = head(s, (tokens, width), vocabulary)
    target = torch.randint(len(weight), (len(x),), device=s.device)
    target[torch.randperm(len(x), device=s.device)[: int(ignored * len(x))]] = -100

    functions: dict[str, Any] = {OURS: lk.liger_fused_linear_cross_entropy}
    if not alone:
        liger, cut = peer("liger_kernel.transformers.functional", s), peer("cut_cross_entropy", s)
        peers = {
            LIGER: liger and liger.liger_fused_linear_cross_entropy,
            "Liger, chunk_mem_const=8": liger and partial(liger.liger_fused_linear_cross_entropy, chunk_mem_const=8),
            "Cut Cross-Entropy": cut and cut.linear_cross_entropy,
        }
        functions = contenders(s, functions[OURS], _eager, **peers)
    return race_losses(s, functions, [x, weight, target], None if alone else bare_matmuls(x[target >= 0], weight))


def weight_gradient_error(tokens: int, width: int, vocabulary: int, s: Settings) -> Result:
    x, weight = head(s, (tokens, width), vocabulary)
    target, double = torch.randint(len(weight), (len(x),), device=s.device), weight.detach().double().requires_grad_()
    for part, labels in zip(x.detach().split(2048), target.split(2048), strict=True):
        (F.cross_entropy(part.double() @ double.T, labels, reduction="sum") / len(x)).backward()
    ours, liger = lk.liger_fused_linear_cross_entropy, peer("liger_kernel.transformers.functional", s)
    functions: dict[str, Any] = {
        OURS: ours,
        "with fp32 sums": partial(ours, accum_dtype=torch.float32),
        "with fp32 sums, 64 MiB chunks": partial(ours, accum_dtype=torch.float32, max_bytes=2**26),
        EAGER: _eager,
        LIGER: liger and liger.liger_fused_linear_cross_entropy,
    }
    exact: Any = double.grad
    gradients = ((name, torch.autograd.grad(f(x, weight, target), weight)[0]) for name, f in functions.items() if f)
    return Result({}, values={name: ((got - exact).norm() / exact.norm()).item() for name, got in gradients})


CASES = [
    Case("loss", "8192 x 4096 x 128256", partial(fused_linear, 8192, 4096, 128256, 0)),
    Case("loss", "8192 x 4096 x 128256, half ignored", partial(fused_linear, 8192, 4096, 128256, 0.5)),
    Case("loss", "8192 x 1024 x 151936", partial(fused_linear, 8192, 1024, 151936, 0)),
    Case("loss", "8192 x 2304 x 256000", partial(fused_linear, 8192, 2304, 256000, 0)),
    Case("loss", "2048 x 4096 x 128256", partial(fused_linear, 2048, 4096, 128256, 0)),
    Case("loss", "81920 x 4096 x 128256", partial(fused_linear, 81920, 4096, 128256, 0, alone=True)),
    Case("accuracy", "16384 x 4096 x 32000", partial(weight_gradient_error, 16384, 4096, 32000)),
    Case("accuracy", "16384 x 1024 x 151936", partial(weight_gradient_error, 16384, 1024, 151936)),
]
