"""Routed experts: Liger's function, and gpt-oss's experts with LoRA on a rank that has only some of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...fused.grouped_linear import GroupedLinear
from ...fused.routed_experts import Experts, Routing, routed_experts
from ...nn.moe import LigerFusedMoEFunction
from ...ops.expert_gate.reference import Gate
from ..inputs import Inputs
from ..op_spec import OpSpec, Sweep

EXPERTS, CHOICES, RANK = 4, 2, 4
#: The clamps are computed, but not reached: across one, a rounding error would change a gradient by its whole size.
_GPT_OSS = Gate("quick_gelu", "interleaved", limit=7.0, up_offset=1.0)


def _choices(new: Inputs, among: int) -> Tensor:
    """No token chooses expert 0."""
    return 1 + torch.rand(new.batch * new.tokens, among - 1).topk(CHOICES).indices.to(new.device)


def _inner_width(new: Inputs) -> int:
    return new.intermediate // 8 + 8


def _by_shares(outputs: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """From every expert's output for every token."""
    is_chosen = choices == torch.arange(EXPERTS, device=choices.device)[:, None, None]
    return (outputs * (is_chosen * shares).sum(-1, keepdim=True)).sum(0)


def _liger_inputs(new: Inputs) -> tuple[Tensor, ...]:
    choices, inner = _choices(new, EXPERTS), _inner_width(new)
    gate_up = new(EXPERTS, 2 * inner, new.hidden, scale=new.hidden**-0.5)
    down = new(EXPERTS, new.hidden, inner, scale=inner**-0.5)
    return new(len(choices), new.hidden), gate_up, down, choices, new(*choices.shape)


def _liger_eager(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    return _by_shares((F.silu(gate) * up) @ down.mT, choices, shares)


def _gpt_oss_inputs(new: Inputs) -> tuple[Tensor, ...]:
    """The number after the last is another rank's expert."""
    choices, inner, small = _choices(new, EXPERTS + 1), _inner_width(new), new.hidden**-0.5 / 2
    up = new(EXPERTS, new.hidden, 2 * inner, scale=small), new(EXPERTS, 2 * inner, scale=0.5)
    adapter = new(EXPERTS, new.hidden, RANK, scale=small), new(EXPERTS, RANK, 2 * inner, scale=0.2)
    down = new(EXPERTS, inner, new.hidden, scale=inner**-0.5), new(EXPERTS, new.hidden)
    return new(len(choices), new.hidden), choices, new(*choices.shape), *up, *adapter, *down


def _gpt_oss(x: Tensor, choices: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
    up, up_bias, a, b, down, down_bias = weights
    experts = Experts(GroupedLinear(up, a, b), GroupedLinear(down), _GPT_OSS, up_bias, down_bias)
    return routed_experts(x, experts, Routing(choices, shares))


def _gpt_oss_eager(x: Tensor, choices: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
    up, up_bias, a, b, down, down_bias = weights
    both = x @ up + x @ a @ b + up_bias[:, None]
    gate, linear = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    inner = gate * torch.sigmoid(1.702 * gate) * (linear + 1)
    return _by_shares(inner @ down + down_bias[:, None], choices, shares)


_WIDTHS = Sweep("hidden", (2048, 577))
SPECS = [
    OpSpec("LigerFusedMoEFunction", _liger_inputs, LigerFusedMoEFunction.apply, _liger_eager, _WIDTHS, benchmarks=()),
    OpSpec("patch[routed experts]", _gpt_oss_inputs, _gpt_oss, _gpt_oss_eager, _WIDTHS, benchmarks=()),
]
