"""What latent attention does between its matmuls."""

import torch
from torch import Tensor

from ...ops.latent_keys.op import latent_keys
from ...ops.rope.op import rotate_one
from ...ops.rope.reference import RopeOptions
from ..inputs import MODEL, Inputs
from ..op_spec import LLAMA_HEAD_SIZE, Benchmark, OpSpec

_DEEPSEEK_V3 = MODEL.but(heads=128)


def _turning(new: Inputs) -> int:
    """How many channels of a head turn."""
    return 2 * max(1, new.head_size // 4)


def _key_inputs(new: Inputs) -> tuple[object, ...]:
    return new.rows(new.heads, 2 * new.head_size), new.rows(_turning(new)), new.head_size


def _keys(kv: Tensor, shared: Tensor, value_size: int) -> list[Tensor]:
    for_each_head = shared.unsqueeze(2).expand(*kv.shape[:3], shared.shape[-1])
    return [torch.cat((kv[..., :-value_size], for_each_head), -1), kv[..., -value_size:].clone()]


def _query_inputs(new: Inputs) -> tuple[Tensor, ...]:
    angles = new.but(head_size=_turning(new)).angles(new.batch, new.tokens)
    q = new.rows(new.heads, new.head_size + _turning(new)).transpose(1, 2)
    return q, new.constant(angles.cos()), new.constant(angles.sin())


def _our_queries(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    options = RopeOptions(
        q.dtype, q.dtype, 1, 2 * cos.shape[-1], per_pair=True, interleaved=True, trailing=True, regroups=True
    )
    return rotate_one(q, cos, sin, options)


def _queries(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    start = q.shape[-1] - 2 * cos.shape[-1]
    even, odd, cos, sin = q[..., start::2], q[..., start + 1 :: 2], cos[:, None], sin[:, None]
    return torch.cat((q[..., :start], even * cos - odd * sin, odd * cos + even * sin), -1)


SPECS = [
    OpSpec(
        "latent_keys",
        inputs=_key_inputs,
        ours=latent_keys,
        eager=_keys,
        sweep=LLAMA_HEAD_SIZE,
        # Each way, kv moves once, and so do the keys and the values, which are 1.25 of it.
        benchmarks=(Benchmark("Latent attention's keys and values, 2 x 2048, 128 heads", _DEEPSEEK_V3, 4.5),),
    ),
    OpSpec(
        "latent_queries",
        inputs=_query_inputs,
        ours=_our_queries,
        eager=_queries,
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(Benchmark("Latent attention's queries, 2 x 2048, 128 heads x 192", _DEEPSEEK_V3, 4),),
    ),
]
