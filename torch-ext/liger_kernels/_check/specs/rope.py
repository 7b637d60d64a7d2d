"""RoPE's forms."""

import torch
from torch import Tensor

from ...ops.rope import op
from ..inputs import MODEL, Inputs
from ..op_spec import LLAMA_HEAD_SIZE, Benchmark, OpSpec, wide


def eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = q.shape[-1] // 2
    return [x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k)]


def _multimodal_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> list[Tensor]:
    def mixed(table: Tensor) -> Tensor:
        return torch.cat([part[i % 3] for i, part in enumerate(table.split(2 * sections, -1))], -1)

    return eager_rope(q, k, mixed(cos), mixed(sin))


def _complex_rope(q: Tensor, k: Tensor, frequencies: Tensor) -> list[Tensor]:
    pairs = (torch.complex(wide(x)[..., ::2], wide(x)[..., 1::2]) for x in (q, k))
    return [torch.view_as_real(x * frequencies).flatten(-2).to(q.dtype) for x in pairs]


def rope_inputs(new: Inputs, *axes: int) -> tuple[Tensor, ...]:
    angles = new.angles(*axes, new.batch, new.tokens).tile(2)
    q, k = (x.transpose(1, 2) for x in new.q_and_k())
    return q, k, new.constant(angles.cos()), new.constant(angles.sin())


def _multimodal_inputs(new: Inputs) -> tuple[object, ...]:
    pairs = new.head_size // 2
    return *rope_inputs(new, 3), [pairs - 2 * (3 * pairs // 8), 3 * pairs // 8, 3 * pairs // 8]


def _complex_inputs(new: Inputs, *shape: int) -> tuple[Tensor, ...]:
    angles = new.angles(*shape)
    return *new.q_and_k(), torch.complex(angles.cos(), angles.sin()).to(new.device)


SPECS = [
    OpSpec(
        "rope",
        inputs=rope_inputs,
        ours=op.rope,
        eager=eager_rope,
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(),
        on_npu=lambda npu, q, k, cos, sin: [npu.npu_rotary_mul(x, cos[:, None], sin[:, None]) for x in (q, k)],
    ),
    OpSpec(
        "liger_multimodal_rotary_pos_emb",
        inputs=_multimodal_inputs,
        ours=op.liger_multimodal_rotary_pos_emb,
        eager=_multimodal_rope,
        sweep=LLAMA_HEAD_SIZE,
        # Four passes over q, and over k, which is a quarter of it.
        benchmarks=(Benchmark("Multimodal RoPE 4 x 4096, 32 + 8 heads x 128", MODEL.but(batch=4, tokens=4096), 5),),
    ),
    OpSpec(
        "liger_llama4_text_rotary_pos_emb",
        inputs=lambda new: _complex_inputs(new, new.batch, new.tokens),
        ours=op.liger_llama4_text_rotary_pos_emb,
        eager=lambda q, k, frequencies: _complex_rope(q, k, frequencies[:, :, None]),
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(),
    ),
    OpSpec(
        "liger_llama4_vision_rotary_pos_emb",
        inputs=lambda new: _complex_inputs(new, new.tokens, 1),
        ours=op.liger_llama4_vision_rotary_pos_emb,
        eager=_complex_rope,
        sweep=LLAMA_HEAD_SIZE,
        benchmarks=(),
    ),
]
