"""Score centring against its definition: a sum over the whole vocabulary, under the sampler with its tail filled in."""

import math
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from liger_kernels.nn import (
    ISCorrection,
    LigerFusedLinearScoreCenteringFunction,
    LigerFusedLinearScoreCenteringLoss,
    fused_linear_score_centering,
)

from ..oracle import DTYPES, check, randn, recording

VOCABULARY = 40
CORRECTIONS = {
    "none": None,
    "truncated": ISCorrection(high=2.0, outside="clamp"),
    "clamped": ISCorrection(low=0.7, high=1.5, outside="clamp"),
    "masked": ISCorrection(low=0.5, high=2.0),
    "ppo": ISCorrection(low=0.8, high=1.2, sign="ppo"),
    "ppo, clamped": ISCorrection(low=0.8, high=1.2, outside="clamp", sign="ppo"),
}


class Batch(NamedTuple):
    x: Tensor
    weight: Tensor
    ids: Tensor
    mask: Tensor
    advantages: Tensor
    log_q: Tensor
    top_ids: Tensor
    top_log_q: Tensor
    bias: Tensor


def batch(device, dtype=torch.float32, k=5):
    x, weight, bias = (
        randn(*shape, dtype=dtype, device=device) for shape in ((2, 4, 8), (VOCABULARY, 8), (VOCABULARY,))
    )
    weight.data /= 3
    log_q = (F.linear(x, weight, bias).detach().float().cpu() + torch.randn(2, 4, VOCABULARY)).log_softmax(-1)
    top_log_q, top_ids = log_q.topk(k)
    ids = torch.randint(VOCABULARY, (2, 4))
    ids[:, ::2] = log_q.argmax(-1)[:, ::2]
    mask, advantages = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]), torch.tensor([1.5, -0.7])
    rollout = ids, mask, advantages, log_q.gather(2, ids[..., None])[..., 0], top_ids, top_log_q
    return Batch(x, weight, *[values.to(device) for values in rollout], bias)


def importance(ratio, advantages, correction):
    if correction is None:
        return torch.ones_like(ratio)
    inside = (correction.low <= ratio) & (ratio <= correction.high)
    if correction.sign == "ppo":
        inside = torch.where(advantages >= 0, ratio <= correction.high, (correction.low <= ratio) & (ratio <= 3))
    return ratio.where(inside, ratio.clamp(correction.low, correction.high) * (correction.outside == "clamp"))


def plain(*tensors, correction=None, score_center=True, temperature=1.0, count=None):
    b = Batch(*tensors)
    logits = F.linear(b.x, b.weight, b.bias)
    log_p = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    p, top_q, advantages = log_p.detach().exp(), b.top_log_q.exp(), b.advantages.view(2, -1, 1)
    p_tail, q_tail = p.scatter(2, b.top_ids, 0.0), 1 - top_q.sum(2, keepdim=True)
    tail_ratio = q_tail.clamp(min=0) / p_tail.sum(2, keepdim=True).clamp(min=1e-6)
    q = (p * tail_ratio).scatter(2, b.top_ids, top_q)
    sampled = log_p.gather(2, b.ids[..., None])
    weight = importance((sampled.detach() - b.log_q[..., None]).exp(), advantages, correction)
    expected = (q * importance(p / q, advantages, correction) * log_p).sum(2, keepdim=True)
    losses = -advantages * (weight * sampled - score_center * expected)
    metrics = -(p * p.log()).sum(2), torch.xlogy(q, q / p).sum(2), (weight[..., 0] == 0).to(p.dtype)
    means = [(values * b.mask).sum() / b.mask.sum() for values in metrics]
    return (losses[..., 0] * b.mask).sum() / (count or b.mask.sum()), *means


def beside_a_log_prob(function):
    """The loss and the KL are differences of log-probabilities, so in fp32 their error is judged by the size of one.

    In 16 bits that would allow an error as large as the loss. There the logits' rounding rules, which eager shares.
    """

    def call(*inputs):
        loss, entropy, kl, dropped = function(*inputs)
        return loss + math.log(VOCABULARY), entropy, kl + math.log(VOCABULARY), dropped

    return call


def compare(inputs, *, count=None, chunk_size=None, **options):
    ours = partial(LigerFusedLinearScoreCenteringFunction.apply, num_items_in_batch=count, chunk_size=chunk_size)
    precision = torch.finfo(inputs.x.dtype).eps
    functions = partial(ours, **options), partial(plain, count=count, **options)
    if inputs.x.dtype == torch.float32:
        functions = map(beside_a_log_prob, functions)
    check(*functions, *inputs, precision=precision)


@pytest.mark.parametrize("score_center", [True, False])
@pytest.mark.parametrize("name", CORRECTIONS)
def test_each_correction(device, name, score_center):
    compare(batch(device), correction=CORRECTIONS[name], score_center=score_center, temperature=0.8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_chunks_and_a_count_and_an_advantage_for_each_token(device, dtype):
    inputs = batch(device, dtype)._replace(advantages=randn(2, 4, device=device, grad=False))
    compare(inputs, correction=CORRECTIONS["truncated"], count=11, chunk_size=4)


@pytest.mark.parametrize("k", [0, VOCABULARY])
def test_no_top_words_or_all(device, k):
    compare(batch(device, k=k))


def test_fp64_takes_the_reference():
    inputs = Batch(*[x.double() if x.is_floating_point() else x for x in batch("cpu", torch.float64)])
    ours, exact = LigerFusedLinearScoreCenteringFunction.apply(*inputs), plain(*inputs)
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(*(torch.autograd.grad(results[0], inputs[:2]) for results in (ours, exact)))


def results(inputs, **options):
    loss, metrics = LigerFusedLinearScoreCenteringLoss(**options)(*inputs)
    return loss, metrics, torch.autograd.grad(loss, (inputs.x, inputs.weight, inputs.bias))


def test_padding_and_repeats_and_masked_tokens_count_for_nothing(device):
    inputs = batch(device)
    masked = (inputs.mask == 0)[..., None]
    top_ids = torch.cat((inputs.top_ids, inputs.top_ids[..., :1], -torch.ones_like(inputs.top_ids)), 2)
    top_log_q = F.pad(inputs.top_log_q, (0, 6), value=-torch.inf)
    dirty = inputs._replace(
        ids=inputs.ids.masked_fill(masked[..., 0], -100),
        log_q=inputs.log_q.masked_fill(masked[..., 0], torch.nan),
        top_ids=top_ids.masked_fill(masked, 10**6),
        top_log_q=top_log_q.masked_fill(masked, torch.nan),
    )
    torch.testing.assert_close(results(dirty), results(inputs))


@pytest.mark.parametrize("name", CORRECTIONS)
def test_a_top_word_that_the_sampler_rules_out(device, name):
    inputs, found = batch(device), []
    for log_q in (-torch.inf, -60.0):
        inputs.top_log_q[..., -1] = log_q
        found.append(results(inputs, correction=CORRECTIONS[name]))
    torch.testing.assert_close(*found)


def test_with_no_token_all_is_zero(device):
    inputs = batch(device)
    loss, metrics, grads = results(inputs._replace(mask=0 * inputs.mask))
    assert not any(values.any() for values in (loss, *metrics.values(), *grads))


def test_the_logits_are_computed_once_in_chunks_of_that_size(device):
    with recording() as launched:
        results(batch(device), chunk_size=2)
    assert launched.count("token_kernel") == 3 * 2


def test_bad_input_is_named():
    inputs = batch("cpu")
    for name, changed in (
        ("selected_token_ids", {"ids": inputs.ids + VOCABULARY}),
        ("attention_mask", {"mask": inputs.mask[:, 1:]}),
        ("advantages", {"advantages": torch.ones(4)}),
        ("sampler_token_logps", {"log_q": inputs.log_q.T}),
        ("sampler_topk_ids", {"top_ids": inputs.top_ids + VOCABULARY}),
        ("sampler_topk_ids", {"top_ids": None}),
        ("sampler_topk_logps", {"top_log_q": inputs.top_log_q[..., 1:]}),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            fused_linear_score_centering(*inputs._replace(**changed))
    for name, options in (
        ("temperature", {"temperature": 0}),
        ("chunk_size", {"chunk_size": 0}),
        ("correction", {"correction": (0.5, 2.0)}),
        ("outside", {"correction": ISCorrection(outside="clip")}),
        ("high", {"correction": ISCorrection(low=2.0, high=1.0)}),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            LigerFusedLinearScoreCenteringLoss(**options)
