"""The experts' gate on the kernel. `both` is the first matmul's output, and the bias has a row for each expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from ..grouped_matmul.passes import sums
from .kernels import expert_gate_kernel
from .reference import Gate, Rows, check


class GateWanted(NamedTuple):
    bias_grad: bool
    shares_grad: bool
    recomputed: bool = False


class GateGrads(NamedTuple):
    both: Tensor
    bias: Tensor | None
    shares: Tensor | None
    recomputed: Tensor | None  #: no gradient: the forward's output again


@rt.planned
def _plan(
    both: Layout,
    bias: Layout | None,
    shares: Layout,
    experts: Layout | None,
    n_experts: int,
    gate: Gate,
    wanted: GateWanted | None,
) -> rt.Launch:
    """Without `wanted`, the forward. A launch is for one set of dtypes, which is why it is given all the layouts."""
    check(both, bias, n_experts, gate)
    width, streamed = gate.output_width(both.width), both.dtype.itemsize * ((6 if wanted else 3) + (2 if bias else 0))
    fp32_values = (9 if wanted else 4) + (0 if gate.limit is None else 3) + (4 if gate.packing == "interleaved" else 0)
    tiles = rt.plan_tiles(rt.chip(both.device), rt.Pattern.MAP, width, streamed=streamed, fp32_values=fp32_values)
    if bias:  # the next row may be another expert's
        tiles = tiles._replace(rows=1, cols=min(tiles.rows * tiles.cols, max(tiles.cols, rt.ceil_pow2(width))))
    return rt.Launch(
        expert_gate_kernel,
        both.device,
        tiles,
        programs=tiles.grid(rt.ceil_div(both.n_rows, tiles.rows)),
        LAST_EXPERT=n_experts - 1,
        ACTIVATION=gate.activation,
        PACKING=gate.packing,
        LIMIT=gate.limit,
        UP_OFFSET=gate.up_offset,
        WIDTH=width,
        ROWS=tiles.rows,
        COLS=tiles.cols,
    )


def _launch(
    both: Tensor, bias: Tensor | None, rows: Rows, gate: Gate, wanted: GateWanted | None, *others: Tensor | None
) -> None:
    both, bias = both.contiguous(), None if bias is None else bias.contiguous()
    launch = _plan(layout(both), layout(bias), layout(rows.shares), layout(rows.experts), len(rows.ends), gate, wanted)
    launch(both, bias, rows.ends, rows.shares, rows.experts, *others)


def _empty_output(both: Tensor, gate: Gate, **_: object) -> Tensor:
    return both.new_empty((both.shape[0], gate.output_width(both.shape[1])))


@rt.op_pass("expert_gate_forward", outputs=_empty_output)
def forward(both: Tensor, bias: Tensor | None, rows: Rows, gate: Gate) -> Tensor:
    output = _empty_output(both, gate)
    _launch(both, bias, rows, gate, None, None, output, None, None)
    return output


def _empty_grads(both: Tensor, rows: Rows, gate: Gate, wanted: GateWanted, **_: object) -> GateGrads:
    return GateGrads(
        both=both.new_empty(both.shape),
        bias=both.new_empty((rows.ends.shape[0], both.shape[1])) if wanted.bias_grad else None,
        shares=torch.zeros_like(rows.shares) if wanted.shares_grad else None,  # for those that have no row
        recomputed=_empty_output(both, gate) if wanted.recomputed else None,
    )


@rt.op_pass("expert_gate_backward", outputs=_empty_grads)
def backward(
    both: Tensor, bias: Tensor | None, rows: Rows, dy: Tensor, gate: Gate, wanted: GateWanted, all_rows: bool
) -> GateGrads:
    """`all_rows` says that no row lies after the last expert's."""
    grads = _empty_grads(both, rows, gate, wanted._replace(bias_grad=False))
    _launch(both, bias, rows, gate, wanted, dy.contiguous(), grads.recomputed, grads.both, grads.shares)
    return grads._replace(bias=sums(grads.both, rows.ends, all_rows)) if wanted.bias_grad else grads
