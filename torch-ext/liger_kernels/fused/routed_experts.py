"""A layer of routed experts as two nodes: into the experts, and out of them.

Between them lies the first matmul's output, which is all that is kept for each choice of each token. The backward takes
the tokens to their rows again, and the router's shares multiply the gate's output, so that their gradient needs no
output of the second matmul. With two nodes, what was kept is freed before the largest gradient is made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _runtime as rt
from ..ops.expert_gate import passes as gate_passes
from ..ops.expert_gate.op import expert_gate
from ..ops.expert_gate.reference import IDENTITY, Gate, Rows
from ..ops.routing import op as routing
from ..ops.routing.passes import combine, spread
from .grouped_linear import GroupedGrads, GroupedLinear, Groups
from .node import Late, Node


class Experts(NamedTuple):
    """Each computes `norm(down(gate(up(x) + up_bias))) + down_bias`."""

    up: GroupedLinear
    down: GroupedLinear
    gate: Gate | Callable[[Tensor], Tensor]  #: or any function of each row, if every choice is local
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    #: Any function of each row and its expert, if every choice is local. Autograd then keeps the rows.
    norm: Callable[[Tensor, Tensor], Tensor] | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        return *self.up, *self.down, self.up_bias, self.down_bias


class Routing(NamedTuple):
    choices: Tensor  #: (tokens, k) integers. One that is none of the experts, such as another rank's, adds nothing.
    shares: Tensor  #: the router's weight for each choice
    all_local: bool = False  #: whether the caller knows that every choice is one of the experts


class _IntoInputs(NamedTuple):
    x: Tensor
    up: GroupedLinear
    places: Tensor
    ends: Tensor


class _IntoGrads(NamedTuple):
    x: Tensor | None
    up: GroupedGrads
    places: None = None
    ends: None = None


class _IntoSaved(NamedTuple):
    x: Tensor | None
    up: GroupedLinear
    places: Tensor
    ends: Tensor


@dataclass
class IntoExperts(Node[_IntoInputs, _IntoSaved]):
    all_local: bool
    wants_input_grad: bool

    def forward(self, inputs: _IntoInputs) -> tuple[Tensor, _IntoSaved]:
        x, up, places, ends = inputs
        both = up.output(spread(x, places, self.all_local), Groups(ends, self.all_local))
        return both, _IntoSaved(x if up.needs_input() else None, up, places, ends)

    def backward(self, saved: _IntoSaved, output_grads: tuple[Tensor, ...]) -> _IntoGrads:
        (x, up, places, ends), (dy,) = saved, output_grads
        groups, x_grad, up_grads = Groups(ends, self.all_local), None, GroupedGrads()
        if self.wants_input_grad:
            x_grad = combine(up.input_grad(dy, groups), places, self.all_local)
        if x is not None:
            up_grads = up.parameter_grads(spread(x, places, self.all_local), dy, groups)
        return _IntoGrads(x_grad, up_grads)


class _OutInputs(NamedTuple):
    both: Tensor
    bias: Tensor | None
    shares: Tensor  #: by row, as are `experts`
    down: GroupedLinear
    experts: Tensor | None
    places: Tensor
    ends: Tensor

    def rows(self) -> Rows:
        return Rows(self.ends, self.shares, self.experts)


class _OutGrads(NamedTuple):
    both: Tensor
    bias: Tensor | None
    shares: Tensor | None
    down: GroupedGrads
    experts: None = None
    places: None = None
    ends: None = None


@dataclass
class OutOfExperts(Node[_OutInputs, _OutInputs]):
    """It saves only its inputs, so a checkpoint's second forward skips all of it."""

    gate: Gate
    all_local: bool

    def forward(self, inputs: _OutInputs) -> tuple[Late, _OutInputs]:
        output = inputs.both.new_empty((len(inputs.places), inputs.down.weight.shape[2]))

        def write() -> None:
            inner = gate_passes.forward(inputs.both, inputs.bias, inputs.rows(), self.gate)
            rows = inputs.down.output(inner, Groups(inputs.ends, self.all_local))
            combine(rows, inputs.places, self.all_local, out=output)

        return Late(output, write), inputs

    def backward(self, saved: _OutInputs, output_grads: tuple[Tensor, ...]) -> _OutGrads:
        down, groups = saved.down, Groups(saved.ends, self.all_local)
        dy = spread(output_grads[0], saved.places, self.all_local)
        wanted = gate_passes.GateWanted(
            bias_grad=rt.wants_grad(saved.bias), shares_grad=saved.shares.requires_grad, recomputed=down.needs_input()
        )
        grads = gate_passes.backward(
            saved.both, saved.bias, saved.rows(), down.input_grad(dy, groups), self.gate, wanted, self.all_local
        )
        down_grads = GroupedGrads() if grads.recomputed is None else down.parameter_grads(grads.recomputed, dy, groups)
        return _OutGrads(grads.both, grads.bias, grads.shares, down_grads)


def _summed_biases(bias: Tensor, chosen: Routing) -> Tensor:
    """Each token's experts' biases, by their shares: a small matmul, which spares a pass over the rows."""
    is_chosen = chosen.choices[..., None] == torch.arange(len(bias), device=bias.device)
    return torch.where(is_chosen, chosen.shares[..., None], 0).sum(1).to(bias.dtype) @ bias


def _in_dtype(experts: Experts, dtype: torch.dtype) -> Experts:
    up_bias, down_bias = (None if bias is None else bias.to(dtype) for bias in (experts.up_bias, experts.down_bias))
    return Experts(experts.up.to(dtype), experts.down.to(dtype), experts.gate, up_bias, down_bias, experts.norm)


def _check(x: Tensor, chosen: Routing) -> None:
    """What no pass sees by itself."""
    choices, shares, _ = chosen
    rt.check_floats(x=x, shares=shares)
    rt.check_shape((x.shape[0], choices.shape[-1]), choices=choices, shares=shares)
    if choices.is_floating_point() or choices.device != x.device:
        raise TypeError(f"choices must be integers on {x.device}, not {choices.dtype} on {choices.device}")


def _with_each_row(output: Tensor, rows: Tensor, name: str) -> Tensor:
    """For what the caller's own code has made of the rows."""
    if output.dim() != 2 or len(output) != len(rows):
        raise ValueError(f"the experts' {name} must keep their {len(rows)} rows, but gives {tuple(output.shape)}")
    return output.to(rows.dtype)


def _unweighted(both: Tensor, bias: Tensor | None, rows: Rows, gate: Gate) -> Tensor:
    """The gate without the shares, for what goes on to the caller's own code."""
    return expert_gate(both, bias, rows._replace(shares=torch.ones_like(rows.shares)), gate, all_rows=True)


def _routed(x: Tensor, experts: Experts, chosen: Routing) -> Tensor:
    """All but the second bias. For a compiler and for the references, the same ops run one after another."""
    all_local, gate, bias = chosen.all_local, experts.gate, experts.up_bias
    places, ends = routing.sort(chosen.choices, len(experts.up.weight), like=x)
    row_experts = None if bias is None and experts.norm is None else routing.by_row(chosen.choices.long(), places)
    groups, rows = Groups(ends, all_local), Rows(ends, routing.by_row(chosen.shares, places), row_experts)
    in_nodes = not torch.compiler.is_compiling() and rt.route(x, rows.shares, *experts.tensors()) != rt.REFERENCE

    if in_nodes:
        both = IntoExperts(all_local, x.requires_grad)(_IntoInputs(x, experts.up, places, ends))
    else:
        both = experts.up.forward(routing.spread(x, places, all_placed=all_local), groups)

    if not isinstance(gate, Gate):
        both = both if bias is None else _unweighted(both, bias, rows, IDENTITY)
        both = _with_each_row(gate(both), both, "gate")
        gate, bias = IDENTITY, None

    if experts.norm is not None and row_experts is not None:
        outputs = experts.down.forward(_unweighted(both, bias, rows, gate), groups)
        outputs = _with_each_row(experts.norm(outputs, row_experts[:-1]), outputs, "norm")
        outputs = expert_gate(outputs, None, rows, IDENTITY, all_rows=all_local)
    elif in_nodes:
        inputs = _OutInputs(both, bias, rows.shares, experts.down, row_experts, places, ends)
        return OutOfExperts(gate, all_local)(inputs)
    else:
        outputs = experts.down.forward(expert_gate(both, bias, rows, gate, all_rows=all_local), groups)
    return routing.combine(outputs, places, all_placed=all_local)


def routed_experts(x: Tensor, experts: Experts, chosen: Routing) -> Tensor:
    """For each row of x, the sum of its experts' outputs by their shares, in x's dtype.

    The matmuls are in autocast's dtype, or else in the first weight's.
    """
    _check(x, chosen)
    dtype = experts.up.weight.dtype
    if dtype != torch.float64:
        dtype = rt.autocast_dtype(x.device) or dtype
        if chosen.shares.dtype == torch.float64:
            chosen = chosen._replace(shares=chosen.shares.float())
    experts = _in_dtype(experts, dtype)
    # First, since its saved tensors would otherwise make a checkpoint's second forward run to the end.
    biases = None if experts.down_bias is None else _summed_biases(experts.down_bias, chosen)
    output = _routed(x.to(dtype), experts, chosen)
    return (output if biases is None else output + biases).to(x.dtype)
