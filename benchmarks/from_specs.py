"""The rows of the "ops" suite that follow from the ops' specs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels._check.op_spec import Benchmark, OpFunction, OpSpec
from liger_kernels._check.specs import SPECS

from .case import LIGER, Case, Result, Settings, contenders, peer
from .step_ops import LIGER_FUNCTIONS, race_training

#: Liger's function for an op, where it has another name or needs more arguments. Each takes its module first.
LIGER_CALLS: dict[str, OpFunction] = {
    "rms_norm": lambda liger, x, weight: liger.liger_rms_norm(x, weight, 1e-6),
    "add_rms_norm": lambda liger, x, residual, weight: liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6),
    "layer_norm": lambda liger, x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
    "swiglu": lambda liger, gate, up: liger.liger_swiglu(gate, up),
    "liger_multimodal_rotary_pos_emb": lambda liger, *inputs: liger.liger_qwen2vl_mrope(*inputs),
}
OTHER_PEERS: dict[str, dict[str, OpFunction]] = {
    "rms_norm": {"F.rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)},
}


def _ligers(spec: OpSpec, s: Settings) -> Callable[..., object] | None:
    liger = peer(LIGER_FUNCTIONS, s)
    if liger is not None and spec.name in LIGER_CALLS:
        return partial(LIGER_CALLS[spec.name], liger)
    return getattr(liger, spec.name, None)


@torch.no_grad()
def _least_bytes(spec: OpSpec, benchmark: Benchmark, inputs: Sequence[object]) -> int:
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if benchmark.passes is not None:
        return int(benchmark.passes * tensors[0].nbytes)
    result = spec.ours(*inputs)
    outputs = [result] if isinstance(result, Tensor) else [y for y in result if y is not None]
    return sum((2 + x.requires_grad) * x.nbytes for x in tensors) + sum(2 * y.nbytes for y in outputs)


def _race(spec: OpSpec, benchmark: Benchmark, s: Settings) -> Result:
    sizes = {name: s.size(size) for name, size in asdict(benchmark.sizes).items() if isinstance(size, int)}
    inputs = spec.inputs(benchmark.sizes.but(**sizes).on(str(s.device), torch.bfloat16))
    peers = {LIGER: _ligers(spec, s), **OTHER_PEERS.get(spec.name, {})}
    return race_training(
        s, contenders(s, spec.ours, spec.eager, **peers), inputs, _least_bytes(spec, benchmark, inputs)
    )


def cases_of(spec: OpSpec) -> list[Case]:
    return [Case("ops", each.title or spec.name, partial(_race, spec, each)) for each in spec.benchmarks]


CASES = [case for spec in SPECS for case in cases_of(spec)]
