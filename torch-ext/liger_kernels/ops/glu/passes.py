"""The gated activations' forward and backward on the kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .kernels import glu_kernel
from .reference import check


class GluGrads(NamedTuple):
    gate: Tensor  #: of both halves, if they are packed
    up: Tensor | None
    recomputed: Tensor | None  #: no gradient: the forward's output again


@rt.planned
def _plan(
    gate: Layout,
    up: Layout | None,
    dy: Layout | None,
    activation: str,
    packed: bool,
    limit: float | None,
    recompute_output: bool = False,
) -> rt.Launch:
    check(gate, up, activation, packed=packed, limit=limit)
    width = gate.width // 2 if packed else gate.width
    streamed = rt.widest_itemsize(gate, up) * (5 + recompute_output if dy else 3)
    fp32_values = (6 if dy else 3) + (0 if limit is None else 3)
    tiles = rt.plan_tiles(rt.chip(gate.device), rt.Pattern.MAP, width, streamed=streamed, fp32_values=fp32_values)
    return rt.Launch(
        glu_kernel,
        gate.device,
        tiles,
        programs=tiles.grid(rt.ceil_div(gate.n_rows, tiles.rows) * rt.ceil_div(width, tiles.cols)),
        copy=rt.uneven_rows(gate, up, dy),
        n_rows=gate.n_rows,
        width=width,
        gate_stride=rt.row_stride(gate),
        up_stride=rt.row_stride(gate if packed else up),
        dy_stride=rt.row_stride(dy),
        out_stride=gate.width if dy else width,
        ACTIVATION=activation,
        LIMIT=None if limit is None else float(limit),
        PACKED=packed,
        ROWS=tiles.rows,
        COLS=tiles.cols,
    )


def _empty_output(gate: Tensor, up: Tensor | None, packed: bool, **_: object) -> Tensor:
    if packed:
        return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
    same = up is None or up.dtype == gate.dtype
    return empty_like(gate, None if same else torch.float32)  # any two of the three dtypes promote to fp32


class _ForwardPlan(NamedTuple):
    launch: rt.Launch
    is_like_gate: bool  #: whether the output is `torch.empty_like(gate)`, which costs the host least


@rt.planned
def _plan_forward(gate: Layout, up: Layout | None, activation: str, packed: bool, limit: float | None) -> _ForwardPlan:
    launch = _plan(gate, up, None, activation, packed, limit)
    return _ForwardPlan(launch, gate.is_contiguous and not packed and (up is None or up.dtype == gate.dtype))


@rt.op_pass("glu_forward", outputs=_empty_output)
def forward(gate: Tensor, up: Tensor | None, activation: str, packed: bool, limit: float | None = None) -> Tensor:
    launch, is_like_gate = _plan_forward(layout(gate), layout(up), activation, packed, limit)
    output = torch.empty_like(gate) if is_like_gate else _empty_output(gate, up, packed)
    launch(gate, up, None, output, None, None)
    return output


def _empty_grads(gate: Tensor, up: Tensor | None, dy: Tensor, recompute_output: bool, **_: object) -> GluGrads:
    return GluGrads(
        gate=empty_like(gate),
        up=None if up is None else empty_like(up),
        recomputed=empty_like(dy) if recompute_output else None,
    )


@rt.op_pass("glu_backward", outputs=_empty_grads)
def backward(
    gate: Tensor,
    up: Tensor | None,
    dy: Tensor,
    activation: str,
    *,
    packed: bool,
    limit: float | None = None,
    recompute_output: bool = False,
    may_overwrite_dy: bool = False,
) -> GluGrads:
    """`may_overwrite_dy` lets up's gradient take dy's place. A custom op cannot, so it is not for compiled code."""
    launch = _plan(layout(gate), layout(up), layout(dy), activation, packed, limit, recompute_output)
    if may_overwrite_dy and up is not None and up.dtype == dy.dtype and dy.is_contiguous():
        grads = GluGrads(gate=empty_like(gate), up=dy, recomputed=empty_like(dy) if recompute_output else None)
    else:
        grads = _empty_grads(gate, up, dy, recompute_output)
    launch(gate, up, dy, grads.gate, grads.up, grads.recomputed)
    return grads


def backward_in_place(gate: Tensor, up: Tensor, dy: Tensor, activation: str) -> GluGrads:
    """`backward` of contiguous tensors of one dtype. Each result overwrites one that it is computed from."""
    launch = _plan(layout(gate), layout(up), layout(dy), activation, packed=False, limit=None, recompute_output=True)
    grads = GluGrads(gate=gate, up=dy, recomputed=up)
    launch(gate, up, dy, grads.gate, grads.up, grads.recomputed)
    return grads
