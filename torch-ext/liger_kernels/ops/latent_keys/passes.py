"""The forward and the backward of latent attention's keys and values, on the kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from ..rope.heads import head_strides, strided_channels, table_strides
from ..rope.reference import Pair
from .kernels import latent_keys_kernel
from .reference import check

_HEAD_AXIS = 2


class LatentGrads(NamedTuple):
    kv: Tensor
    shared: Tensor


@rt.planned
def _plan(kv: Layout, shared: Layout, k: Layout, v: Layout, backward: bool) -> rt.Launch:
    batch, steps, n_heads, size = kv.shape
    own_size = size - v.width
    width = max(own_size, shared.width, v.width)
    streamed = 6 * rt.widest_itemsize(kv, shared)
    tiles = rt.plan_tiles(rt.chip(kv.device), rt.Pattern.HEADS, width, streamed=streamed, fp32_values=4)
    rows = min(tiles.rows, rt.ceil_pow2(n_heads))
    return rt.Launch(
        latent_keys_kernel,
        kv.device,
        tiles._replace(warps=max(1, tiles.warps * rows // tiles.rows)),
        programs=tiles.grid(batch * steps),
        copy=strided_channels(kv, shared, k, v),
        n_tokens=batch * steps,
        n_steps=steps,
        **head_strides("kv", kv, _HEAD_AXIS),
        **table_strides("shared", shared),
        **head_strides("k", k, _HEAD_AXIS),
        **head_strides("v", v, _HEAD_AXIS),
        HEADS=n_heads,
        OWN_SIZE=own_size,
        SHARED_SIZE=shared.width,
        VALUE_SIZE=v.width,
        BACKWARD=backward,
        ROWS=rows,
        COLS=tiles.cols,
        SHARED_COLS=min(tiles.cols, max(16, rt.ceil_pow2(shared.width))),
    )


def _empty_outputs(kv: Tensor, shared: Tensor, value_size: int) -> Pair:
    heads, key_size = kv.shape[:-1], kv.shape[-1] - value_size + shared.shape[-1]
    return kv.new_empty((*heads, key_size)), kv.new_empty((*heads, value_size))


@rt.planned
def _check(kv: Layout, shared: Layout, value_size: int) -> None:
    check(kv, shared, value_size)


@rt.op_pass("latent_keys_forward", outputs=_empty_outputs)
def forward(kv: Tensor, shared: Tensor, value_size: int) -> Pair:
    _check(layout(kv), layout(shared), value_size)
    k, v = _empty_outputs(kv, shared, value_size)
    _plan(layout(kv), layout(shared), layout(k), layout(v), False)(kv, shared, k, v)
    return k, v


def _empty_grads(dk: Tensor, dv: Tensor, shared_size: int, shared_dtype: torch.dtype) -> LatentGrads:
    return LatentGrads(
        kv=dk.new_empty((*dk.shape[:-1], dk.shape[-1] - shared_size + dv.shape[-1])),
        shared=dk.new_empty((*dk.shape[:2], shared_size), dtype=shared_dtype),
    )


@rt.op_pass("latent_keys_backward", outputs=_empty_grads)
def backward(dk: Tensor, dv: Tensor, shared_size: int, shared_dtype: torch.dtype) -> LatentGrads:
    grads = _empty_grads(dk, dv, shared_size, shared_dtype)
    _plan(layout(grads.kv), layout(grads.shared), layout(dk), layout(dv), True)(grads.kv, grads.shared, dk, dv)
    return grads
