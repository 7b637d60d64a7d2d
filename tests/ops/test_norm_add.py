"""The norms that meet a residual: after a sublayer, and beside the residual that they read."""

import pytest
import torch
import torch.nn.functional as F

from liger_kernels.ops.norm.op import add_norm, norm_add, norm_of_residual
from liger_kernels.ops.norm.reference import NormOptions

from ..fused.test_nodes import OPTIONS, normed
from ..oracle import DTYPES, check, randn, strided

CENTERED = NormOptions(1e-5, rounding="gemma", subtract_mean=True)


def ours(x, residual, weight, factor):
    return norm_add(x, residual, weight, OPTIONS, factor)


def eager(x, residual, weight, factor):
    total = residual + normed(x, weight)
    return total if factor is None else total * factor


def inputs(device, dtype=torch.float32, width=40, scaled=True):
    rows = (randn(2, 5, width, dtype=dtype, device=device) for _ in range(2))
    factor = torch.full((1,), -1.75, dtype=dtype, device=device) if scaled else None
    return *rows, randn(width, dtype=dtype, device=device), factor


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scaled", [False, True])
def test_values_and_gradients(device, dtype, scaled):
    check(ours, eager, *inputs(device, dtype, scaled=scaled))


def test_wide_strided_rows(device, tiling):
    x, residual, *rest = inputs(device, width=333)
    check(ours, eager, strided(x, "reversed"), residual[:1].detach().expand_as(x), *rest)


def test_a_wider_residual_widens_the_result(device):
    x, _, weight, factor = inputs(device, torch.bfloat16)
    check(ours, eager, x, randn(*x.shape, device=device), weight, factor, precision=2**-7)


def test_each_direction_is_one_pass(device, launches):
    x, residual, weight, factor = inputs(device)
    ours(x, residual, weight.detach(), factor).sum().backward()
    assert launches == ["norm_forward_kernel", "norm_backward_kernel"]


def test_a_factor_that_is_trained_gets_its_gradient(device):
    *rest, factor = inputs(device)
    check(ours, eager, *rest, factor.requires_grad_(), kernels=False)


def test_a_factor_of_several_numbers_is_refused(device):
    *rest, factor = inputs(device)
    with pytest.raises(ValueError, match="factor"):
        ours(*rest, factor.repeat(40))


def test_layer_norm_of_a_sum_and_of_a_residual(device, tiling):
    x, residual, weight, _ = inputs(device, width=333)
    bias = randn(333, device=device)

    def layer_norm(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias), x

    check(lambda x, w, b: norm_of_residual(x, w, CENTERED, b), layer_norm, x, weight, bias)
    of_sum = (lambda x, r, w, b: add_norm(x, r, w, CENTERED, b)), (lambda x, r, w, b: layer_norm(x + r, w, b))
    check(*of_sum, x, residual, weight, bias)
