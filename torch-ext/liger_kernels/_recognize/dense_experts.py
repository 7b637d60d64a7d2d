"""Llama 4's kind of block, which gives every token to every expert, scaled by a score that is zero for most.

Such an expert makes zeros of zeros. So the block may leave those out, if it and its parts are these formulas.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .probe import SCALES, ModuleClass, OnlyKnownOps, any_function, noise, once_for_each_class, same, stand_in

_EXPERTS, _WIDTH, _INNER = 5, 8, 6


def _is_block(cls: ModuleClass, scale: float) -> bool:
    x, router, factors = noise(2, 3, _WIDTH, scale=scale), noise(_EXPERTS, seed=1), noise(_EXPERTS, 1, _WIDTH, seed=2)

    def route(rows: Tensor) -> tuple[Tensor, Tensor]:
        logits = rows[:, :_EXPERTS] * router / scale
        return logits.sigmoid(), logits

    def experts(rows: Tensor) -> Tensor:
        return any_function(rows.view(_EXPERTS, -1, _WIDTH) * factors).view(-1, _WIDTH)

    block: Any = stand_in(cls, hidden_dim=_WIDTH, router=route, experts=experts, shared_expert=any_function)
    forward = block.forward
    with OnlyKnownOps(also=("add_", "transpose")):
        output, logits = forward(x)
    rows = x.view(-1, _WIDTH)
    scores, want_logits = route(rows)
    want = any_function(rows) + any_function(rows * scores.T[..., None] * factors).sum(0)
    return same(output, want, x, router, factors) and same(logits, want_logits, x, router)


def _are_experts(cls: ModuleClass, scale: float) -> bool:
    x, gate_up = noise(_EXPERTS, 3, _WIDTH, scale=scale), noise(_EXPERTS, _WIDTH, 2 * _INNER, seed=1)
    down = noise(_EXPERTS, _INNER, _WIDTH, seed=2)
    experts: Any = stand_in(cls, hidden_size=_WIDTH, gate_up_proj=gate_up, down_proj=down, act_fn=any_function)
    forward = experts.forward
    with OnlyKnownOps(also=("bmm",)):
        got = forward(x.view(-1, _WIDTH))
    gate, up = (x @ gate_up).chunk(2, -1)
    return same(got, ((any_function(gate) * up) @ down).view(-1, _WIDTH), x, gate_up, down)


def _probe_router(cls: ModuleClass) -> bool | None:
    """Only this matters: the scores are the sigmoid of the `top_k` highest logits, and zero for the others."""
    viewed: Any = stand_in(cls)
    _ = viewed.forward  # which refuses one that branches
    router: Any = object.__new__(cls)  # a stand-in could not be given to `super()`
    nn.Module.__init__(router)
    router.weight, router.bias, router.top_k = noise(_EXPERTS, _WIDTH), None, 2
    x = noise(7, _WIDTH, seed=1)
    with OnlyKnownOps(also=("t", "mm", "topk", "full_like", "scatter_")):
        scores, logits = router.forward(x)
    is_chosen = logits >= logits.topk(2).values[:, -1:]
    return torch.equal(scores, logits.sigmoid() * is_chosen) or None


examine_block = once_for_each_class(lambda cls: all(_is_block(cls, scale) for scale in SCALES) or None)
examine_experts = once_for_each_class(lambda cls: all(_are_experts(cls, scale) for scale in SCALES) or None)
examine_router = once_for_each_class(_probe_router)
