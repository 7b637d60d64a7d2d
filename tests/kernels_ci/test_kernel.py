"""A build alone, through `kernels`: values and gradients against torch, and proof that Triton computed them."""

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from torch.nn import functional as F

from ..hub.programs.watch import assert_close, best_device, launches

pytestmark = pytest.mark.kernels_ci

DEVICE = best_device()
TOKENS, WIDTH, VOCABULARY, EPS = 5, 40, 70, 1e-5


def randn(*shape):
    return torch.randn(shape).to(DEVICE).requires_grad_()


def assert_matches(kernel, ours, reference, inputs, phases=("forward", "backward")):
    expected = reference(*inputs)
    upstream = torch.randn_like(expected)
    with launches(kernel) as record:
        result = ours(*inputs)
        gradients = torch.autograd.grad(result, inputs, upstream)
    assert_close((result, gradients), (expected, torch.autograd.grad(expected, inputs, upstream)))
    assert {phase for _, phase in record} >= set(phases)


def test_rms_norm(kernel):
    assert_matches(
        kernel,
        lambda x, weight: kernel.rms_norm(x, weight, EPS),
        lambda x, weight: F.rms_norm(x, (WIDTH,), weight, EPS),
        (randn(TOKENS, WIDTH), randn(WIDTH)),
    )


def test_layer_norm(kernel):
    assert_matches(
        kernel,
        lambda x, weight, bias: kernel.layer_norm(x, weight, bias, EPS),
        lambda x, weight, bias: F.layer_norm(x, (WIDTH,), weight, bias, EPS),
        (randn(TOKENS, WIDTH), randn(WIDTH), randn(WIDTH)),
    )


def test_swiglu(kernel):
    inputs = (randn(TOKENS, WIDTH), randn(TOKENS, WIDTH))
    assert_matches(kernel, kernel.swiglu, lambda gate, up: F.silu(gate) * up, inputs)


def test_rope(kernel):
    angles = torch.randn(1, TOKENS, WIDTH // 2).repeat(1, 1, 2).to(DEVICE)
    cos, sin = angles.cos(), angles.sin()

    def reference(q, k):
        heads = torch.cat((q, k), dim=1)
        first, second = heads.chunk(2, dim=-1)
        return heads * cos + torch.cat((-second, first), dim=-1) * sin

    inputs = (randn(1, 4, TOKENS, WIDTH), randn(1, 2, TOKENS, WIDTH))
    assert_matches(kernel, lambda q, k: torch.cat(kernel.rope(q, k, cos, sin), dim=1), reference, inputs)


def test_fused_linear_cross_entropy(kernel):
    target = torch.tensor([3, -100, 0, VOCABULARY - 1, 17], device=DEVICE)
    assert_matches(
        kernel,
        lambda x, weight: kernel.liger_fused_linear_cross_entropy(x, weight, target),
        lambda x, weight: F.cross_entropy(F.linear(x, weight), target),
        (randn(TOKENS, WIDTH), randn(VOCABULARY, WIDTH)),
        phases=("forward",),  # It computes the gradients there too.
    )


def test_the_rms_norm_layer(kernel, source):
    @use_kernel_forward_from_hub("RMSNorm")
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(randn(WIDTH))
            self.variance_epsilon = EPS

        def forward(self, hidden_states):
            x = hidden_states.float()
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
            return self.weight * x.to(hidden_states.dtype)

    norm = Norm()
    repository = LayerRepository(layer_name="LigerRMSNorm", **source)
    with use_kernel_mapping({"RMSNorm": dict.fromkeys((DEVICE.type, "rocm"), repository)}, inherit_mapping=False):
        kernelize(norm, mode=Mode.TRAINING, use_fallback=False)
    assert_matches(
        kernel,
        lambda x, weight: norm(x),
        lambda x, weight: F.rms_norm(x, (WIDTH,), weight, EPS),
        (randn(TOKENS, WIDTH), norm.weight),
    )
