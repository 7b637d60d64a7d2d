import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from liger_kernels.nn import attention
from liger_kernels.nn.attention import liger_fused_neighborhood_attention as neighborhood
from liger_kernels.nn.attention import liger_multi_token_attention as multi_token

from ..oracle import DTYPES, LAYOUTS, check, randn, strided
from .test_softmax import sparsemax


def dense_multi_token(scores, weight, bias=None, stride=1, padding=(0, 0), dilation=(1, 1), groups=1, sparse=False):
    at = torch.arange(scores.shape[-1], device=scores.device)
    scores = torch.where(at[:, None] >= at, scores, -math.inf)
    p, past = sparsemax(scores) if sparse else scores.softmax(-1), dilation[0] * (weight.shape[2] - 1)
    p = F.pad(p, (padding[1], padding[1], past, 2 * padding[0] - past))
    return F.conv2d(p, weight, bias, stride, 0, dilation, groups).tril()


def dense_neighborhood(q, k, v, kernel_size=7, dilation=1, scale=None):
    at = torch.arange(q.shape[2], device=q.device)
    apart = (at[:, None] - at).abs()
    near = (apart <= kernel_size // 2 * dilation) & (apart % dilation == 0)
    scores = q @ k.mT * (scale or max(q.shape[3], 1) ** -0.5)
    return scores.masked_fill(~near, -math.inf).softmax(-1) @ v


def compare(ours, eager, *inputs, kernels=True, precision=None, **options):
    check(partial(ours, **options), partial(eager, **options), *inputs, kernels=kernels, precision=precision)


def qkv(*shape, **options):
    return [randn(*shape, **options) for _ in range(3)]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_multi_token_dtypes(device, dtype, sparse):
    new = partial(randn, dtype=dtype, device="cpu" if dtype == torch.float64 else device)
    inputs = new(2, 2, 37, 37), new(4, 2, 3, 3), new(4)
    compare(multi_token, dense_multi_token, *inputs, padding=(1, 1), sparse=sparse, kernels=dtype != torch.float64)


@pytest.mark.parametrize(("tokens", "sparse"), [(1, False), (9, False), (9, True), (67, False)])
def test_multi_token_lengths(device, tiling, tokens, sparse):
    inputs = randn(1, 2, tokens, tokens, device=device), randn(2, 2, 3, 3, device=device)
    compare(multi_token, dense_multi_token, *inputs, padding=(1, 1), sparse=sparse)


def test_sparse_multi_token_in_column_tiles(device, target):
    target("Ascend910B1", 4096)
    inputs = randn(1, 1, 67, 67, device=device), randn(1, 1, 1, 3, device=device)
    compare(multi_token, dense_multi_token, *inputs, padding=(0, 1), sparse=True)


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((1, 1), {}),
        ((3, 3), {}),
        ((2, 5), {"padding": (3, 2)}),
        ((3, 3), {"padding": (1, 1), "stride": 2}),
        ((3, 3), {"padding": (2, 1), "dilation": (2, 1), "groups": 2}),
    ],
)
def test_multi_token_options(device, window, options):
    module = attention.LigerMultiTokenAttention(2, 4, window, **options).to(device)
    assert not module.bias.any()

    def ours(scores, weight, bias):
        return torch.func.functional_call(module, {"weight": weight, "bias": bias}, scores)

    inputs = (randn(*shape, device=device) for shape in ((1, 2, 10, 10), module.weight.shape, (4,)))
    check(ours, partial(dense_multi_token, **options), *inputs)


@pytest.mark.parametrize(
    ("tokens", "window", "options"),
    [
        (1, (1, 1), {}),
        (9, (3, 3), {"sparse": True}),
        (6, (2, 5), {"padding": (3, 4)}),
        (13, (3, 2), {"padding": (1, 0), "dilation": (4, 3)}),
    ],
)
def test_multi_token_with_a_window_for_each_head(device, launches, tokens, window, options):
    inputs = (randn(*shape, device=device) for shape in ((2, 2, tokens, tokens), (2, 1, *window), (2,)))
    compare(multi_token, dense_multi_token, *inputs, groups=2, **options)
    assert "convolution_kernel" in launches


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_multi_token_strides(device, layout, groups):
    scores = strided(randn(2, 2, 6, 6, device=device), layout)
    weight = strided(randn(2, 2 // groups, 3, 3, device=device, grad=False), layout)
    compare(multi_token, dense_multi_token, scores, weight, padding=(1, 1), groups=groups)


@pytest.mark.parametrize(("sparse", "groups"), [(False, 1), (True, 1), (False, 2)])
def test_multi_token_sees_no_future(device, sparse, groups):
    scores, weight = randn(1, 2, 20, 20, device=device, grad=False), randn(2, 2 // groups, 3, 3, device=device)
    changed = scores + torch.full_like(scores, math.nan).triu(1)
    changed[:, :, 12:] *= 0.01
    want, got = (
        multi_token(x.requires_grad_(), weight, padding=1, groups=groups, sparse=sparse)[:, :, :12]
        for x in (scores, changed)
    )
    assert torch.equal(got, want)
    (grad,) = torch.autograd.grad(got.sum(), changed)
    assert grad.any()
    assert not grad.triu(1).any()
    assert not grad[:, :, 12:].any()


@pytest.mark.parametrize("groups", [1, 2])
def test_multi_token_under_autocast_and_with_no_batch(device, groups):
    scores, weight = randn(1, 2, 9, 9, dtype=torch.bfloat16, device=device), randn(2, 2 // groups, 3, 3, device=device)
    ours, eager = (torch.autocast(device.type, torch.bfloat16)(f) for f in (multi_token, dense_multi_token))
    compare(ours, eager, scores, weight, padding=(1, 1), groups=groups, precision=2**-7)
    compare(multi_token, dense_multi_token, randn(0, 2, 9, 9, device=device), weight, groups=groups, kernels=False)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_neighborhood_dtypes(device, dtype):
    inputs = qkv(1, 2, 21, 24, dtype=dtype, device="cpu" if dtype == torch.float64 else device)
    compare(neighborhood, dense_neighborhood, *inputs, kernel_size=5, dilation=2, kernels=dtype != torch.float64)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 1, 1, 1), {}),
        ((1, 2, 5, 8), {"kernel_size": 1}),
        ((1, 1, 3, 8), {"kernel_size": 9}),
        ((1, 1, 19, 8), {"kernel_size": 4, "dilation": 7, "scale": -0.7}),
        ((1, 1, 4, 8), {"kernel_size": 5, "dilation": 2**30}),
        ((1, 1, 5, 150), {"kernel_size": 3}),
    ],
)
def test_neighborhood_windows(device, tiling, shape, options):
    compare(neighborhood, dense_neighborhood, *qkv(*shape, device=device), **options)


@pytest.mark.parametrize("size", [1024, 1025])
def test_the_widest_heads_take_the_formula(device, size):
    compare(neighborhood, dense_neighborhood, *qkv(1, 1, 4, size, device=device), kernel_size=3, kernels=size <= 1024)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_neighborhood_strides(device, layout):
    q, k, v = qkv(2, 2, 5, 6, device=device)
    compare(neighborhood, dense_neighborhood, strided(q, layout), k, strided(v, layout), kernel_size=3)
    k, dy = strided(k, layout), strided(torch.randn_like(q), layout)
    both = (torch.autograd.grad(f(q, k, v, 3), (q, k, v), dy) for f in (neighborhood, dense_neighborhood))
    torch.testing.assert_close(*both)


@pytest.mark.parametrize("learning", range(3))
def test_neighborhood_partly_frozen(device, learning):
    inputs = (randn(1, 1, 6, 8, device=device, grad=i == learning) for i in range(3))
    compare(neighborhood, dense_neighborhood, *inputs, kernel_size=3)


def test_neighborhood_mixed_dtypes_give_the_query_s(device):
    def eager(q, k, v):
        return dense_neighborhood(q, k.to(q), v.to(q))

    inputs = (randn(1, 1, 9, 8, dtype=dtype, device=device) for dtype in DTYPES)
    check(torch.autocast(device.type, torch.bfloat16)(neighborhood), eager, *inputs)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (1, 2, 0, 8), (1, 2, 3, 0)])
def test_neighborhood_empty(device, shape):
    check(neighborhood, dense_neighborhood, *qkv(*shape, device=device), kernels=False)
    check(neighborhood, dense_neighborhood, *qkv(*shape, dtype=torch.float64), kernels=False)


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [t.untyped_storage().nbytes() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "formula"])
def test_neighborhood_holds_no_square_of_the_sequence(device, dtype):
    inputs = qkv(1, 1, 512, 8, dtype=dtype, device=device if dtype == torch.float32 else "cpu")
    with Largest() as ours:
        neighborhood(*inputs, 3, 2).sum().backward()
    with Largest() as dense:
        dense_neighborhood(*inputs, 3, 2).sum().backward()
    assert inputs[0].nbytes <= ours.nbytes < 2 * inputs[0].nbytes < 512 * 512 <= dense.nbytes


def test_the_neighborhood_layer(device):
    layer = attention.LigerFusedNeighborhoodAttentionLayer(12, 3, 3, 2, layer_norm_eps=0.1, scale=0.3).to(device)
    names = [f"attention.{name}_proj" for name in ("q", "k", "v", "out")] + ["layer_norm"]
    keys = [f"{name}.{part}" for name in names for part in ("weight", "bias")]
    assert list(layer.state_dict()) == keys
    state = {key: torch.randn_like(value) / 3 for key, value in layer.state_dict().items()}
    layer.load_state_dict(state)

    def eager(x):
        p = [value.to(x) for value in state.values()]
        normed = F.layer_norm(x, (12,), p[8], p[9], 0.1)
        q, k, v = (F.linear(normed, p[i], p[i + 1]).view(2, 7, 3, 4).transpose(1, 2) for i in (0, 2, 4))
        return x + F.linear(dense_neighborhood(q, k, v, 3, 2, 0.3).transpose(1, 2).reshape(2, 7, 12), p[6], p[7])

    check(layer, eager, randn(2, 7, 12, device=device))


def test_dropout_acts_in_training_alone(device):
    layer = attention.LigerFusedNeighborhoodAttentionLayer(4, 1, 3, dropout=1.0).to(device)
    x = randn(1, 3, 4, device=device)
    assert torch.equal(layer(x), x)
    assert torch.equal(layer.attention(x), layer.attention.out_proj.bias.expand_as(x))
    assert not torch.equal(layer.eval()(x), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi-token", "neighborhood"])
def test_compiled_once_for_all_lengths(device, name):
    def inputs(n):
        if name == "multi-token":
            return randn(2, 2, n, n, device=device), randn(2, 2, 3, 3, device=device)
        return [x.transpose(1, 2) for x in qkv(2, n, 3, 8, device=device)]

    pair = (multi_token, dense_multi_token) if name == "multi-token" else (neighborhood, dense_neighborhood)
    ours, eager = (partial(f, padding=(1, 1)) if name == "multi-token" else f for f in pair)
    compiled = torch.compile(lambda *inputs: ours(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for n, stance in ((6, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance), torch._functorch.config.patch(donated_buffer=False):
            check(compiled, eager, *inputs(n))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scores", lambda x, w: multi_token(x[0], w)),
        ("scores", lambda x, w: multi_token(x[:, :, :3], w)),
        ("scores", lambda x, w: multi_token(x, w, dilation=2)),
        ("weight", lambda x, w: multi_token(x, None)),
        ("weight", lambda x, w: multi_token(x, w, groups=2)),
        ("weight", lambda x, w: multi_token(x, w.half())),
        ("weight", lambda x, w: multi_token(x, w[:, :, :0])),
        ("bias", lambda x, w: multi_token(x, w, w[0, 0, 0])),
        ("stride", lambda x, w: multi_token(x, w, stride=0)),
        ("padding", lambda x, w: multi_token(x, w, padding="same")),
        ("groups", lambda x, w: attention.LigerMultiTokenAttention(3, 4, 1, groups=2)),
        ("query", lambda x, w: neighborhood(x[0], x[0], x[0])),
        ("key", lambda x, w: neighborhood(x, x[:, :1], x)),
        ("key", lambda x, w: neighborhood(x, x.to("meta"), x)),
        ("value", lambda x, w: neighborhood(x, x, None)),
        ("kernel_size", lambda x, w: neighborhood(x, x, x, 0)),
        ("dilation", lambda x, w: neighborhood(x, x, x, 3, 1.5)),
        ("scale", lambda x, w: neighborhood(x, x, x, scale=w.sum())),
        ("hidden_size", lambda x, w: attention.LigerFusedNeighborhoodAttention(10, 3)),
        ("kernel_size", lambda x, w: attention.LigerFusedNeighborhoodAttention(8, 2, 4)),
        ("hidden_states", lambda x, w: attention.LigerFusedNeighborhoodAttention(4, 2)(x)),
        ("attention_mask", lambda x, w: attention.LigerFusedNeighborhoodAttention(4, 2)(x[0], x)),
    ],
)
def test_bad_input_is_named(device, name, call):
    with pytest.raises(
        NotImplementedError if name == "attention_mask" else (TypeError, ValueError), match=rf"^{name}\b"
    ):
        call(randn(1, 2, 4, 4, device=device), randn(2, 2, 3, 3, device=device))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_left_padding_gives_the_unpadded_result(device, tiling, dtype, sparse):
    device = "cpu" if dtype == torch.float64 else device
    scores, weight = (randn(*shape, dtype=dtype, device=device) for shape in ((1, 2, 5, 5), (2, 2, 3, 3)))
    padded = F.pad(F.pad(scores, (0, 0, 2, 0)), (2, 0), value=-math.inf)
    got, want = (
        (y, *torch.autograd.grad(y.square().sum(), (scores, weight)))
        for y in (
            multi_token(padded, weight, padding=1, sparse=sparse)[..., 2:, 2:],
            dense_multi_token(scores, weight, padding=(1, 1), sparse=sparse),
        )
    )
    torch.testing.assert_close(got, want)
