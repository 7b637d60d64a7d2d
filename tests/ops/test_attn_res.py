"""Attention residuals at the shapes and forms that their spec leaves out."""

from functools import partial

import pytest
import torch

from liger_kernels import nn
from liger_kernels._check.op_spec import wide

from ..oracle import check, randn


def eager(V, w_query, w_norm, eps=1e-6):
    keys = torch.nn.functional.rms_norm(wide(V), V.shape[-1:], wide(w_norm), eps)
    return torch.einsum("n...,n...d->...d", (keys @ wide(w_query)).softmax(0), wide(V)).to(V.dtype)


def inputs(device, *shape, dtype=torch.float32):
    query = (torch.randn(shape[-1]) / shape[-1] ** 0.5).to(device).requires_grad_()
    return randn(*shape, dtype=dtype, device=device), query, randn(shape[-1], dtype=dtype, device=device)


@pytest.mark.parametrize("shape", [(1, 3, 20), (3, 2, 3, 70), (8, 5, 64), (33, 2, 24), (2, 40)])
def test_any_number_of_blocks(device, tiling, shape):
    check(partial(nn.liger_attn_res, eps=0.3), partial(eager, eps=0.3), *inputs(device, *shape))


@pytest.mark.parametrize(("blocks", "whole"), [(4, True), (9, False)])
def test_a_models_width(device, launches, blocks, whole):
    tensors = inputs(device, blocks, 3 if device.type == "cpu" else 700, 4096, dtype=torch.bfloat16)
    check(nn.liger_attn_res, eager, *tensors, precision=torch.finfo(torch.bfloat16).eps)
    assert ("attn_res_dots_kernel" not in launches) == (whole and device.type != "npu")


def test_a_list_of_blocks(device):
    check(lambda V, *weights: nn.liger_attn_res(list(V), *weights), eager, *inputs(device, 3, 2, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_passes_called_apart(device, dtype):
    device = device if dtype == torch.float32 else "cpu"
    V, query, norm = (tensor.detach().to(dtype).requires_grad_() for tensor in inputs(device, 3, 2, 4, 16))
    want, dh = eager(V, query, norm, 0.1), torch.randn_like(V[0])
    output, V_3d, alpha, rstd = nn.attn_res_forward(V, query, norm, 0.1)
    dV, *others = nn.attn_res_backward(dh, V_3d, query, norm, alpha, rstd)  # the forward's eps is in `rstd`
    assert alpha.shape == rstd.shape == (8, 3) and dV.shape == (3, 8, 16)
    torch.testing.assert_close((output, nn.LigerAttnResFunction.apply(V, query, norm, 0.1)), (want, want))
    torch.testing.assert_close((dV.view_as(V), *others), torch.autograd.grad(want, (V, query, norm), dh))
    with pytest.raises(ValueError, match="Alpha must have shape"):
        nn.attn_res_backward(dh, V_3d, query, norm, alpha[1:], rstd)


def test_no_tokens(device):
    V, query, norm = inputs(device, 3, 0, 8)
    nn.liger_attn_res(V, query, norm).sum().backward()
    assert V.grad.shape == V.shape and not query.grad.any()


def test_bad_arguments(device):
    V, query, norm = inputs(device, 3, 2, 8)
    for arguments, error, words in [
        (([], query, norm), ValueError, "V must be a tensor, or a list"),
        (([V[0], V[0, :1]], query, norm), ValueError, "of one shape"),
        ((V[:0], query, norm), ValueError, "V must have shape"),
        ((V, query[1:], norm), ValueError, "w_query must have shape"),
        ((V, query, None), TypeError, "w_norm must be a tensor"),
        ((V, query, norm, -1.0), ValueError, "eps"),
    ]:
        with pytest.raises(error, match=words):
            nn.liger_attn_res(*arguments)
