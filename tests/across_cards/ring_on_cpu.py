"""torch's ring attention exchanges keys around FlashAttention's op, which only cards have. This gives the CPU that op.

The ring, its load balancing and its collectives stay torch's, and so does `F.scaled_dot_product_attention`.
"""

import functools

import torch
from torch.distributed.tensor import DTensor

aten = torch.ops.aten


def _forward(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    output, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout_p, is_causal, scale=scale)
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, lse, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)


def _backward(grad, query, key, value, out, lse, q_ends, k_ends, max_q, max_k, dropout, is_causal, *random, scale=None):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, query, key, value, out, lse, dropout, is_causal, scale=scale)


def _choose(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if not isinstance(query, DTensor):
        usual = aten.scaled_dot_product_attention.default.decompose
        return usual(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    assert attn_mask is None, "FlashAttention takes no mask"
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


@functools.cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", _forward, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", _backward, "CPU")
    library.impl("scaled_dot_product_attention", _choose, "AutogradCPU")
    return library
