"""A layer of routed experts: forward + backward in wall time, and peak memory.

Liger tunes some 300 configurations in its first call, which takes minutes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels import nn
from liger_kernels.fused.grouped_linear import GroupedLinear
from liger_kernels.fused.routed_experts import Experts, Routing, routed_experts
from liger_kernels.ops.expert_gate.reference import Gate
from liger_kernels.ops.grouped_matmul.reference import reference

from .case import LIGER, Case, Result, Settings, contenders, peer, training_step
from .timing import peak_bytes, race, wall_us

TOKENS = 8192


class Shape(NamedTuple):
    experts: int
    choices: int
    hidden: int
    inner: int


QWEN3, GPT_OSS = Shape(128, 8, 2048, 768), Shape(32, 4, 2880, 2880)


def _routing(shape: Shape, s: Settings) -> tuple[Tensor, Tensor]:
    scores, choices = s.randn(TOKENS, shape.experts, dtype=torch.float32, grad=False).topk(s.size(shape.choices))
    return choices.int(), scores.softmax(-1).bfloat16().requires_grad_()


def _weight(s: Settings, *shape: int) -> Tensor:
    return s.randn(*shape, grad=False).mul_(0.02).requires_grad_()


def _in_pytorch(x: Tensor, choices: Tensor, shares: Tensor, n_experts: int, layers: Callable[..., Tensor]) -> Tensor:
    """As transformers' `grouped_mm` experts do it. `layers` takes a grouped matmul, the rows and their experts."""
    is_native = x.is_cuda and hasattr(F, "grouped_mm")
    experts, order = choices.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(n_experts, device=x.device).int(), right=True, out_int32=True)
    times = partial(F.grouped_mm, offs=ends) if is_native else partial(reference, ends=ends)
    rows = layers(times, x[order // choices.shape[1]], experts)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(*choices.shape, -1) * shares[..., None]).sum(1)


def swiglu_inputs(shape: Shape, s: Settings) -> tuple[Tensor, ...]:
    down = _weight(s, shape.experts, shape.hidden, shape.inner)
    gate_up = torch.cat([_weight(s, shape.experts, shape.inner, shape.hidden) for _ in range(2)], 1)
    return s.randn(TOKENS, shape.hidden), gate_up, down, *_routing(shape, s)


def swiglu_eager(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    def layers(times: Callable[..., Tensor], rows: Tensor, experts: Tensor) -> Tensor:
        gate, up = times(rows, gate_up.mT).chunk(2, -1)
        return times(F.silu(gate) * up, down.mT)

    return _in_pytorch(x, choices, shares, len(down), layers)


def gpt_oss_inputs(shape: Shape, s: Settings) -> tuple[Tensor, ...]:
    up = torch.cat([_weight(s, shape.experts, shape.hidden, shape.inner) for _ in range(2)], 2)
    up_bias = torch.cat([_weight(s, shape.experts, shape.inner) for _ in range(2)], 1)
    down, down_bias = _weight(s, shape.experts, shape.inner, shape.hidden), _weight(s, shape.experts, shape.hidden)
    return s.randn(TOKENS, shape.hidden), *_routing(shape, s), up, up_bias, down, down_bias


def gpt_oss(x: Tensor, choices: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
    up, up_bias, down, down_bias = weights
    gate = Gate("quick_gelu", "interleaved", limit=7.0, up_offset=1.0)
    experts = Experts(GroupedLinear(up), GroupedLinear(down), gate, up_bias, down_bias)
    return routed_experts(x, experts, Routing(choices, shares, all_local=True))


def gpt_oss_eager(x: Tensor, choices: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
    up, up_bias, down, down_bias = weights

    def layers(times: Callable[..., Tensor], rows: Tensor, experts: Tensor) -> Tensor:
        both = times(rows, up) + up_bias[experts]
        gate, linear = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return times(gate * torch.sigmoid(1.702 * gate) * (linear + 1), down) + down_bias[experts]

    return _in_pytorch(x, choices, shares, len(down), layers)


def _raced(functions: dict[str, Callable[..., Tensor]], inputs: tuple[Tensor, ...], s: Settings) -> Result:
    steps = {who: training_step(function, inputs) for who, function in functions.items()}
    times = race(steps, partial(wall_us, seconds=0.1), s.device, s.rounds)
    return Result(times, None, {who: peak_bytes(steps[who], s.device) for who in times})


def fused_moe(s: Settings) -> Result:
    liger = peer("liger_kernel.ops.fused_moe", s)
    peers = {LIGER: liger and liger.LigerFusedMoEFunction.apply}
    return _raced(contenders(s, nn.LigerFusedMoEFunction.apply, swiglu_eager, **peers), swiglu_inputs(QWEN3, s), s)


def with_biases_and_clamps(s: Settings) -> Result:
    """Liger's function has neither."""
    return _raced(contenders(s, gpt_oss, gpt_oss_eager), gpt_oss_inputs(GPT_OSS, s), s)


CASES = [
    Case("mlp", "Fused MoE of Qwen3-30B-A3B, 8192 tokens", fused_moe),
    Case("mlp", "Fused MoE of gpt-oss-20b, 8192 tokens", with_biases_and_clamps),
]
