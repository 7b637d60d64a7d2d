"""One token in wall time, and the ops of a step whose benchmark is not their spec's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import liger_kernels as lk
from liger_kernels._check.specs.norms import eager_rms_norm

from .case import LIGER, Case, Result, Settings, contenders, peer, training_step
from .timing import bytes_per_us, device_us, race, wall_us

LIGER_FUNCTIONS = "liger_kernel.transformers.functional"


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


def _attention_inputs(s: Settings, batch: int, tokens: int) -> list[Tensor]:
    q, k = (s.randn(batch, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    angles = s.randn(1, tokens, 128, grad=False)
    return [q, k, angles.cos(), angles.sin()]


def race_training(s: Settings, functions: dict[str, Any], inputs: Sequence[Any], least_bytes: int) -> Result:
    steps = {name: training_step(function, inputs) for name, function in functions.items()}
    return Result(race(steps, device_us, s.device, s.rounds), least_bytes / bytes_per_us(s.device))


def rope(s: Settings) -> Result:
    inputs = _attention_inputs(s, 4, 4096)
    return race_training(s, _ropes(s), inputs, 4 * (inputs[0].nbytes + inputs[1].nbytes))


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
        functions, inputs = _ropes(s), _attention_inputs(s, 1, 1)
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


CASES = [
    Case("ops", "RoPE 4 x 4096, 32 + 8 heads x 128", rope),
    Case("ops", "Cross entropy 8192 x 128256", cross_entropy),
    *(Case("token", op, partial(one_token, op)) for op in ("RMSNorm", "RoPE", "SwiGLU")),
    *(
        Case("kernelize", f"RMSNorm [1, 1, {rows}, {width}]", partial(kernelized, rows, width))
        for rows, width in [(1024, 1024), (8, 128), (16, 128), (128, 1024)]
    ),
]
