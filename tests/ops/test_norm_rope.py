from functools import partial

import pytest
import torch

import liger_kernels as lk

from ..oracle import DTYPES, LAYOUTS, check, randn, recording, strided
from . import test_rope


def eager(q, k, q_weight, k_weight, cos, sin, eps=1e-6, offset=0.0, **options):
    def normed(x, weight):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (offset + weight.to(wide))).to(x.dtype)

    return test_rope.eager(normed(q, q_weight), normed(k, k_weight), cos, sin, **options)


def inputs(device, dtype=torch.float32, weight_dtype=None, **sizes):
    q, k, cos, sin = test_rope.inputs(device, dtype, **sizes)
    return [q, k, *(randn(q.shape[-1], dtype=weight_dtype or dtype, device=device) for _ in range(2)), cos, sin]


def compare(tensors, **options):
    with recording() as names:
        check(partial(lk.rms_norm_rope, **options), partial(eager, **options), *tensors)
    return set(names)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", [None, torch.float32])
def test_dtypes(device, dtype, weight_dtype):
    assert compare(inputs(device, dtype, weight_dtype)) == {"norm_rope_kernel", "sum_parts_kernel"}


@pytest.mark.parametrize(
    ("heads", "size", "width", "options"),
    [
        ((16, 8), 128, 128, {"offset": 1.0}),
        ((37, 3), 88, 88, {"eps": 0.0}),
        ((1, 1), 2, 2, {"eps": 0.5}),
        ((5, 2), 256, 64, {}),
        ((3, 2), 23, 6, {"offset": 1.0}),
        ((4, 2), 16, 8, {"rotary_dim": 16}),
    ],
)
def test_sizes_and_options(device, tiling, heads, size, width, options):
    assert "norm_rope_kernel" in compare(inputs(device, heads=heads, size=size, width=width), **options)


def test_a_program_sums_over_many_tokens(device, target):
    target("Ascend910B1")
    q, k = (randn(2, 53, n, 8, device=device) for n in (2, 1))
    tables = [randn(1, 53, 8, device=device, grad=False) for _ in range(2)]
    compare([q, k, randn(8, device=device), randn(8, device=device), *tables], unsqueeze_dim=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    compare([t if t.dim() == 1 and layout == "expanded" else strided(t, layout) for t in inputs(device)])


@pytest.mark.parametrize("frozen", [(2,), (2, 3), (0, 1)])
def test_frozen_inputs(device, frozen):
    names = compare([t.detach() if i in frozen else t for i, t in enumerate(inputs(device))])
    assert ("sum_parts_kernel" in names) == (frozen != (2, 3))


def test_wide_heads_and_learned_tables_take_two_steps(device):
    assert {"norm_forward_kernel", "rope_kernel"} <= compare(inputs(device, heads=(1, 1), size=520))
    assert "norm_rope_kernel" not in compare([t.requires_grad_() for t in inputs(device)])


def test_no_tokens_give_zero_gradients(device):
    tensors = inputs(device, batch=0, table=(1, 3))
    gradients = torch.autograd.grad(sum(y.sum() for y in lk.rms_norm_rope(*tensors)), tensors[:4])
    torch.testing.assert_close(gradients, [torch.zeros_like(t) for t in tensors[:4]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("position", "bad", "name"),
    [
        (1, lambda k: k[..., :8], "k"),
        (2, lambda weight: weight[:8], "q_weight"),
        (3, lambda weight: None, "k_weight"),
        (3, lambda weight: weight.long(), "k_weight"),
        (5, lambda sin: sin[:, :2], "sin"),
        (6, lambda eps: -1.0, "eps"),
    ],
)
def test_bad_input_is_named(device, position, bad, name):
    arguments = [*inputs(device), 1e-6]
    arguments[position] = bad(arguments[position])
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        lk.rms_norm_rope(*arguments)
