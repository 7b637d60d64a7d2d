"""Both cross entropies against torch's, which `eager` dresses with Liger's options."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import liger_kernels as lk

from ..oracle import DTYPES, LAYOUTS, assert_accurate, check, randn, strided

BF16 = torch.bfloat16


def eager(logits, target, weight=None, softcap=None, lse_square_scale=0, use_token_scaling=False, **options):
    z = logits if logits.dtype == torch.float64 else logits.float()
    if softcap:
        z = softcap * torch.tanh(z / softcap)
    reduction, live = options.pop("reduction", "mean"), target != options.get("ignore_index", -100)
    weight = None if weight is None else weight.to(z)
    losses = F.cross_entropy(z, target, weight, reduction="none", **options)
    z_losses = lse_square_scale * z.logsumexp(-1).square() * live
    if reduction == "mean":
        losses, z_losses = losses / (live if weight is None else weight[target[live]]).sum(), z_losses / live.sum()
    losses = losses + z_losses
    if use_token_scaling:
        losses = losses * z.softmax(-1).gather(1, (target * live)[:, None])[:, 0].detach()
    return losses if reduction == "none" else losses.sum()


def labels(n, vocabulary, device, ignore_index=-100):
    target = torch.randint(vocabulary, (n,), device=device)
    target[1::3] = ignore_index
    target[-1] = vocabulary - 1
    return target


def head(device, dtype=torch.float32, n=7, width=16, vocabulary=100):
    weight = (randn(vocabulary, width, device=device, grad=False) / 2).to(dtype).requires_grad_()
    return randn(n, width, dtype=dtype, device=device), weight, labels(n, vocabulary, device)


def compare_plain(logits, target, weight=None, kernels=True, **options):
    def theirs(logits, target, weight):
        return eager(logits, target, weight, **options).to(logits.dtype)

    return check(partial(lk.liger_cross_entropy, **options), theirs, logits, target, weight, kernels=kernels)


def compare_fused(x, weight, target, bias=None, classes=None, kernels=True, ours=None, **options):
    def theirs(x, weight, target, bias, classes):
        return eager(F.linear(x, weight, bias), target, classes, **options)

    fused = partial(lk.liger_fused_linear_cross_entropy, **options, **(ours or {}))
    return check(fused, theirs, x, weight, target, bias, classes, kernels=kernels, precision=torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_with_a_random_upstream(device, tiling, reduction, dtype):
    compare_plain(randn(5, 300, dtype=dtype, device=device), labels(5, 300, device), reduction=reduction)
    compare_fused(*head(device, dtype), reduction=reduction, ours={"max_bytes": 1024})


OPTIONS = [
    {"label_smoothing": 0.2},
    {"softcap": 3.0},
    {"lse_square_scale": 0.01},
    {"ignore_index": 5},
    {"label_smoothing": 0.1, "softcap": 30.0, "lse_square_scale": 1e-3, "reduction": "none"},
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_options(device, tiling, options, weighted):
    x, weight, _ = head(device, n=5, vocabulary=77)
    target = labels(5, 77, device, options.get("ignore_index", -100))
    classes = torch.rand(77, device=device) + 0.5 if weighted else None
    compare_plain((x @ weight.T).detach().requires_grad_(), target, classes, **options)
    compare_fused(x, weight, target, randn(77, device=device), classes, **options)


@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_fp64_takes_the_formula(options):
    x, weight, _ = head("cpu", torch.float64)
    target, classes = labels(7, 100, "cpu", options.get("ignore_index", -100)), torch.rand(100, dtype=torch.float64)
    compare_plain((x @ weight.T).detach().requires_grad_(), target, classes, kernels=False, **options)
    compare_fused(x, weight, target, None, classes, kernels=False, ours={"max_bytes": 8192}, **options)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("softcap", [30.0, 1e9])
def test_soft_cap_in_16_bits(device, softcap, dtype):
    logits = (20 * randn(4, 90, device=device, grad=False)).to(dtype).requires_grad_()
    compare_plain(logits, labels(4, 90, device), softcap=softcap)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_token_scaling(device, reduction):
    compare_fused(*head(device, vocabulary=9), use_token_scaling=True, lse_square_scale=0.01, reduction=reduction)


@pytest.mark.parametrize("vocabulary", [1, 50257, 262144])
def test_vocabularies(device, vocabulary):
    compare_plain(randn(3, vocabulary, dtype=BF16, device=device), labels(3, vocabulary, device))
    compare_fused(*head(device, BF16, n=3, width=2, vocabulary=vocabulary))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    x, weight, target = head(device)
    target = torch.stack((target, target), 1)[:, 0]
    classes = strided(torch.rand(100, device=device), layout)
    compare_plain(strided(randn(7, 100, device=device), layout), target, classes, label_smoothing=0.1)
    compare_fused(strided(x, "padded" if layout == "expanded" else layout), strided(weight, "reversed"), target)


def test_minus_infinity(device, tiling):
    logits = torch.randn(3, 400, device=device)
    logits[:, :300] = logits[2, 350] = -torch.inf  # whole tiles of it come first
    compare_plain(logits.requires_grad_(), torch.tensor([300, 399, -100], device=device))
    assert lk.liger_cross_entropy(logits, torch.tensor([0, 399, 399], device=device)) == torch.inf
    x, weight, _ = head(device, n=3, vocabulary=400)
    compare_fused(x, weight, torch.tensor([300, 399, 351], device=device), logits[2].detach())


def test_logits_far_from_zero(device):
    compare_plain((randn(3, 50, device=device, grad=False) + 1e4).requires_grad_(), labels(3, 50, device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_row_masked_with_the_least_number(device, dtype):
    logits = torch.full(
        (2, 50), torch.finfo(dtype).min, dtype=dtype, device="cpu" if dtype == torch.float64 else device
    )
    inputs = logits.requires_grad_(), labels(2, 50, logits.device)
    check(lk.liger_cross_entropy, F.cross_entropy, *inputs, kernels=dtype != torch.float64)


@pytest.mark.parametrize("margin", [5.0, 8.0, 25.0])
def test_a_label_that_is_almost_certain_keeps_its_loss_and_gradient(device, margin):
    logits, target = torch.zeros(1, 11, device=device), torch.tensor([3], device=device)
    logits[0, 3], odds = margin, 10 * math.exp(-margin)
    loss = lk.liger_cross_entropy(logits.requires_grad_(), target)
    assert loss.item() == pytest.approx(math.log1p(odds), rel=1e-5, abs=0)
    assert torch.autograd.grad(loss, logits)[0][0, 3].item() == pytest.approx(-odds / (1 + odds), rel=1e-5, abs=0)


def test_nan_is_not_hidden(device):
    logits = torch.randn(2, 50, device=device)
    logits[0, 7] = torch.nan
    assert lk.liger_cross_entropy(logits, torch.tensor([1, 1], device=device), reduction="none").isnan().tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("n", [0, 4])
def test_every_label_ignored_or_no_rows(device, n, reduction, skip_ignored):
    x, weight, bias, logits = (randn(*shape, device=device) for shape in ((n, 8), (9, 8), (9,), (n, 9)))
    target = torch.full((n,), -100, device=device)
    fused = lk.liger_fused_linear_cross_entropy(x, weight, target, bias, reduction=reduction, skip_ignored=skip_ignored)
    loss = fused + lk.liger_cross_entropy(logits, target, reduction=reduction)
    for value in (loss, *torch.autograd.grad(loss.sum(), (x, weight, bias, logits))):
        assert torch.equal(value, torch.zeros_like(value))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reports(device, tiling, reduction):
    x, weight, target = head(device, vocabulary=300)
    weight.data[250] = weight.data[10] = x.data[0]  # a tie across tiles, which the first wins
    logits, live = (x @ weight.T).detach(), target != -100
    target[0] = 10
    options = dict.fromkeys(["return_z_loss", "return_token_accuracy", "return_predicted_tokens"], True)
    options |= {"lse_square_scale": 0.1, "reduction": reduction}
    z_loss, right = 0.1 * logits.logsumexp(-1).square() * live, (logits.argmax(-1) == target).float()
    if reduction != "none":
        z_loss, right = z_loss.sum() / (live.sum() if reduction == "mean" else 1), right.sum() / live.sum()
    plain, fused = lk.LigerCrossEntropyLoss(**options), lk.LigerFusedLinearCrossEntropyLoss(**options)
    for out in (plain(logits, target), fused(weight, x, target)):
        torch.testing.assert_close(out.loss, eager(logits, target, lse_square_scale=0.1, reduction=reduction))
        torch.testing.assert_close((out.z_loss, out.token_accuracy), (z_loss, right))
        assert torch.equal(out.predicted_tokens, logits.argmax(-1).where(live, -1))
        assert out.predicted_tokens[0] == 10


def test_loss_dtype_and_torch_s_old_arguments(device):
    logits, target = randn(4, 9, dtype=BF16, device=device), labels(4, 9, device)
    got = lk.liger_cross_entropy(logits, target, size_average=False, loss_dtype=torch.float32, in_place=True)
    torch.testing.assert_close(got, eager(logits, target, reduction="sum"))
    assert lk.liger_cross_entropy(logits, target, reduce=False).shape == (4,)


def test_class_weights_follow_the_module_and_stay_out_of_its_state():
    module = lk.LigerCrossEntropyLoss(torch.ones(3)).to("meta")
    assert module.weight.is_meta
    assert not module.state_dict()


@pytest.mark.parametrize("learning", ["x", "weight", "bias"])
def test_partly_frozen(device, learning):
    x, weight, target = head(device)
    tensors = {"x": x, "weight": weight, "bias": randn(100, device=device)}
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == learning)
    compare_fused(x, weight, target, tensors["bias"], ours={"max_bytes": 1024})


def test_tied_embeddings(device):
    _, weight, target = head(device)
    ids = torch.randint(100, (7,), device=device)
    check(
        lambda w, ids, y: lk.liger_fused_linear_cross_entropy(F.embedding(ids, w), w, y),
        lambda w, ids, y: eager(F.embedding(ids, w) @ w.T, y),
        *(weight, ids, target),
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_autocast_with_fp32_weights(device, dtype):
    def under_autocast(function):
        return torch.autocast(device.type, dtype)(function)

    def theirs(x, weight, target, bias):
        return eager(F.linear(x, weight, bias), target)

    ours = partial(lk.liger_fused_linear_cross_entropy, max_bytes=512)
    inputs = *head(device), randn(100, device=device)
    check(under_autocast(ours), under_autocast(theirs), *inputs, exact=theirs, precision=torch.finfo(dtype).eps)


def test_a_loss_scale_reaches_fp16_gradients_before_they_round(device):
    logits = torch.tensor([[0, -18, -19, 0.5]], dtype=torch.float16, device=device, requires_grad=True)
    (lk.liger_cross_entropy(logits, torch.tensor([0], device=device)) * 32768).backward()
    assert logits.grad[0, 1].item() == pytest.approx(1.88e-4, rel=0.01)


def test_grad_scaler_with_many_tokens(device):
    n = 512 if device.type == "cpu" else 16384
    x, weight, _ = head(device, n=n, width=4, vocabulary=64)
    bias = torch.zeros(64, device=device)
    bias[32:] = -12  # these classes' gradients, over n, are below fp16's least number
    target, scaler = torch.randint(32, (n,), device=device), torch.amp.GradScaler(device.type)
    exact = torch.autograd.grad(eager(F.linear(x, weight, bias), target), weight)[0]
    with torch.autocast(device.type, torch.float16):
        losses = lk.liger_fused_linear_cross_entropy(x, weight, target, bias), eager(F.linear(x, weight, bias), target)
    got, theirs = (torch.autograd.grad(scaler.scale(loss), weight)[0] / scaler.get_scale() for loss in losses)
    assert_accurate(got[32:], theirs[32:], exact[32:])
    assert (got[32:] - exact[32:]).norm() < 0.01 * exact[32:].norm()


@pytest.mark.parametrize(("chunks", "kernels"), [(1, True), (4, True), (64, True), (64, False)])
def test_fp32_sums_keep_the_weight_s_gradient_within_twice_eager_s_error(device, monkeypatch, chunks, kernels):
    if not kernels:
        monkeypatch.setattr("liger_kernels._runtime.route", lambda *tensors: lk._runtime.REFERENCE)
    x, weight, _ = head(device, BF16, n=128, vocabulary=64)
    ours = {"accum_dtype": torch.float32, "max_bytes": 128 // chunks * 64 * 2}
    target = torch.randint(64, (128,), device=device)
    double = weight.detach().double().requires_grad_()
    exact = torch.autograd.grad(eager(x.double() @ double.T, target), double)[0]
    losses = lk.liger_fused_linear_cross_entropy(x, weight, target, **ours), eager(x @ weight.T, target)
    error, allowed = ((torch.autograd.grad(loss, weight)[0] - exact).norm() for loss in losses)
    assert error <= 2 * allowed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reduction", {"reduction": "avg"}),
        ("label_smoothing", {"label_smoothing": 1.5}),
        ("softcap", {"softcap": 0.0}),
        ("lse_square_scale", {"lse_square_scale": float("nan")}),
    ],
)
def test_a_bad_option_is_named_when_the_module_is_built(name, options):
    for module in (lk.LigerCrossEntropyLoss, lk.LigerFusedLinearCrossEntropyLoss):
        with pytest.raises(ValueError, match=f"^{name}"):
            module(**options)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("input", lambda a: a["input"].long()),
        ("weight", lambda a: a["weight"][:, :3]),
        ("weight", lambda a: a["weight"].bfloat16()),
        ("target", lambda a: a["target"][:3]),
        ("target", lambda a: a["target"].float()),
        ("target", lambda a: a["target"].to("meta")),
        ("target", lambda a: torch.full_like(a["target"], 100)),
        ("target", lambda a: torch.full_like(a["target"], -1)),
        ("target", lambda a: torch.full_like(a["target"], 2**32 + 1)),
        ("bias", lambda a: a["weight"][0]),
        ("ce_weight", lambda a: a["weight"].detach()[0]),
        ("ce_weight", lambda a: a["weight"][:, 0]),
        ("accum_dtype", lambda a: torch.int8),
        ("max_bytes", lambda a: 0),
        ("chunk_mem_const", lambda a: 0),
    ],
)
def test_bad_input_is_named(device, name, change):
    arguments = dict(zip(("input", "weight", "target"), head(device), strict=True))
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        lk.liger_fused_linear_cross_entropy(**arguments | {name: change(arguments)})


def test_a_bad_label_without_a_wait_is_an_assertion(monkeypatch):
    monkeypatch.setattr("liger_kernels._runtime.device.may_wait", lambda device: False)
    with pytest.raises(RuntimeError, match=r"^target holds a label"):
        lk.liger_cross_entropy(torch.randn(2, 7), torch.tensor([1, 7]))
