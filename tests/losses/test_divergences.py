"""KL, JSD and total variation of distributions that are given as they are."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import _runtime
from liger_kernels.nn import divergences as lk

from ..oracle import DTYPES, LAYOUTS, check, randn, strided

REDUCTIONS = ["batchmean", "mean", "sum", "none"]


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def pair(device, dtype=torch.float32, logs=(True, True), shape=(4, 150)):
    rows = ((2 * torch.randn(shape)).log_softmax(-1) for _ in logs)
    x, y = ((z if log else z.exp()).to(device, dtype) for z, log in zip(rows, logs, strict=True))
    return x.requires_grad_(), y


def kl(x, y, **options):
    return F.kl_div(wide(x), wide(y), **options)


def jsd_rows(log_q, log_p, beta):
    if beta in (0, 1):
        return F.kl_div(*((log_p, log_q) if beta else (log_q, log_p)), reduction="none", log_target=True).sum(-1)
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return beta * jsd_rows(log_m, log_p, 0) + (1 - beta) * jsd_rows(log_m, log_q, 0)


def jsd(x, y, labels=None, beta=0.5, ignore_index=-100):
    live = slice(None) if labels is None else labels != ignore_index
    return jsd_rows(wide(x[live]), wide(y[live]), beta).mean().to(x.dtype)


def tvd(x, y, labels=None, reduction="batchmean", ignore_index=-100):
    terms = F.l1_loss(wide(x), wide(y), reduction="none") / 2
    live = torch.ones(len(x), dtype=torch.bool, device=x.device) if labels is None else labels != ignore_index
    reduced = {"batchmean": terms[live].sum(1).mean(), "mean": terms[live].mean(), "sum": terms[live].sum()}
    return reduced.get(reduction, terms * live[:, None])


#: ours, PyTorch's, and which of the two inputs are logarithms
LOSSES = {
    "kl": (lk.LigerKLDivLossFunction.apply, partial(kl, reduction="batchmean"), (True, False)),
    "jsd": (lk.LigerJSDFunction.apply, jsd, (True, True)),
    "tvd": (lk.LigerTVDLossFunction.apply, tvd, (False, False)),
}
each_loss = pytest.mark.parametrize(("ours", "eager", "logs"), LOSSES.values(), ids=LOSSES)


@pytest.fixture(params=[True, False], ids=["kernels", "formula"])
def kernels(request, monkeypatch):
    """Whether the kernels run, or the formula that serves other devices."""
    if not request.param:
        monkeypatch.setattr(_runtime, "route", lambda *_: _runtime.REFERENCE)
    return request.param


@each_loss
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 128, 150])
def test_dtypes_and_widths(device, tiling, ours, eager, logs, dtype, width):
    check(ours, eager, *pair(device, dtype, logs, (3, width)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.filterwarnings("ignore:reduction")
def test_kl(device, kernels, reduction, log_target):
    options = {"reduction": reduction, "log_target": log_target}
    inputs = pair(device, logs=(True, log_target))
    check(lk.LigerKLDIVLoss(**options), partial(kl, **options), *inputs, kernels=kernels)


def test_kl_takes_eps_and_the_old_spelling_of_a_reduction(device, kernels):
    x, y = pair(device, logs=(True, False))
    want = y * (y.clamp(min=0.01).log() - x)
    torch.testing.assert_close(lk.liger_kl_div(x, y, reduce=False, eps=0.01), want)
    torch.testing.assert_close(lk.liger_kl_div(x, y, size_average=False, eps=0.01), want.sum())
    torch.testing.assert_close(lk.LigerKLDIVLoss(0.01)(x, y), want.mean())


@pytest.mark.parametrize("beta", [0, 0.1, 0.9, 1])
def test_jsd(device, kernels, beta):
    labels = torch.tensor([7, 0, 10**10, -5], device=device)
    check(lk.LigerJSD(beta, 7), partial(jsd, beta=beta, ignore_index=7), *pair(device), labels, kernels=kernels)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_tvd_with_ties(device, kernels, reduction):
    (x, y), labels = pair(device, logs=(False, False)), torch.tensor([1, 0, 2, 1], device=device)
    y[:, ::3] = x.detach()[:, ::3]
    eager = partial(tvd, reduction=reduction, ignore_index=0)
    check(lk.LigerTVDLoss(reduction, 0), eager, x, y, labels, kernels=kernels)


@each_loss
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_mixed_dtypes(device, ours, eager, logs, layout):
    x, y = pair(device, logs=logs)
    check(ours, eager, strided(x.bfloat16(), layout), strided(y, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_the_incoming_gradient(device, layout):
    (x, y), upstream = pair(device, logs=(True, False)), strided(randn(4, 150, device=device, grad=False), layout)
    torch.testing.assert_close(torch.autograd.grad(lk.liger_kl_div(x, y, reduce=False), x, upstream)[0], -y * upstream)


@each_loss
@pytest.mark.parametrize("frozen", [False, True])
def test_a_target_that_wants_a_gradient_gets_it(device, ours, eager, logs, frozen):
    x, y = pair(device, logs=logs)
    check(ours, eager, x.requires_grad_(not frozen), y.requires_grad_(), kernels=False)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_impossible_classes_and_ignored_rows_count_for_nothing(device, kernels, beta):
    (x, y), labels = pair(device), torch.tensor([0, 0, 0, 0, -100], device=device)
    padded = [F.pad(F.pad(z.detach(), (0, 2), value=-math.inf), (0, 0, 0, 1), value=math.nan) for z in (x, y)]
    got, want = lk.liger_jsd(padded[0].requires_grad_(), padded[1], labels, beta), jsd(x, y, beta=beta)
    torch.testing.assert_close(got, want)
    want_gradient = F.pad(torch.autograd.grad(want, x)[0], (0, 2, 0, 1))
    torch.testing.assert_close(torch.autograd.grad(got, padded[0])[0], want_gradient)


def test_disjoint_distributions(device, kernels):
    p = torch.tensor([[1.0, 0.0]], device=device)
    assert lk.liger_jsd(p.log(), (1 - p).log()).item() == pytest.approx(math.log(2))
    assert lk.liger_kl_div(p.log(), 1 - p) == lk.liger_jsd(p.log(), (1 - p).log(), beta=1) == math.inf
    assert lk.liger_kl_div(p.log(), p, eps=0) == 0


@each_loss
@pytest.mark.parametrize("side", [0, 1])
def test_nan_shows(device, kernels, ours, eager, logs, side):
    inputs = [z.detach() for z in pair(device, logs=logs)]
    inputs[side][1, 3] = math.nan
    assert ours(*inputs).isnan()


@each_loss
@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_nothing_to_average(device, kernels, ours, eager, logs, shape):
    x, y = pair(device, logs=logs, shape=shape)
    loss = ours(x, y)
    assert loss == 0 and torch.autograd.grad(loss, x)[0].shape == shape


@pytest.mark.parametrize("ours", [lk.liger_jsd, lk.liger_tvd])
def test_every_token_ignored(device, kernels, ours):
    x, y = pair(device)
    loss = ours(x, y, torch.full((4,), -100, device=device))
    assert loss == 0 and not torch.autograd.grad(loss, x)[0].any()


def test_a_loss_scale_reaches_fp16_gradients_before_they_round(device):
    x, y = (torch.tensor([[0.0, -18.0]], device=device, dtype=torch.float16) for _ in range(2))
    loss = lk.liger_kl_div(x.requires_grad_(), y, reduction="sum", log_target=True)
    assert torch.autograd.grad(loss * 32768, x)[0][0, 1].item() == pytest.approx(-32768 * math.exp(-18), rel=1e-3)


@each_loss
def test_one_pass_gives_the_loss_and_its_gradient(device, launches, ours, eager, logs):
    ours(*pair(device, logs=logs)).backward()
    assert launches == ["divergence_kernel", "scale_kernel"]


@each_loss
def test_meta_tensors_and_second_derivatives(device, ours, eager, logs):
    assert ours(*pair("meta", logs=logs)).is_meta
    x, y = pair(device, logs=logs)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours(x, y), x, create_graph=True)


def test_compiled_as_one_graph(device, launches):
    jsd = lk.LigerJSD(0.3)

    def loss(x, y, labels):
        return 3 * jsd(x, y, labels) + lk.liger_tvd(x, y, labels, "none").sum() + lk.liger_kl_div(x, y.exp())

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    (x, y), labels = pair(device), torch.tensor([1, -100, 2, 1], device=device)
    got = compiled(x, y, labels)
    assert launches.count("divergence_kernel") == 3
    want = loss(x, y, labels)
    torch.testing.assert_close(*((z, torch.autograd.grad(z, x)) for z in (got, want)))


@pytest.mark.parametrize(
    ("ours", "name", "bad"),
    [
        *((lk.liger_kl_div, "input", bad) for bad in (None, torch.ones(150), torch.ones(4, 150).long())),
        *((lk.liger_jsd, "target", bad) for bad in (None, torch.ones(4, 149), torch.ones(4, 150).long())),
        (lk.liger_tvd, "target", torch.ones(4, 150, device="meta")),
        *((lk.liger_tvd, "shift_labels", bad) for bad in ([0] * 4, torch.ones(4), torch.ones(3).long())),
        (lk.liger_jsd, "shift_labels", torch.ones(4, device="meta").long()),
        *((lk.liger_jsd, "beta", bad) for bad in (-0.1, 1.1, math.nan, torch.tensor(0.5))),
        (lk.liger_jsd, "ignore_index", None),
        (lk.liger_kl_div, "eps", -1),
        (lk.liger_tvd, "reduction", "average"),
    ],
)
def test_bad_input(device, ours, name, bad):
    arguments = dict(zip(("input", "target"), pair(device), strict=True))
    arguments[name] = bad.to(device) if isinstance(bad, torch.Tensor) and not bad.is_meta else bad
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        ours(**arguments)


def test_a_negative_probability_gives_nan_as_in_torch(device, kernels):
    x = randn(2, 5, device=device).log_softmax(-1)
    assert lk.liger_kl_div(x, x.detach()).isnan()
