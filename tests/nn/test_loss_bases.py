"""Losses of one's own on Liger's base classes, written as their users write them, against PyTorch in fp64."""

import pytest
import torch
import torch.nn.functional as F

from liger_kernels import nn
from liger_kernels.nn import chunked_loss, short_names

from ..oracle import randn, recording

TARGET = torch.tensor([[1, 2, -100], [3, 4, 5], [-100, 0, 6], [2, 2, 2]])
LIKED = torch.tensor([True, False, False, True])


def log_probs(x, weight, bias, target=TARGET, temperature=1.0):
    return -F.cross_entropy((F.linear(x, weight, bias) / temperature).mT, target, reduction="none")


class Hinge(chunked_loss.LigerFusedLinearPreferenceBase):
    @staticmethod
    def preference_loss_fn(chosen, rejected, full_target, beta, ref_chosen_logps, ref_rejected_logps, margin):
        gaps = chosen - ref_chosen_logps - rejected + ref_rejected_logps
        return F.softplus(margin - beta * gaps).sum() / (len(full_target) // 2), gaps

    @classmethod
    def forward(cls, ctx, x, weight, target, bias):
        reference = {"use_ref_model": True, "ref_input": -x, "ref_weight": weight}
        return super().forward(cls, ctx, x, weight, target, bias, alpha=0.3, beta=0.7, margin=0.2, **reference)

    @staticmethod
    def backward(ctx, *grad_output):
        return chunked_loss.LigerFusedLinearPreferenceBase.backward(ctx, grad_output)[:4]

    @staticmethod
    def plain(x, weight, bias):
        counts, sums = (TARGET >= 0).sum(1), log_probs(x, weight, bias).sum(1)
        chosen, rejected = ((sums - log_probs(-x, weight, None).sum(1).detach()) / counts).chunk(2)
        nll, logits = -sums[:2].sum() / counts[:2].sum(), F.linear(x, weight, bias)
        loss = F.softplus(0.2 - 0.7 * (chosen - rejected)).mean() + 0.3 * nll
        return loss, (*(sums / counts).chunk(2), logits[:2].mean(), logits[2:].mean(), nll, chosen - rejected)


class Signed(chunked_loss.LigerFusedLinearUnpairedPreferenceBase):
    @staticmethod
    def preference_loss_fn(scores, liked, full_target):
        return (0.1 * scores.where(~liked, -scores)).sigmoid().sum() / len(full_target)

    @classmethod
    def forward(cls, ctx, x, weight, target, bias):
        return super().forward(cls, ctx, x, weight, target, LIKED.to(x.device), bias)

    @staticmethod
    def backward(ctx, *grad_output):
        d_x, d_weight, _, _, d_bias = chunked_loss.LigerFusedLinearUnpairedPreferenceBase.backward(ctx, grad_output)
        return d_x, d_weight, None, d_bias

    @staticmethod
    def plain(x, weight, bias):
        sums, logits = log_probs(x, weight, bias).sum(1), F.linear(x, weight, bias)
        metrics = sums[LIKED].sum(), sums[~LIKED].sum(), logits[LIKED].sum(), logits[~LIKED].sum()
        return (0.1 * sums * (1 - 2 * LIKED.long())).sigmoid().mean(), metrics


class Reinforce(chunked_loss.LigerFusedLinearPPOBase):
    @staticmethod
    def ppo_loss_fn(per_token_logps, attention_mask, advantages, full_attention_mask, ref_per_token_logps, beta, **_):
        kl = chunked_loss.k3_loss_fn(ref_per_token_logps, per_token_logps) * attention_mask
        count = chunked_loss.LigerFusedLinearPPOBase._compute_dapo_normalizer(full_attention_mask)
        return (beta * kl - advantages[:, None] * per_token_logps * attention_mask).sum() / count, [kl.sum()]

    @classmethod
    def forward(cls, ctx, x, weight, target, bias):
        rollout = target, target >= 0, LIKED.to(x) - 0.5
        reference = {"use_ref_model": True, "ref_input": 0.9 * x, "ref_weight": weight, "ref_bias": bias}
        return super().forward(cls, ctx, x, weight, *rollout, bias, beta=0.2, temperature=2.0, **reference)

    @staticmethod
    def backward(ctx, grad_output, *metrics):
        grads = chunked_loss.LigerFusedLinearPPOBase.backward(ctx, grad_output)
        return *grads[:2], None, grads[5]

    @staticmethod
    def plain(x, weight, bias):
        own = log_probs(x, weight, bias, temperature=2.0)
        gap = log_probs(0.9 * x, weight, bias, temperature=2.0).detach() - own
        kl = (gap.exp() - gap - 1).sum()
        return (0.2 * kl - ((LIKED.double() - 0.5)[:, None] * own).sum()) / (TARGET >= 0).sum(), (kl,)


class Squares(chunked_loss.LigerFusedLinearDistillationBase):
    @staticmethod
    def distillation_loss_fn(student_logits, teacher_logits, target, ignore_index, beta):
        return beta * (student_logits - teacher_logits)[target != ignore_index].square().sum()

    @classmethod
    def forward(cls, ctx, x, weight, target, bias):
        options = {"chunk_size": 3, "weight_hard_loss": 0.2, "temperature": 2.0, "return_soft_hard_loss": True}
        loss, *parts = super().forward(cls, ctx, x, weight, -x, weight, target, bias, **options)
        return loss, tuple(parts)

    @staticmethod
    def backward(ctx, grad_output, *more):
        grads = chunked_loss.LigerFusedLinearDistillationBase.backward(ctx, grad_output)
        return *grads[:2], None, grads[5]

    @staticmethod
    def plain(x, weight, bias):
        gaps = (F.linear(x, weight, bias) - F.linear(-x, weight).detach())[TARGET >= 0] / 2
        soft, hard = 0.5 * gaps.square().sum() / len(gaps), -log_probs(x, weight, bias).sum() / len(gaps)
        return 0.5 * soft + 0.2 * hard, (soft, hard)


@pytest.mark.parametrize("function", [Hinge, Signed, Reinforce, Squares])
def test_a_subclass_trains(device, function):
    leaves = [randn(*shape, device=device) for shape in ((4, 3, 8), (7, 8), (7,))]
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    with recording() as launched:
        got = function.apply(leaves[0], leaves[1], TARGET.to(device), leaves[2])
    assert ("token_kernel" in launched) == (function is not Squares)
    want = function.plain(*exact)
    grads = torch.autograd.grad(3 * got[0], leaves), torch.autograd.grad(3 * want[0], exact)
    close = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False, "check_device": False}
    torch.testing.assert_close((got, grads[0]), (want, grads[1]), **close)


def test_grpo_s_pieces():
    ratio = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
    torch.testing.assert_close(chunked_loss.k3_loss_fn(ratio.log(), 0 * ratio), ratio - ratio.log() - 1)
    torch.testing.assert_close(chunked_loss.sapo_loss_fn(ratio, 2.0), 2 / (1 + (2 - 2 * ratio).exp()))
    clipped, below, above = chunked_loss.clip_coef_fn(ratio, 0.25, 0.5, "grpo")
    assert (clipped.tolist(), below.tolist(), above.tolist()) == ([0.75, 1, 1.5], [1, 0, 0], [0, 0, 1])
    assert chunked_loss.clip_coef_fn(ratio, 0.25, 1.5, "cispo")[0].tolist() == [0.5, 1, 1.5]
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]])
    weights = chunked_loss.get_gamma_weights(torch.tensor([1, -1]), ratio.log().expand(2, 3), mask)
    torch.testing.assert_close(weights, torch.tensor([[0.5**2 * torch.e**1.5], [2**3 * torch.e**-2]]).double())


def test_functions_take_liger_s_argument_names_and_their_own(device):
    x = randn(2, 5, device=device)
    for function, plain, names in (
        (nn.LigerReLUSquaredFunction, x.relu() ** 2, ("X", "x")),
        (nn.LigerSoftmaxFunction, x.softmax(-1), ("input_", "x")),
        (nn.LigerSparsemaxFunction, nn.liger_sparsemax(x), ("x", "input")),
    ):
        for name in names:
            torch.testing.assert_close(function.apply(**{name: x}), plain)


def test_the_short_names(device):
    x, w, target = randn(4, 8, device=device), randn(8, device=device), torch.tensor([1, 2, 3, 0], device=device)
    log_x, log_y = x.log_softmax(1), (-x).detach().log_softmax(1)
    pairs = (
        (short_names.rms_norm(x, w, 0.1, offset=1.0), F.rms_norm(x, (8,), 1 + w, 0.1)),
        (short_names.layer_norm(x, w, eps=0.1), F.layer_norm(x, (8,), w, None, 0.1)),
        (short_names.fused_add_rms_norm(x, x, w)[0], F.rms_norm(2 * x, (8,), w, 1e-6)),
        (short_names.softmax(x, impl=None), x.softmax(1)),
        (short_names.swiglu(x, -x, down_multiplier=2.0), F.silu(x) * -2 * x),
        (short_names.geglu(x, -x), F.gelu(x, approximate="tanh") * -x),
        (short_names.cross_entropy(x, target, label_smoothing=0.1)[0], F.cross_entropy(x, target, label_smoothing=0.1)),
        (short_names.fused_linear_cross_entropy(x, -x, target)[0], F.cross_entropy(x @ -x.T, target)),
        (short_names.kl_div(log_x, log_y.exp()), F.kl_div(log_x, log_y.exp(), reduction="batchmean")),
        (short_names.jsd(log_x, log_y, beta=0.0), F.kl_div(log_x, log_y.exp(), reduction="batchmean")),
    )
    for ours, plain in pairs:
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="backend must be None"):
        short_names.softmax(x, backend="cutile")
