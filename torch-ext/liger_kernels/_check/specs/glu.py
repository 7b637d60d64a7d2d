"""The gated activations, and squared ReLU."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...nn.relu_squared import liger_relu_squared
from ...ops.glu.op import geglu, glu, swiglu
from ..inputs import MODEL, Inputs
from ..op_spec import INTERMEDIATE, Benchmark, OpSpec, Sweep

_LIMIT = 1.25


def _gate_and_up(new: Inputs) -> tuple[Tensor, Tensor]:
    return new.rows(new.intermediate), new.rows(new.intermediate)


def _packed_swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


SPECS = [
    OpSpec(
        "swiglu",
        inputs=_gate_and_up,
        ours=swiglu,
        eager=lambda gate, up: F.silu(gate) * up,
        sweep=INTERMEDIATE,
        benchmarks=(Benchmark("SwiGLU 8192 x 14336", MODEL.but(batch=4)),),
    ),
    OpSpec(
        "swiglu[packed]",
        inputs=lambda new: (new.rows(2 * new.intermediate),),
        ours=swiglu,
        eager=_packed_swiglu,
        sweep=Sweep("intermediate", (1536, 577)),
        benchmarks=(),
        on_npu=lambda npu, both: npu.npu_swiglu(both, dim=-1),
    ),
    OpSpec(
        "geglu",
        inputs=_gate_and_up,
        ours=geglu,
        eager=lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        sweep=Sweep("intermediate", (9216, 577)),
        benchmarks=(),
    ),
    OpSpec(
        "glu",
        inputs=_gate_and_up,
        ours=partial(glu, activation="gelu"),
        eager=lambda gate, up: F.gelu(gate) * up,
        sweep=Sweep("intermediate", (9216, 577)),
        benchmarks=(),
    ),
    OpSpec(
        "glu[clamped]",
        inputs=_gate_and_up,
        ours=partial(glu, activation="silu", limit=_LIMIT),
        eager=lambda gate, up: (
            F.silu(gate.where(gate <= _LIMIT, _LIMIT)) * up.where(up.abs() <= _LIMIT, _LIMIT * up.detach().sign())
        ),
        sweep=Sweep("intermediate", (2048, 577)),
        benchmarks=(),
    ),
    OpSpec(
        "liger_relu_squared",
        inputs=lambda new: (new.rows(new.intermediate),),
        ours=liger_relu_squared,
        eager=lambda x: x.relu().square(),
        sweep=Sweep("intermediate", (4096,)),
        benchmarks=(Benchmark("Squared ReLU 8192 x 16384", MODEL.but(batch=4, intermediate=16384)),),
    ),
]
