"""The divergences that are fused with a head, and distillation."""
# ruff: noqa: F811 (the `kernels` fixture is imported)

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from liger_kernels import _runtime as rt
from liger_kernels.nn import distillation
from liger_kernels.nn import divergences as lk

from ..oracle import DTYPES, LAYOUTS, assert_accurate, check, randn, strided
from .test_divergences import jsd_rows, kernels, wide  # noqa: F401

FEW = 2400  # bytes for a few tokens
NAMES = "student_input student_weight teacher_input teacher_weight true_labels student_bias teacher_bias".split()


def heads(device, dtype=torch.float32, tokens=(5,), classes=75, teacher_classes=None):
    def head(width, classes, grad):
        tensors = torch.randn(*tokens, width), torch.randn(classes, width) / 2, torch.randn(classes)
        return [t.to(device, dtype).requires_grad_(grad) for t in tensors]

    (x, weight, bias), (y, y_weight, y_bias) = head(8, classes, True), head(12, teacher_classes or classes, False)
    labels = torch.randint(classes, tokens, device=device)
    labels.view(-1)[1::4] = -100
    return [x, weight, y, y_weight, labels, bias, y_bias]


def distil(x, weight, y, y_weight, labels, bias=None, y_bias=None, hard=0.5, soft=0.5, beta=0.5, heat=1, cosine=False):
    live = labels != -100
    x, y = wide(F.linear(x, weight, bias))[live], wide(F.linear(y, y_weight, y_bias))[live]
    entropy, x = F.cross_entropy(x, labels[live]), F.pad(x, (0, y.shape[1] - x.shape[1]))
    if cosine:
        rows = beta * (1 - (F.normalize(x) * F.normalize(y)).sum(-1))
    else:
        rows = jsd_rows((x / heat).log_softmax(-1), (y / heat).log_softmax(-1), beta)
    return soft * rows.mean() + hard * entropy


def fused_kl(x, weight, target, labels, reduction="batchmean", temperature=1):
    log_q = (wide(F.linear(x, weight)) / temperature).log_softmax(-1)
    return F.kl_div(log_q[labels != -100], wide(target)[labels != -100], reduction=reduction)


def for_kl(x, weight, y, y_weight, labels, *_):
    return [x, weight, wide(F.linear(y, y_weight)).softmax(-1), labels]


#: ours, PyTorch's, and its inputs from those of `heads`
LOSSES = {
    "kl": (lk.LigerFusedLinearKLDivLoss, fused_kl, for_kl),
    "jsd": (lk.LigerFusedLinearJSD, partial(distil, hard=0, soft=1), lambda *inputs: list(inputs[:5])),
    "jsd + hard": (distillation.LigerFusedLinearJSDLoss, distil, lambda *inputs: list(inputs)),
    "cosine + hard": (distillation.LigerFusedLinearCosineSimilarityLoss, partial(distil, cosine=True), lambda *t: [*t]),
}
each_loss = pytest.mark.parametrize(("ours", "eager", "pick"), LOSSES.values(), ids=LOSSES)


class Watch(TorchDispatchMode):
    """The shapes of the matmuls' results."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.shapes.append(tuple(result.shape))
        return result


@each_loss
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, tiling, ours, eager, pick, dtype):
    check(ours(), eager, *pick(*heads(device, dtype, (3,))), precision=torch.finfo(dtype).eps)


@each_loss
@pytest.mark.parametrize("ignored", [False, True])
def test_chunks(device, kernels, ours, eager, pick, ignored):
    inputs = heads(device, tokens=(9,), classes=128)
    inputs[4] = inputs[4] if ignored else inputs[4].clamp(min=0)
    inputs, loss = pick(*inputs), ours(max_bytes=FEW)
    with Watch() as watch:
        loss(*inputs)
    assert max(rows for rows, width in watch.shapes if width == 128) * 128 * 4 <= FEW
    check(loss, eager, *inputs, kernels=kernels)


@pytest.mark.parametrize("beta", [0, 0.2, 1])
def test_jsd(device, kernels, beta):
    inputs = heads(device, tokens=(2, 2))
    ours = lk.LigerFusedLinearJSD(beta, temperature=0.7)
    check(ours, partial(distil, hard=0, soft=1, beta=beta, heat=0.7), *inputs[:5], kernels=kernels)


@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum"])
@pytest.mark.filterwarnings("ignore:reduction")
def test_kl_of_a_target_with_zeros_that_does_not_sum_to_one(device, kernels, reduction):
    inputs, options = for_kl(*heads(device)), {"reduction": reduction, "temperature": 2.0}
    inputs[2][:, ::2] = 0
    check(lk.LigerFusedLinearKLDivLoss(**options), partial(fused_kl, **options), *inputs, kernels=kernels)


@pytest.mark.parametrize(("cosine", "beta"), [(False, 0), (False, 0.8), (False, 1), (True, 2.0)])
def test_distillation_from_a_larger_vocabulary(device, kernels, cosine, beta):
    function = distillation.liger_fused_linear_cosine if cosine else distillation.liger_fused_linear_jsd
    inputs, eager = heads(device, teacher_classes=80), partial(distil, beta=beta, heat=2, cosine=cosine)
    ours = partial(function, weight_hard_loss=0.3, weight_soft_loss=0.9, beta=beta, temperature=2)
    check(ours, partial(eager, hard=0.3, soft=0.9), *inputs, kernels=kernels)
    loss, soft, hard = function(*inputs, 0, 2, beta, -100, 2, False, 1, True)
    want_soft, want_hard = eager(*inputs, hard=0, soft=1), eager(*inputs, hard=1, soft=0)
    torch.testing.assert_close((loss, soft, hard), (2 * want_soft, want_soft, want_hard))
    assert loss.requires_grad and not soft.requires_grad and not hard.requires_grad


@each_loss
def test_another_ignore_index(device, ours, eager, pick):
    inputs = heads(device)
    inputs[4][inputs[4] == 0] = 1
    want = eager(*pick(*inputs))
    inputs[4] = inputs[4].clamp(min=0)
    torch.testing.assert_close(ours(ignore_index=0)(*pick(*inputs)), want)


def test_labels_only_mask_without_a_hard_loss(device):
    inputs = heads(device)
    want, inputs[4] = distil(*inputs, hard=0), inputs[4].where(inputs[4] < 0, 10**6)
    torch.testing.assert_close(distillation.LigerFusedLinearJSDLoss(0)(*inputs), want)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["kl", "jsd + hard"])
def test_strides(device, name, layout):
    ours, eager, pick = LOSSES[name]
    inputs = heads(device, tokens=(3,))
    inputs[4] = inputs[4].clamp(min=0).repeat_interleave(2)[::2]
    inputs = [strided(t, layout) if t.is_floating_point() else t for t in pick(*inputs)]
    if layout == "expanded":  # a head of equal rows has no gradient to speak of
        inputs[1] = randn(75, 8, device=device)
    check(ours(), eager, *inputs)


@pytest.mark.parametrize(
    ("wanted", "matmuls"), [((0, 1, 5), 4), ((0,), 3), ((1,), 3), ((5,), 2), ((), 2)], ids=lambda value: str(value)
)
def test_only_the_gradients_that_are_wanted(device, wanted, matmuls):
    inputs = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(heads(device))]
    with Watch() as watch:
        loss = distillation.LigerFusedLinearJSDLoss()(*inputs)
        in_forward = len(watch.shapes)
        if wanted:
            loss.backward()
    assert in_forward == len(watch.shapes) == matmuls
    assert watch.shapes[0] == (4, 75)  # without the ignored token
    check(distillation.LigerFusedLinearJSDLoss(), distil, *inputs)


@each_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_heads_may_be_gone_by_the_backward(device, ours, eager, pick, dtype):
    everything = heads(device, dtype)
    inputs = pick(*everything)
    want = torch.autograd.grad(3 * ours()(*inputs), inputs[:2])
    loss = 3 * ours()(*inputs)
    for i in (1, 3, 5, 6):
        everything[i].data.fill_(math.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs[:2]), want, rtol=0, atol=0)


@pytest.mark.parametrize("name", list(LOSSES)[1:])
def test_a_teacher_is_fixed(device, kernels, name):
    (ours, _, pick), inputs = LOSSES[name], heads(device)
    teacher = [inputs[i].requires_grad_() for i in (2, 3, 6)]
    ours()(*pick(*inputs)).backward()
    assert inputs[1].grad.any() and all(t.grad is None for t in teacher)


def test_a_target_that_wants_a_gradient_gets_it(device):
    inputs = for_kl(*heads(device))
    inputs[2].requires_grad_()
    check(lk.LigerFusedLinearKLDivLoss(max_bytes=FEW), fused_kl, *inputs, kernels=False)


@each_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, kernels, ours, eager, pick, dtype):
    autocast = torch.autocast(device.type, dtype)
    inputs = pick(*heads(device))
    got, theirs = autocast(ours(max_bytes=FEW))(*inputs), autocast(eager)(*inputs)
    assert got.dtype == torch.float32
    results = [(loss, *torch.autograd.grad(loss, inputs[:2])) for loss in (got, theirs, eager(*inputs))]
    for triple in zip(*results, strict=True):
        assert_accurate(*triple, precision=torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["kl", "jsd", "jsd + hard"])
def test_a_loss_scale_reaches_fp16_gradients_before_they_round(device, name):
    ours, eager, pick = LOSSES[name]
    inputs = [t.detach() for t in heads(device, torch.float16)]
    for i in (0, 2):  # the last classes get probabilities below fp16's least number
        inputs[i][:, 0], inputs[i + 1][70:], inputs[i + 1][70:, 0] = 1, 0, -13 - i
    inputs[4], weight = inputs[4].clamp(max=69), inputs[1].requires_grad_()
    got, want = (torch.autograd.grad(f(*pick(*inputs)) * 2**14, weight)[0][70:] for f in (ours(), eager))
    assert want.any() and not torch.autograd.grad(eager(*pick(*inputs)), weight)[0][70:].any()
    torch.testing.assert_close(got, want, rtol=0.01, atol=2e-7)


def test_sums_in_fp32_keep_the_error_small_over_many_chunks(device):
    inputs = for_kl(*heads(device, torch.bfloat16, (64,), 16))
    exact = [t.detach().cpu().double().requires_grad_(t.requires_grad) if t.dim() == 2 else t.cpu() for t in inputs]
    want = torch.autograd.grad(fused_kl(*exact), exact[1])[0]

    def error(accum_dtype):
        loss = lk.liger_fused_linear_kl_div(*inputs, accum_dtype=accum_dtype, max_bytes=1)
        return (torch.autograd.grad(loss, inputs[1])[0].cpu() - want).norm()

    assert error(torch.float32) < 0.7 * error(None)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("case", ["near", "shifted", "sure"])
def test_gradients_that_fp32_probabilities_would_round_away(device, beta, case):
    """A student within 1e-5 of its teacher, the same but for a constant, and one as sure as its teacher of a class."""
    y, identity = torch.randn(2, 20), torch.eye(20, device=device)
    x = y + torch.randn(2, 20) * (1 if case == "sure" else 1e-5)
    if case == "shifted":
        x, y = (x - y) + 32, y * 1e-5
    if case == "sure":
        x[:, 3], y[:, 3] = 25, 27
    x, exact = x.to(device).requires_grad_(), x.detach().double().requires_grad_()
    got = lk.liger_fused_linear_jsd(x, identity, y.to(device), identity, None, beta)
    want = jsd_rows(exact.log_softmax(-1), y.double().log_softmax(-1), beta).mean()
    gradient, want_gradient = torch.autograd.grad(got, x)[0].cpu(), torch.autograd.grad(want, exact)[0]
    assert (gradient - want_gradient).norm() < 1e-4 * want_gradient.norm()
    same = lk.liger_fused_linear_jsd(x, identity, x, identity, None, beta, temperature=0.7)
    assert same == 0 and not torch.autograd.grad(same, x)[0].any()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_classes_that_both_biases_rule_out(device, kernels, beta):
    inputs, ours = heads(device), distillation.LigerFusedLinearJSDLoss(beta=beta)
    inputs[4] = inputs[4].clamp(max=69)
    inputs[5].data[70:] = inputs[6][70:] = -math.inf
    shorter = [t[:70] if i in (1, 3, 5, 6) else t for i, t in enumerate(inputs)]
    losses = ours(*inputs), distil(*shorter, beta=beta)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs[:2])) for loss in losses))


@each_loss
@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_average(device, kernels, ours, eager, pick, tokens):
    inputs = heads(device, tokens=(tokens,))
    inputs[4][:] = -100
    loss = ours()(*pick(*inputs))
    assert loss == 0 and not any(d.any() for d in torch.autograd.grad(loss, inputs[:2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_compiled_as_one_graph(device, launches, dtype):
    ours, inputs = distillation.LigerFusedLinearJSDLoss(return_soft_hard_loss=True), heads(device, dtype)
    got = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
    assert "divergence_kernel" in launches
    torch.testing.assert_close(*((z, torch.autograd.grad(4 * z[0], inputs[:2])) for z in (got, ours(*inputs))))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *((name, lambda t: None) for name in NAMES[:5]),
        *((name, lambda t: t[1:]) for name in NAMES[2:] if name != "teacher_weight"),
        *((name, lambda t: t[:, 1:]) for name in ("student_weight", "teacher_weight")),
        *((name, lambda t: t.half()) for name in ("student_weight", "teacher_weight", "true_labels")),
        *((name, lambda t: t.to("meta")) for name in NAMES[1:] if name != "teacher_input"),
        ("student_input", lambda t: t.long()),
        ("student_weight", lambda t: t[:0]),
        ("true_labels", lambda t: torch.full_like(t, 75)),
        ("true_labels", lambda t: torch.full_like(t, -1)),
        *((name, lambda _: math.nan) for name in ("weight_hard_loss", "weight_soft_loss", "ignore_index")),
        *((name, lambda _: 0) for name in ("temperature", "max_bytes")),
        ("beta", lambda _: 1.5),
    ],
)
def test_bad_input_to_distillation(device, name, spoil):
    arguments = dict(zip(NAMES, heads(device), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        distillation.liger_fused_linear_jsd(**arguments | {name: spoil(arguments.get(name))})


def test_bad_input_to_the_others(device):
    inputs, other = heads(device), heads(device, teacher_classes=76)
    x, weight, target, labels = for_kl(*inputs)
    for name, call in [
        ("teacher_weight", partial(distillation.LigerFusedLinearJSDLoss(), *heads(device, teacher_classes=74))),
        ("teacher_weight", partial(lk.liger_fused_linear_jsd, *other[:4])),
        ("jsd_beta", partial(lk.liger_fused_linear_jsd, *inputs[:5], 2)),
        ("jsd_impl", partial(lk.LigerFusedLinearJSDFunction.apply, *inputs[:5], jsd_impl="cutedsl")),
        ("accum_dtype", partial(lk.liger_fused_linear_jsd, *inputs[:5], accum_dtype=torch.int32)),
        ("target", partial(lk.liger_fused_linear_kl_div, x, weight, target[:, 1:])),
        ("target", partial(lk.liger_fused_linear_kl_div, x, weight, None)),
        ("shift_labels", partial(lk.liger_fused_linear_kl_div, x, weight, target, labels[1:])),
        ("reduction", partial(lk.liger_fused_linear_kl_div, x, weight, target, reduction="none")),
        ("eps", partial(lk.liger_fused_linear_kl_div, x, weight, target, eps=-1)),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            call()


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("sure_of", [0, 2])
def test_a_kl_that_is_smaller_than_fp32_s_step_at_1(device, tiling, temperature, sure_of):
    x = torch.tensor([[18.0 * temperature, 0, 0, 0]]).roll(sure_of)
    target = torch.tensor([[1, *[math.exp(-17)] * 3]]).roll(sure_of)
    want = F.kl_div((x.double() / temperature).log_softmax(1), target.double(), reduction="sum")
    inputs = (tensor.to(device) for tensor in (x, torch.eye(4), target))
    assert want == pytest.approx(1.70e-7, rel=0.01)
    assert lk.liger_fused_linear_kl_div(*inputs, temperature=temperature).item() == pytest.approx(want.item(), rel=1e-3)


def test_a_small_kl_over_many_likely_classes(device, tiling):
    x = torch.randn(1, 75) * 3 + 30
    target = (x.double() + 1e-3 * torch.randn(75)).softmax(1).float()
    want = F.kl_div(x.double().log_softmax(1), target.double(), reduction="sum")
    x, identity, target = x.to(device), torch.eye(75, device=device), target.to(device)
    assert lk.liger_fused_linear_kl_div(x, identity, target).item() == pytest.approx(want.item(), abs=5e-10)
    assert lk.liger_fused_linear_kl_div(x, identity, torch.zeros_like(target)) == 0


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_jsd_that_is_smaller_than_fp32_s_step_at_1(device, beta):
    x, y, identity = torch.tensor([[18.0, 0, 0, 0]]), torch.tensor([[17.0, 0, 0, 0]]), torch.eye(4, device=device)
    want = jsd_rows(x.double().log_softmax(1), y.double().log_softmax(1), beta)
    got = lk.liger_fused_linear_jsd(x.to(device), identity, y.to(device), identity, None, beta)
    assert got.item() == pytest.approx(want.item(), rel=1e-3)


@pytest.mark.parametrize("name", ["jsd", "distillation"])
def test_a_bf16_student_that_is_near_its_teacher(device, kernels, name):
    """With logits in bf16, the gradients would be a tenth off."""
    if kernels and not rt.has_wide_product(device):
        pytest.skip("this device's matmul rounds the logits")
    x, weight, bias, labels = torch.randn(6, 32), torch.randn(75, 32) / 2, torch.randn(75), torch.arange(6)
    teacher = [t * (1 + 0.03 * torch.randn_like(t)) for t in (x, weight)]
    inputs = [t.bfloat16() for t in (x, weight, *teacher)] + [labels] + [bias.bfloat16()] * (2 * (name != "jsd"))
    exact = [t.double().requires_grad_() if t.is_floating_point() else t for t in inputs]
    inputs = [t.to(device, copy=True).requires_grad_(i < 2) for i, t in enumerate(inputs)]
    ours = lk.LigerFusedLinearJSD if name == "jsd" else partial(distillation.LigerFusedLinearJSDLoss, 0, 1)
    with Watch() as watch:
        grads = torch.autograd.grad(ours(max_bytes=FEW * 2)(*inputs), inputs[:2])
    for got, want in zip(grads, torch.autograd.grad(distil(*exact, hard=0, soft=1), exact[:2]), strict=True):
        assert (got.cpu() - want).norm() < 0.01 * want.norm()
    assert max(rows for rows, width in watch.shapes if width == 75 != rows) * 75 * (4 + 4 + 2) <= FEW * 2
