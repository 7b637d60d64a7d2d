"""One kernel for both passes. A program takes one token at a time, so it has all of the shared channels' gradient."""

from ..._runtime import jit, tl
from .._shared.tile_access import load, store
from ..rope.kernels import copy_channels


@jit
def _share(SHARED, K, k_head, HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr):
    for start in range(0, SIZE, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        values = tl.broadcast_to(load(SHARED + cols, cols < SIZE), (ROWS, COLS))
        for first in range(0, HEADS, ROWS):
            heads = first + tl.arange(0, ROWS)[:, None]
            store(K + heads.to(tl.int64) * k_head + cols, values, (heads < HEADS) & (cols < SIZE))


@jit
def _sum_heads(DK, D_SHARED, k_head, HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr):
    for start in range(0, SIZE, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        total = tl.zeros((ROWS, COLS), tl.float32)
        for first in range(0, HEADS, ROWS):
            heads = first + tl.arange(0, ROWS)[:, None]
            total += load(DK + heads.to(tl.int64) * k_head + cols, (heads < HEADS) & (cols < SIZE))
        store(D_SHARED + cols, tl.sum(total, 0, keep_dims=True), cols < SIZE)


@jit
def latent_keys_kernel(
    KV,
    SHARED,
    K,
    V,
    n_tokens,
    n_steps,
    kv_batch,
    kv_step,
    kv_head,
    shared_batch,
    shared_step,
    k_batch,
    k_step,
    k_head,
    v_batch,
    v_step,
    v_head,
    HEADS: tl.constexpr,
    OWN_SIZE: tl.constexpr,
    SHARED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SHARED_COLS: tl.constexpr,
):
    """From KV and SHARED to K and V. In the backward all four are gradients, and it goes the other way."""
    for token in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        batch, step = tl.cast(token // n_steps, tl.int64), tl.cast(token % n_steps, tl.int64)
        kv, shared = KV + batch * kv_batch + step * kv_step, SHARED + batch * shared_batch + step * shared_step
        k, v = K + batch * k_batch + step * k_step, V + batch * v_batch + step * v_step
        if BACKWARD:
            copy_channels(k, kv, k_head, kv_head, HEADS, ROWS, 0, OWN_SIZE, COLS)
            _sum_heads(k + OWN_SIZE, shared, k_head, HEADS, ROWS, SHARED_SIZE, SHARED_COLS)
            copy_channels(v, kv + OWN_SIZE, v_head, kv_head, HEADS, ROWS, 0, VALUE_SIZE, COLS)
        else:
            copy_channels(kv, k, kv_head, k_head, HEADS, ROWS, 0, OWN_SIZE, COLS)
            _share(shared, k + OWN_SIZE, k_head, HEADS, ROWS, SHARED_SIZE, SHARED_COLS)
            copy_channels(kv + OWN_SIZE, v, kv_head, v_head, HEADS, ROWS, 0, VALUE_SIZE, COLS)
