import math

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import nn as liger
from liger_kernels.nn import liger_softmax, liger_sparsemax

from ..oracle import DTYPES, LAYOUTS, assert_accurate, check, randn, strided


def softmax(x):
    return x.softmax(-1)


def sparsemax(x, dim=-1):
    """Bisection finds the support, and the threshold follows from that."""
    exact = x.detach().cpu().double()
    exact = exact - exact.amax(dim, keepdim=True)
    low = torch.full_like(exact.sum(dim, keepdim=True), -1)
    for step in range(1, 45):
        low = low + 0.5**step * ((exact - low - 0.5**step).clamp(min=0).sum(dim, keepdim=True) >= 1)
    support, z = (exact > low + 1e-12).to(x.device), x.to(torch.promote_types(x.dtype, torch.float32))
    z = torch.where(support, z - z.detach().amax(dim, keepdim=True), 0)
    return ((z - (z.sum(dim, keepdim=True) - 1) / support.sum(dim, keepdim=True)) * support).to(x.dtype)


both = pytest.mark.parametrize(
    ("ours", "eager"), [(liger_softmax, softmax), (liger_sparsemax, sparsemax)], ids=["softmax", "sparsemax"]
)


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, tiling, ours, eager, dtype):
    check(ours, eager, randn(4, 300, dtype=dtype, device=device))


@both
@pytest.mark.parametrize("shape", [(1,), (70, 1), (2, 19, 7), (3, 128), (3, 129)])
def test_shapes(device, tiling, ours, eager, shape):
    check(ours, eager, randn(*shape, device=device))


@both
def test_a_row_wider_than_any_tile(device, ours, eager):
    check(ours, eager, randn(2, 20001, device=device))


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, ours, eager, layout):
    x, dy = (strided(randn(2, 3, 50, device=device), layout) for _ in range(2))
    check(ours, eager, x)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, dy) for f in (ours, eager)))


@both
@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (0.1, 1e4), (30, -1e6), (1e30, 0), (0, -3.4e38)])
def test_scales(device, tiling, ours, eager, scale, shift):
    check(ours, eager, (scale * randn(3, 200, device=device, grad=False) + shift).requires_grad_())


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_that_are_not_finite(device, tiling, ours, eager, dtype):
    x = randn(6, 200, dtype=dtype, device=device if dtype == torch.float32 else "cpu", grad=False)
    x[0, :150], x[1, 5:], x[2], x[3, 170], x[4, 3] = -math.inf, -math.inf, -math.inf, math.nan, math.inf
    y = ours(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, torch.randn_like(y))
    assert torch.equal(y.isnan(), x.softmax(-1).isnan())
    if dtype == torch.float32:  # the kernels pass a NaN on to the gradient, where a loss scaler looks for it
        assert torch.equal(dx.isnan(), y.isnan())
    check(ours, eager, x.detach()[[0, 1, 5]].requires_grad_(), kernels=dtype == torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dominant_entry_keeps_its_gradient(device, tiling, dtype):
    x, dy = (randn(3, 200, dtype=dtype, device=device, grad=False) for _ in range(2))
    x[0, 7], x[1, 150], x[2, 199] = 12, 20, 28
    exact = x.cpu().double().requires_grad_()
    (want,) = torch.autograd.grad(exact.softmax(-1), exact, dy.cpu().double())
    (got,) = torch.autograd.grad(liger_softmax(x.requires_grad_()), x, dy)
    error = (got.cpu() - want).abs().amax(-1) / want.abs().amax(-1)
    assert error.max() < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_entry_on_the_threshold_gets_no_gradient(device, dtype):
    x = torch.tensor([[1, 0, 0, -1], [0.5, 0.25, 0.25, 0]], dtype=dtype)
    x = x.to(device if dtype == torch.bfloat16 else "cpu").requires_grad_()
    (dx,) = torch.autograd.grad(liger_sparsemax(x), x, torch.tensor([1.0, 2, 6, 9]).expand(2, 4).to(x))
    assert dx.tolist() == [[0, 0, 0, 0], [-2, -1, 3, 0]]


def test_a_threshold_that_takes_many_steps(device):
    gaps = torch.tensor([math.factorial(k) / math.factorial(11) for k in range(11)])
    x = torch.cat((torch.zeros(1), -0.5 - 4 * gaps, -torch.rand(3000).sqrt()))
    check(liger_sparsemax, sparsemax, x.to(device).requires_grad_())


@pytest.mark.parametrize("dim", [0, 1, 2, -2])
def test_sparsemax_along_any_axis(device, dim):
    check(liger.LigerSparsemax(dim), lambda x: sparsemax(x, dim), randn(3, 4, 5, device=device))


@pytest.mark.parametrize("ours", [liger.LigerSoftmax(), liger.LigerSparsemax()])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_empty(device, ours, shape, dtype):
    check(ours, softmax, randn(*shape, dtype=dtype, device=device if dtype == torch.float32 else "cpu"), kernels=False)


@both
def test_autocast_keeps_the_dtype_and_a_loss_scale_passes(device, ours, eager):
    x = randn(3, 90, dtype=torch.float16, device=device)
    dy, exact = 4096 * torch.randn_like(x), x.detach().cpu().double().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.float16
    pairs = (y, x), (eager(x), x), (eager(exact), exact)
    assert_accurate(*(torch.autograd.grad(out, leaf, dy.to(out))[0] for out, leaf in pairs))


@both
def test_compiled_once_for_all_shapes(device, ours, eager):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in (((3, 20), "default"), ((5, 33), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(compiled, eager, randn(*shape, device=device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_embedding(device, dtype, index_dtype):
    indices = torch.randint(9, (5, 7), dtype=index_dtype, device=device).T
    weight = strided(randn(11, 6, dtype=dtype, device=device), "stepped")

    def exact(weight, indices):
        return F.one_hot(indices.long(), 11).to(weight) @ weight

    check(
        liger.LigerEmbeddingFunction.apply,
        lambda w, i: F.embedding(i, w),
        weight,
        indices,
        exact=exact,
        forward_kernel=False,
    )
    assert liger.LigerEmbeddingFunction.apply(weight, indices[:0]).shape == (0, 5, 6)


@pytest.mark.parametrize("padding_idx", [None, 3])
def test_embedding_of_frequent_indices(device, tiling, padding_idx):
    """Their tokens start and end on, before and after the ends of the runs that are summed ahead."""
    counts = torch.tensor([32, 0, 31, 98, 1, 30, 64, 5, 40])
    indices = torch.arange(9).repeat_interleave(counts)[torch.randperm(301)].to(device)
    table = randn(10, 300, device=device)
    check(
        liger.LigerEmbeddingFunction.apply,
        lambda w, i, padding: F.embedding(i, w, padding),
        table,
        indices,
        padding_idx,
        forward_kernel=False,
    )


@pytest.mark.parametrize("padding_idx", [2, -3])
def test_the_padding_row_is_zero_and_stays_so(device, padding_idx):
    module = liger.LigerEmbedding(5, 3, padding_idx).to(device)
    y = module(torch.tensor([2, 0, 2, 0, 4], device=device))
    y.sum().backward()
    assert not y._is_view()  # FSDP2 warns of a view
    assert y.any(1).tolist() == [False, True, False, True, True]
    assert module.weight.grad[:, 0].tolist() == [2, 0, 0, 0, 1]
    assert list(module.state_dict()) == ["weight"]


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_is_an_error(index):
    """On the CPU, since an accelerator's assertion would end the process."""
    module = liger.LigerEmbedding(5, 3)
    with pytest.raises(ValueError, match=r"^indices"):
        module(torch.tensor([0, index]))
    with pytest.raises(RuntimeError, match=r"^indices"):
        torch.compile(module, fullgraph=True, backend="aot_eager")(torch.tensor([0, index]))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda x: liger_softmax(x.long())),
        ("x", lambda x: liger_softmax(x[0, 0])),
        ("input", lambda x: liger_sparsemax(None)),
        ("dim", lambda x: liger_sparsemax(x, 2)),
        ("dim", lambda x: liger_sparsemax(x, -1.0)),
        ("embeddings", lambda x: liger.LigerEmbeddingFunction.apply(x[0], x.long())),
        ("indices", lambda x: liger.LigerEmbeddingFunction.apply(x, x)),
        ("indices", lambda x: liger.LigerEmbeddingFunction.apply(x, x.long().to("meta"))),
        ("padding_idx", lambda x: liger.LigerEmbedding(4, 2, 4)),
        ("padding_idx", lambda x: liger.LigerEmbeddingFunction.apply(x, x.long() * 0, 2)),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(randn(2, 8, device=device))
