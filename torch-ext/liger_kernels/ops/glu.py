"""Gated activations: activation(gate) * up."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _runtime as rt
from .._runtime import jit, tl
from ._tiles import ACTIVATIONS, activate, as_matrices, empty_like, laid_out_like, load, rounded, store, tile_rows


def formula(gate: Tensor, up: Tensor | None, activation: str, packed: bool) -> Tensor:
    if packed:
        gate, up = gate.chunk(2, dim=-1)
    y = ACTIVATIONS[activation](gate)  # rounds to gate's dtype
    return y if up is None else y * up


def _check(gate: Any, up: Any, activation: str, packed: bool) -> None:
    rt.check_floats(gate=gate, up=up)
    rt.check_shape(gate.shape, up=up)
    rt.check_choice(ACTIVATIONS, activation=activation)
    if packed and gate.shape[-1] % 2:
        raise ValueError(f"without up, gate holds both halves, so its last axis must be even, not {gate.shape[-1]}")


@jit
def _glu_kernel(
    GATE, UP, DY, OUT, D_UP, Y, n_rows, width, gate_stride, up_stride, dy_stride, out_stride,
    ACTIVATION: tl.constexpr, PACKED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """The forward into OUT; with DY, the backward: OUT is the gate's gradient, and Y the forward's result again."""
    if PACKED:
        UP, D_UP = GATE + width, OUT + width
    across = tl.cdiv(width, COLS)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, ROWS) * across, tl.num_programs(0)):
        rows, live = tile_rows(tile // across, n_rows, ROWS)
        cols = tile % across * COLS + tl.arange(0, COLS)[None, :]
        mask = live & (cols < width)
        y, slope = activate(load(GATE + rows * gate_stride + cols, mask), ACTIVATION)
        y = rounded(y, GATE)
        if DY is None:
            out = y
        else:
            dy = load(DY + rows * dy_stride + cols, mask)
            out = dy * slope
        if UP is not None:
            up = load(UP + rows * up_stride + cols, mask)
            out *= up
            if Y is not None:
                store(Y + rows * width + cols, y * up, mask)
            if DY is not None:
                store(D_UP + rows * out_stride + cols, dy * y, mask)
        store(OUT + rows * out_stride + cols, out, mask)


@rt.planned
def _plan(gate: Any, up: Any, dy: Any, activation: str, packed: bool, again: bool = False) -> rt.Launch:
    gate, up, dy = (t and rt.Spec(*t) for t in (gate, up, dy))
    _check(gate, up, activation, packed)
    n_rows, width = math.prod(gate.shape[:-1]), gate.shape[-1] // (2 if packed else 1)
    (gate_stride, up_stride, dy_stride), copy = as_matrices(gate, up, dy)
    itemsize = max(t.dtype.itemsize for t in (gate, up) if t)
    needs = itemsize * (5 + again if dy else 3), 6 if dy else 3
    tiles = rt.plan_tiles(rt.chip(gate.device), rt.Pattern.MAP, width, *needs)
    programs = tiles.grid(rt.ceil_div(n_rows, tiles.rows) * rt.ceil_div(width, tiles.cols))
    return rt.Launch(
        _glu_kernel, gate.device, tiles, programs, copy,
        n_rows=n_rows, width=width, gate_stride=gate_stride, up_stride=gate_stride if packed else up_stride,
        dy_stride=dy_stride, out_stride=gate.shape[-1] if dy else width,
        ACTIVATION=activation, PACKED=packed, ROWS=tiles.rows, COLS=tiles.cols,
    )  # fmt: skip


def _output(gate: Tensor, up: Tensor | None, activation: str, packed: bool) -> Tensor:
    if packed:
        return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
    same = up is None or up.dtype == gate.dtype
    return empty_like(gate, None if same else torch.float32)  # any two of the three dtypes promote to fp32


@rt.opaque("glu_forward(Tensor gate, Tensor? up, str activation, bool packed) -> Tensor", _output)
def forward_pass(gate: Tensor, up: Tensor | None, activation: str, packed: bool) -> Tensor:
    launch = _plan(rt.spec(gate), rt.spec(up), None, activation, packed)
    y = _output(gate, up, activation, packed)
    launch(gate, up, None, y, None, None)
    return y


def _gradients(gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, packed: bool, again: bool) -> Any:
    return empty_like(gate), None if up is None else empty_like(up), empty_like(dy) if again else None


@rt.opaque(
    "glu_backward(Tensor gate, Tensor? up, Tensor dy, str activation, bool packed, bool again)"
    " -> (Tensor, Tensor?, Tensor?)",
    _gradients,
)
def backward_pass(gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, packed: bool, again: bool) -> Any:
    """The gradients of gate and up, then the forward's result if it is wanted `again`."""
    outputs = _gradients(gate, up, dy, activation, packed, again)
    _plan(rt.spec(gate), rt.spec(up), rt.spec(dy), activation, packed, again)(gate, up, dy, *outputs)
    return outputs


def backward_in_place(gate: Tensor, up: Tensor, dy: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """`backward_pass` of contiguous tensors of one dtype. Each result overwrites one that it is computed from."""
    _plan(rt.spec(gate), rt.spec(up), rt.spec(dy), activation, False, True)(gate, up, dy, gate, dy, up)
    return gate, dy, up


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str, packed: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.options = activation, packed
        return forward_pass(gate, up, activation, packed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("glu")
        (gate, up), (activation, packed) = ctx.saved_tensors, ctx.options
        d_gate, d_up, _ = backward_pass(gate, up, dy, activation, packed, False)
        return d_gate, d_up, None, None


def _glu(gate: Tensor, up: Tensor | None, activation: str, packed: bool) -> Tensor:
    way = rt.route(gate, up)
    if way == rt.FORMULA:
        _check(gate, up, activation, packed)
        return formula(gate, up, activation, packed)
    if way == rt.AUTOGRAD:
        return rt.apply(_GLU, gate, up, activation, packed)
    return forward_pass(gate, up, activation, packed)


def glu(gate: Tensor, up: Tensor | None = None, *, activation: str) -> Tensor:
    """`activation(gate) * up`. Without `up`, the first half of gate's last axis is the gate and the second is up.

    `activation` is "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid" or "relu2" (squared ReLU).
    """
    return _glu(gate, up, activation, up is None)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, or the same on the two halves of `gate`."""
    return _glu(gate, up, "silu", up is None)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, or the same on the two halves of `gate`."""
    if approximate != "tanh":
        rt.check_choice(("tanh", "none"), approximate=approximate)
    return _glu(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu", up is None)


def activated(x: Tensor, activation: str) -> Tensor:
    """An activation by itself. It pays for "quick_gelu" and "relu2", which torch has no single op for."""
    return laid_out_like(x, _glu(x, None, activation, False))
