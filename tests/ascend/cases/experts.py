"""The experts' kernels at the sizes of real models, which the specs' few narrow experts do not reach."""

from functools import partial

import torch

from liger_kernels.ops.expert_gate.op import expert_gate
from liger_kernels.ops.expert_gate.reference import IDENTITY, Gate, Rows
from liger_kernels.ops.grouped_matmul.op import grouped_matmul
from liger_kernels.ops.routing import op as routing

from .case import Case


def sorted_tokens(new, rows, size):
    n_experts, n_choices, width = size
    x = new(rows, width)
    places = routing.sort(new(rows, n_choices, dtype=torch.int64), n_experts, like=x).places
    routing.sort(new(rows, n_choices, dtype=torch.int32), n_experts, like=x)
    return routing.spread(x, places, all_placed=False)


def gated(gate, biased, new, rows, size):
    (width,), n_experts = size, 32
    width *= 1 if gate.packing == "gate alone" else 2
    bias, experts = (new(n_experts, width), new(rows + 1, dtype=torch.int64)) if biased else (None, None)
    known = Rows(new(n_experts, dtype=torch.int32), new(rows + 1), experts)
    return expert_gate(new(rows, width), bias, known, gate, all_rows=False)


def multiplied(new, rows, size):
    n_experts, inputs, outputs = size
    weight = new(n_experts, outputs, inputs).mT
    return grouped_matmul(new(rows, inputs), weight, new(n_experts, dtype=torch.int32), all_rows=False)


CASES = [
    Case("experts_routing", sorted_tokens, [(128, 8, 2048), (1, 1, 1), (32, 4, 2880), (384, 10, 577), (512, 2, 7168)]),
    Case("experts_matmul", multiplied, [(128, 2048, 1536), (1, 1, 1), (5, 577, 16), (32, 16, 2880)]),
    Case("experts_swiglu", partial(gated, Gate("silu"), False), [(768,), (577,), (1,), (14336,)]),
    Case("experts_geglu", partial(gated, Gate("gelu_tanh"), False), [(704,)]),
    Case("experts_clamped", partial(gated, Gate("silu", limit=10.0), False), [(2048,)]),
    Case("experts_gpt_oss", partial(gated, Gate("quick_gelu", "interleaved", 7.0, 1.0), True), [(2880,), (577,)]),
    Case("experts_relu2", partial(gated, Gate("relu2", "gate alone"), False), [(1856,)]),
    Case("experts_own_gate", partial(gated, IDENTITY, True), [(2048,)]),
]
