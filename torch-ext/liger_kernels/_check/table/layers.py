"""The ops of a training step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses import causal_lm, cross_entropy, log_probs
from ...ops import glu, norm, norm_rope, rope, sublayers
from ..inputs import Inputs
from .op import Op, wide

EPS = 1e-6


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    y = wide(x)
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = q.shape[-1] // 2
    return [x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k)]


def _norm_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return _rope(_rms_norm(q, q_weight), _rms_norm(k, k_weight), cos, sin)


def _residual_mlp(x: Tensor, residual: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    y, total = _add_rms_norm(x, residual, weight)
    return total + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


def _our_residual_mlp(x: Tensor, residual: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    rms = weight, (EPS, 0.0, "llama", "silu", False, None)
    return sublayers.residual_mlp(x, residual, rms, (gate, None, up, None, down, None), "silu", True)


def _multimodal_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> list[Tensor]:
    def mixed(table: Tensor) -> Tensor:
        return torch.cat([part[i % 3] for i, part in enumerate(table.split(2 * sections, -1))], -1)

    return _rope(q, k, mixed(cos), mixed(sin))


def _complex_rope(q: Tensor, k: Tensor, frequencies: Tensor) -> list[Tensor]:
    pairs = (torch.complex(wide(x)[..., ::2], wide(x)[..., 1::2]) for x in (q, k))
    return [torch.view_as_real(x * frequencies).flatten(-2).to(q.dtype) for x in pairs]


def _head_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(wide(F.linear(x, weight)).flatten(0, 1), labels.flatten())


def _log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    z = wide(F.linear(x, weight)) / 0.7
    log_p = z.log_softmax(-1)
    chosen, entropy = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return [values * (labels >= 0) for values in (chosen, z.logsumexp(-1), entropy)]


def _rope_inputs(new: Inputs, *axes: int) -> tuple[Tensor, ...]:
    angles = new.angles(*axes, new.batch, new.tokens).tile(2)
    q, k = (x.transpose(1, 2) for x in new.q_and_k())
    return q, k, new.constant(angles.cos()), new.constant(angles.sin())


def _norm_rope_inputs(new: Inputs) -> tuple[Tensor, ...]:
    q, k, cos, sin = _rope_inputs(new)
    return q, k, new(new.head_size), new(new.head_size), cos, sin


def _mlp_inputs(new: Inputs) -> tuple[Tensor, ...]:
    shapes = (new.intermediate, new.hidden), (new.intermediate, new.hidden), (new.hidden, new.intermediate)
    weights = (new(*shape, scale=shape[1] ** -0.5) for shape in shapes)
    return new.rows(new.hidden), new.rows(new.hidden), new(new.hidden), *weights


def _multimodal_inputs(new: Inputs) -> tuple[Any, ...]:
    pairs = new.head_size // 2
    return *_rope_inputs(new, 3), [pairs - 2 * (3 * pairs // 8), 3 * pairs // 8, 3 * pairs // 8]


def _complex_inputs(new: Inputs, *shape: int) -> tuple[Tensor, ...]:
    angles = new.angles(*shape)
    return *new.q_and_k(), torch.complex(angles.cos(), angles.sin()).to(new.device)


def _gate_and_up(new: Inputs) -> tuple[Tensor, Tensor]:
    return new.rows(new.intermediate), new.rows(new.intermediate)


OPS = [
    Op(
        "rms_norm",
        lambda new: (new.rows(new.hidden), new(new.hidden)),
        norm.rms_norm,
        _rms_norm,
        lambda npu, x, weight: npu.npu_rms_norm(x, weight, EPS)[0],
    ),
    Op(
        "add_rms_norm",
        lambda new: (new.rows(new.hidden), new.rows(new.hidden), new(new.hidden)),
        norm.add_rms_norm,
        _add_rms_norm,
        lambda npu, x, residual, weight: npu.npu_add_rms_norm(x, residual, weight, EPS)[::2],
    ),
    Op(
        "gated_rms_norm",
        lambda new: (new.rows(new.heads, new.head_size), new.rows(new.heads, new.head_size), new(new.head_size)),
        norm.gated_rms_norm,
        lambda x, gate, weight: (_rms_norm(x, weight) * F.silu(wide(gate))).to(x.dtype),
    ),
    Op(
        "layer_norm",
        lambda new: (new.rows(new.hidden), new(new.hidden), new(new.hidden)),
        norm.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    ),
    Op("swiglu", _gate_and_up, glu.swiglu, lambda gate, up: F.silu(gate) * up),
    Op(
        "swiglu[packed]",
        lambda new: (new.rows(2 * new.intermediate),),
        glu.swiglu,
        lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
        lambda npu, both: npu.npu_swiglu(both, dim=-1),
    ),
    Op("geglu", _gate_and_up, glu.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    Op("glu", _gate_and_up, lambda gate, up: glu.glu(gate, up, activation="gelu"), lambda gate, up: F.gelu(gate) * up),
    Op("patch[residual + norm + MLP]", _mlp_inputs, _our_residual_mlp, _residual_mlp),
    Op(
        "rope",
        _rope_inputs,
        rope.rope,
        _rope,
        lambda npu, q, k, cos, sin: [npu.npu_rotary_mul(x, cos[:, None], sin[:, None]) for x in (q, k)],
    ),
    Op("rms_norm_rope", _norm_rope_inputs, norm_rope.rms_norm_rope, _norm_rope),
    Op("liger_multimodal_rotary_pos_emb", _multimodal_inputs, rope.liger_multimodal_rotary_pos_emb, _multimodal_rope),
    Op(
        "liger_llama4_text_rotary_pos_emb",
        lambda new: _complex_inputs(new, new.batch, new.tokens),
        rope.liger_llama4_text_rotary_pos_emb,
        lambda q, k, frequencies: _complex_rope(q, k, frequencies[:, :, None]),
    ),
    Op(
        "liger_llama4_vision_rotary_pos_emb",
        lambda new: _complex_inputs(new, new.tokens, 1),
        rope.liger_llama4_vision_rotary_pos_emb,
        _complex_rope,
    ),
    Op(
        "liger_cross_entropy",
        lambda new: (new(new.batch * new.tokens, new.vocabulary), new.labels().flatten()),
        cross_entropy.liger_cross_entropy,
        F.cross_entropy,
        lambda npu, logits, labels: npu.npu_cross_entropy_loss(logits, labels)[0].reshape(()),
    ),
    Op("liger_fused_linear_cross_entropy", Inputs.head, cross_entropy.liger_fused_linear_cross_entropy, _head_loss),
    Op(
        "LigerForCausalLMLoss",
        Inputs.head,
        lambda x, weight, labels: causal_lm.LigerForCausalLMLoss(
            None, labels, len(weight), hidden_states=x, lm_head_weight=weight
        ),
        lambda x, weight, labels: _head_loss(x[:, :-1], weight, labels[:, 1:]),
    ),
    Op(
        "linear_log_probs",
        Inputs.head,
        lambda *head: [*log_probs.linear_log_probs(*head, temperature=0.7, return_entropy=True)][:3],
        _log_probs,
    ),
]
