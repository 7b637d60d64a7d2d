"""Llama 4's block of experts. In training, each token goes only to the experts that its router has chosen."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..._recognize.activations import activation_of
from ..._recognize.checkpoints import same_in_both_forwards, why_not_training
from ..._recognize.dense_experts import examine_block, examine_experts, examine_router
from ..._recognize.hooks import RECORDER, attachment
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import why_reference
from ..._runtime.private import submodules_of
from ...fused.grouped_linear import GroupedLinear
from ...fused.routed_experts import Experts, Routing, routed_experts
from ...ops.expert_gate.reference import Gate
from ..record import ran_without_op, skipped
from ..subclass import OTHER_CALL, Found, Left, Swap

Block: TypeAlias = Any
_PARTS = {"router", "experts", "shared_expert"}


@same_in_both_forwards
def _gate_now(block: Block) -> Gate | str:
    """The experts' gate, or why all of them have to be called."""
    router, experts = block.router, block.experts
    if reason := attachment(router, harmless=RECORDER):
        return f"its router {reason}"
    if reason := attachment(experts):
        return f"its module of experts {reason}"
    for name, finding in (("router", examine_router(type(router))), ("experts", examine_experts(type(experts)))):
        if not finding.formula:
            return f"we do not know its {name}: {finding.why_unknown}"
    activation = activation_of(experts.act_fn)
    return Gate(activation) if activation else "its activation has a hook or no kernel"


def _sparse(block: Block, gate: Gate, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """A score scales an expert's input, so each choice counts as a token of its own, with a share of 1."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    scores, choices = scores.topk(block.router.top_k)
    scaled, choices = (x[:, None] * scores[..., None]).flatten(0, 1), choices.view(-1, 1)
    experts = Experts(GroupedLinear(block.experts.gate_up_proj), GroupedLinear(block.experts.down_proj), gate)
    routed = routed_experts(scaled, experts, Routing(choices, scores.new_ones(choices.shape), all_local=True))
    if block.router.top_k > 1:
        routed = routed.unflatten(0, scores.shape).sum(1)
    shared = block.shared_expert(x)
    return shared + routed.to(shared.dtype), logits


@dataclass(frozen=True)
class DenseExpertsSwap(Swap[None]):
    saved_as = "dense_experts"

    @property
    def switch(self) -> str:
        return "glu"

    def recognize(self, base: ModuleClass) -> Left | None:
        finding = examine_block(base)
        return None if finding.formula else Left(finding.why_unknown)

    def attributes(self, base: Block, facts: None) -> dict[str, Function]:
        premises = self.premises(base)

        def forward(self: Block, *inputs: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
            if torch.compiler.is_compiling() or why_not_training(self):
                return base.forward(self, *inputs, **named)
            gate = _gate_now(self) if not named and len(inputs) == 1 and premises.hold_for(self) else OTHER_CALL
            if not isinstance(gate, str):
                gate = why_reference(*inputs, self.experts.gate_up_proj, self.experts.down_proj) or gate
            if isinstance(gate, str):
                skipped(self, "routing", gate)
                return base.forward(self, *inputs, **named)
            ran_without_op(self, "routing")
            return _sparse(self, gate, *inputs)

        return {"forward": forward}


def find_dense_experts(module: nn.Module, *, fuse: bool) -> Found:
    if not fuse or submodules_of(module).keys() != _PARTS:
        return None
    swap = DenseExpertsSwap(note="with routing")
    if left := swap.recognize(type(module)):
        return left if examine_experts(type(module.experts)).formula else None
    gate = _gate_now(module)
    return Left(gate) if isinstance(gate, str) else swap
