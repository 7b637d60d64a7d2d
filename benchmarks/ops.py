"""Single ops: forward + backward in device time at training sizes, and one token in wall time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_kernels as lk

from .case import LIGER, Case, Result, Settings, contenders, peer, training_step
from .timing import bytes_per_us, device_us, race, wall_us

LIGER_FUNCTIONS = "liger_kernel.transformers.functional"
SECTIONS = [16, 24, 24]


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half, cos, sin = q.shape[-1] // 2, cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin for x in (q, k))


def eager_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _rms_norms(s: Settings) -> dict[str, Any]:
    liger = peer(LIGER_FUNCTIONS, s)
    peers = {LIGER: liger and (lambda x, w: liger.liger_rms_norm(x, w, 1e-6))}
    peers["F.rms_norm"] = lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)
    return contenders(s, lk.rms_norm, eager_rms_norm, **peers)


def _ropes(s: Settings) -> dict[str, Any]:
    liger = peer(LIGER_FUNCTIONS, s)
    return contenders(s, lk.rope, eager_rope, **{LIGER: liger and liger.liger_rope})


def _swiglus(s: Settings) -> dict[str, Any]:
    liger = peer(LIGER_FUNCTIONS, s)
    return contenders(s, lk.swiglu, eager_swiglu, **{LIGER: liger and liger.liger_swiglu})


def _attention_inputs(s: Settings, batch: int, tokens: int, *table: int) -> list[Tensor]:
    q, k = (s.randn(batch, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    angles = s.randn(*table, tokens, 128, grad=False)
    return [q, k, angles.cos(), angles.sin()]


def race_training(s: Settings, functions: dict[str, Any], inputs: Sequence[Any], least_bytes: int) -> Result:
    steps = {name: training_step(function, inputs) for name, function in functions.items()}
    return Result(race(steps, device_us, s.device, s.rounds), least_bytes / bytes_per_us(s.device))


def rms_norm(rows: int, width: int, s: Settings) -> Result:
    x = s.randn(rows, width)
    return race_training(s, _rms_norms(s), [x, s.randn(width)], 5 * x.nbytes)


def layer_norm(rows: int, width: int, s: Settings) -> Result:
    x, liger = s.randn(rows, width), peer(LIGER_FUNCTIONS, s)
    peers = {LIGER: liger and (lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5))}
    functions = contenders(s, lk.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), **peers)
    return race_training(s, functions, [x, s.randn(width), s.randn(width)], 5 * x.nbytes)


def swiglu(s: Settings) -> Result:
    gate = s.randn(8192, 14336)
    return race_training(s, _swiglus(s), [gate, s.randn(8192, 14336)], 8 * gate.nbytes)


def rope(s: Settings) -> Result:
    inputs = _attention_inputs(s, 4, 4096, 1)
    return race_training(s, _ropes(s), inputs, 4 * (inputs[0].nbytes + inputs[1].nbytes))


def multimodal_rope(s: Settings) -> Result:
    inputs, liger = _attention_inputs(s, 4, 4096, 3, 4), peer(LIGER_FUNCTIONS, s)
    sections = [n * inputs[0].shape[-1] // 128 for n in SECTIONS]

    def eager(q: Tensor, k: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
        cos, sin = (torch.cat([part[i % 3] for i, part in enumerate(t.split(2 * sections, -1))], -1) for t in tables)
        return eager_rope(q, k, cos, sin)

    ours = partial(lk.liger_multimodal_rotary_pos_emb, mrope_section=sections)
    functions = contenders(s, ours, eager, **{LIGER: liger and (lambda *t: liger.liger_qwen2vl_mrope(*t, sections))})
    return race_training(s, functions, inputs, 4 * (inputs[0].nbytes + inputs[1].nbytes))


def cross_entropy(s: Settings) -> Result:
    logits, liger = s.randn(8192, 128256), peer(LIGER_FUNCTIONS, s)
    target = torch.randint(logits.shape[1], logits.shape[:1], device=s.device)
    peers = {LIGER: liger and liger.liger_cross_entropy}
    functions = contenders(s, lk.liger_cross_entropy, lambda x, y: F.cross_entropy(x.float(), y), **peers)
    return race_training(s, functions, [logits, target], 3 * logits.nbytes)


@torch.no_grad()
def one_token(op: str, s: Settings) -> Result:
    if op == "RMSNorm":
        functions, inputs = _rms_norms(s), [s.randn(1, 1, 4096), s.randn(4096)]
    elif op == "RoPE":
        functions, inputs = _ropes(s), _attention_inputs(s, 1, 1, 1)
    else:
        functions, inputs = _swiglus(s), [s.randn(1, 1, 14336), s.randn(1, 1, 14336)]
    steps = {name: partial(f, *(t.detach().clone() for t in inputs)) for name, f in functions.items()}
    return Result(race(steps, wall_us, s.device, 3 * s.rounds))


@torch.no_grad()
def kernelized(rows: int, width: int, s: Settings) -> Result:
    from kernels import Mode, kernelize
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    x, liger = s.randn(1, 1, rows, width, dtype=torch.float32, grad=False), peer("liger_kernel.transformers", s)
    lk.register_layers()
    ours, eager = (LlamaRMSNorm(x.shape[-1]).to(s.device) for _ in range(2))
    modules = contenders(s, kernelize(ours, mode=Mode.INFERENCE), eager)
    if liger:
        modules[LIGER] = liger.LigerRMSNorm(x.shape[-1]).to(s.device)
    return Result(race({name: partial(module, x) for name, module in modules.items()}, wall_us, s.device, 3 * s.rounds))


RMS_NORM_SHAPES = [(16384, 4096), (32768, 1024), (524288, 128), (16384, 5120), (8192, 16384)]
CASES = [
    *(Case("ops", f"RMSNorm {rows} x {width}", partial(rms_norm, rows, width)) for rows, width in RMS_NORM_SHAPES),
    *(Case("ops", f"LayerNorm {m} x {n}", partial(layer_norm, m, n)) for m, n in [(16384, 4096), (65536, 1152)]),
    Case("ops", "SwiGLU 8192 x 14336", swiglu),
    Case("ops", "RoPE 4 x 4096, 32 + 8 heads x 128", rope),
    Case("ops", "Multimodal RoPE, the same shape", multimodal_rope),
    Case("ops", "Cross entropy 8192 x 128256", cross_entropy),
    *(Case("token", op, partial(one_token, op)) for op in ("RMSNorm", "RoPE", "SwiGLU")),
    *(
        Case("kernelize", f"RMSNorm [1, 1, {rows}, {width}]", partial(kernelized, rows, width))
        for rows, width in [(1024, 1024), (8, 128), (16, 128), (128, 1024)]
    ),
]
