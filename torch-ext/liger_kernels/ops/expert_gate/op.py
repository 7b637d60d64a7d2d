"""The experts' gate as a differentiable function."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from .passes import GateWanted, backward, forward
from .reference import Gate, Rows, reference


class _State(NamedTuple):
    gate: Gate
    all_rows: bool


class _ExpertGate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        both: Tensor,
        bias: Tensor | None,
        shares: Tensor,
        ends: Tensor,
        experts: Tensor | None,
        state: _State,
    ) -> Tensor:
        ctx.save_for_backward(both, bias, shares, ends, experts)
        ctx.state = state
        return forward(both, bias, Rows(ends, shares, experts), state.gate)

    @staticmethod
    def backward(ctx: rt.Context[_State], dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("the experts' gate")
        both, bias, shares, ends, experts = ctx.saved_tensors
        wanted = GateWanted(bias_grad=rt.wants_grad(bias), shares_grad=shares.requires_grad)
        grads = backward(both, bias, Rows(ends, shares, experts), dy, ctx.state.gate, wanted, ctx.state.all_rows)
        return grads.both, grads.bias, grads.shares, None, None, None


def expert_gate(both: Tensor, bias: Tensor | None, rows: Rows, gate: Gate, *, all_rows: bool) -> Tensor:
    """`share * gate(both + bias)` for each row. The bias has both's dtype."""
    if rt.route(both, bias, rows.shares) == rt.REFERENCE:
        return reference(both, bias, rows, gate)
    return rt.apply(_ExpertGate, both, bias, rows.shares, rows.ends, rows.experts, _State(gate, all_rows))
