"""What `linear_log_probs` offers beyond the label's log-probability: a support, other tokens' scores, two metrics."""

import pytest
import torch
import torch.nn.functional as F

import liger_kernels as lk

from ..oracle import DTYPES, check
from .test_cross_entropy import head
from .test_linear_losses import Work

VOCABULARY = 150
SHAPING = {"logit_scale": 0.5, "softcap": 4.0, "temperature": 0.7}


def logits_of(x, weight, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    z = F.linear(x, weight, bias)
    z = (z if z.dtype == torch.float64 else z.float()) * logit_scale
    return (softcap * torch.tanh(z / softcap) if softcap else z) / temperature


def eager(x, weight, target, bias, support, scored, **shaping):
    """The label's and the scored tokens' log-probabilities, the entropy and the mean logit."""
    z, live = logits_of(x, weight, bias, **shaping), target != -100
    label, entropy = (target * live)[..., None], -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)
    normaliser = z.logsumexp(-1, keepdim=True)
    if support is not None:
        members = (torch.cat((support, label), -1)[..., None] == torch.arange(z.shape[-1], device=z.device)).any(-2)
        normaliser = z.masked_fill(~members, -torch.inf).logsumexp(-1, keepdim=True)
    log_p = z - normaliser
    scores = log_p.gather(-1, scored.clamp(min=0)).where((scored >= 0) & live[..., None], 0)
    return log_p.gather(-1, label)[..., 0].where(live, 0), scores, entropy.where(live, 0), z.mean(-1).where(live, 0)


def some_ids(target, k):
    """With padding, a repeat, the label itself, and a row that is all padding."""
    ids = torch.randint(VOCABULARY, (*target.shape, k)).to(target.device)
    ids[..., -1], ids[..., 1], ids[0, :, 2], ids[-1, -1] = -1, ids[..., 0], target[0].clamp(min=0), -1
    return ids


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(("with_support", "shaping"), [(False, {}), (True, {}), (False, SHAPING), (True, SHAPING)])
def test_values_and_gradients(device, dtype, with_support, shaping):
    x, weight, target = head("cpu" if dtype == torch.float64 else device, dtype, n=6, vocabulary=VOCABULARY)
    x, target, bias = x.detach().view(2, 3, -1).requires_grad_(), target.view(2, 3), weight[:, 0].detach().clone()
    assert (target == -100).any()
    support = some_ids(target, 6) if with_support else None

    def ours(x, weight, target, bias, support, scored):
        asked = {"return_entropy": True, "return_mean_logits": True, "support_ids": support, "score_ids": scored}
        options = {"max_bytes": 2400, "skip_ignored": not shaping, "accum_dtype": torch.float32}
        out = lk.linear_log_probs(x, weight, target, bias, **asked, **options, **shaping)
        return out.log_probs, out.score_log_probs, out.entropy, out.mean_logits

    inputs = x, weight, target, bias.requires_grad_(), support, some_ids(target, 4)
    kernels = dtype != torch.float64
    check(ours, lambda *t: eager(*t, **shaping), *inputs, kernels=kernels, precision=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shaping", [{}, SHAPING], ids=str)
def test_the_sum_of_squared_probabilities(device, tiling, dtype, shaping):
    x, weight, target = head("cpu" if dtype == torch.float64 else device, dtype, vocabulary=VOCABULARY)
    with Work() as work:
        out = lk.linear_log_probs(x, weight, target, return_log_sum_sq_probs=True, skip_ignored=False, **shaping)
    want = logits_of(x, weight, **shaping).double().softmax(-1).square().sum(-1).log().where(target >= 0, 0)
    torch.testing.assert_close(out.log_sum_sq_probs.double(), want, rtol=1e-5, atol=1e-5)
    assert not out.log_sum_sq_probs.requires_grad and work.products == x.numel() * VOCABULARY
    usual = lk.linear_log_probs(x, weight, target, skip_ignored=False, **shaping)
    torch.testing.assert_close(*(torch.autograd.grad(y.log_probs.sum(), (x, weight)) for y in (out, usual)))


@pytest.mark.parametrize("asked", ["support_ids", "score_ids"])
def test_a_token_that_is_all_but_certain_keeps_its_gradient(device, asked):
    """Its probability rounds to 1 in bf16."""
    weight = torch.tensor([[8.0], [0.0], [0.0]], dtype=torch.bfloat16, device=device, requires_grad=True)
    x, ids = torch.ones_like(weight[:1]), torch.tensor([[0, 1, 2]], device=device)
    out = lk.linear_log_probs(x, weight, ids[:, 0], **{asked: ids})
    (got,) = torch.autograd.grad(out.log_probs[0] if asked == "support_ids" else out.score_log_probs[0, 0], weight)
    want = torch.tensor([1.0, 0, 0]) - torch.tensor([8.0, 0, 0]).softmax(0)
    torch.testing.assert_close(got.flatten().float().cpu(), want, rtol=2**-7, atol=0)


def test_the_usual_call_still_gives_four_results(device):
    x, weight, target = head(device)
    assert len(lk.linear_log_probs(x, weight, target, return_entropy=True, logit_scale=2.0)) == 4


def test_no_tokens(device):
    x, weight, target = head(device)
    ids = target.new_zeros((0, 2))
    out = lk.linear_log_probs(x[:0], weight, target[:0], support_ids=ids, score_ids=ids, return_log_sum_sq_probs=True)
    assert out.score_log_probs.shape == (0, 2)
    assert not torch.autograd.grad(out.log_probs.sum() + out.score_log_probs.sum(), weight)[0].any()


@pytest.mark.slow
def test_it_compiles_whole(device):
    x, weight, target = head(device, n=6, vocabulary=VOCABULARY)
    ids = some_ids(target.view(2, 3), 4).flatten(0, 1)

    def total(x):
        out = lk.linear_log_probs(x, weight, target, support_ids=ids, score_ids=ids, return_log_sum_sq_probs=True)
        return out.log_probs.sum() + out.score_log_probs.sum() + out.log_sum_sq_probs.sum()

    totals = [function(x) for function in (torch.compile(total, fullgraph=True, backend="aot_eager"), total)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in totals))


@pytest.mark.parametrize("name", ["support_ids", "score_ids"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda ids: ids + VOCABULARY, ValueError),
        (lambda ids: ids - 2, ValueError),
        (lambda ids: ids[1:], ValueError),
        (lambda ids: ids[:, 0], ValueError),
        (lambda ids: ids.to("meta"), ValueError),
        (lambda ids: ids.float(), TypeError),
        (lambda ids: ids.tolist(), TypeError),
    ],
)
def test_bad_ids_are_named(device, name, spoil, error):
    x, weight, target = head(device, vocabulary=VOCABULARY)
    with pytest.raises(error, match=f"^{name}"):
        lk.linear_log_probs(x, weight, target, **{name: spoil(target.new_zeros((len(target), 2)))})
