"""The post-training losses as their papers and TRL write them, on whole logits, and small batches for them."""

import math

import torch
import torch.nn.functional as F
from torch.nn.functional import logsigmoid

from ..oracle import randn

WIDTH, VOCABULARY = 8, 50
ROW = 4 * (64 + WIDTH)  # the bytes that a chunk holds for a gathered token in fp32


def model(device, dtype=torch.float32, batch=4, length=3, grad=True):
    shapes = (batch, length, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)
    return [(0.5 * randn(*shape, device=device, grad=False)).to(dtype).requires_grad_(grad) for shape in shapes]


def targets(device, batch=4, length=3, prompts=(1, 0, 0, 2)):
    target = torch.randint(VOCABULARY, (batch, length), device=device)
    for row, prompt in zip(target, prompts, strict=False):
        row[:prompt] = -100
    return target


def logits_of(x, weight, bias=None):
    logits = F.linear(x, weight, bias)
    return logits if logits.dtype == torch.float64 else logits.float()


def picked(logits, target):
    return -F.cross_entropy(logits.transpose(1, 2), target, reduction="none")


def sequence_log_probs(logits, target, average):
    return picked(logits, target).sum(1) / ((target != -100).sum(1) if average else 1)


def paired(
    kind,
    x,
    weight,
    target,
    bias=None,
    ref_input=None,
    ref_weight=None,
    ref_bias=None,
    *,
    beta=0.1,
    alpha=1.0,
    compute_nll_loss=None,
    average_log_prob=False,
    loss_type="sigmoid",
    label_smoothing=0.0,
    discopop_tau=0.05,
    gamma=0.5,
    nll_target=None,
    use_ref_model=True,
):
    logits, average, e = logits_of(x, weight, bias), average_log_prob or kind in ("simpo", "orpo"), label_smoothing
    own = ratios = sequence_log_probs(logits, target, average)
    if kind == "dpo" and use_ref_model:
        ratios = own - sequence_log_probs(logits_of(ref_input, ref_weight, ref_bias), target, average).detach()
    (c, r), more = ratios.chunk(2), ()
    d = beta * (c - r) - (gamma if kind == "simpo" else 0)
    if kind == "orpo":
        odds = torch.log(c.exp() / (1 - c.exp()) / (r.exp() / (1 - r.exp())))
        losses, more = -beta * logsigmoid(odds), (logsigmoid(odds).mean(), odds.mean())
    else:
        q, gate = d.sigmoid(), (d / discopop_tau).sigmoid()
        losses = {
            "sigmoid": lambda: F.binary_cross_entropy_with_logits(d, torch.full_like(d, 1 - e), reduction="none"),
            "hinge": lambda: (1 - d).clamp(min=0),
            "exo_pair": lambda: q * (q / (1 - e)).log() + (1 - q) * ((1 - q) / e).log(),
            "nca_pair": lambda: F.softplus(-beta * c) + 0.5 * F.softplus(beta * c) + 0.5 * F.softplus(beta * r),
            "robust": lambda: ((1 - e) * F.softplus(-d) - e * F.softplus(d)) / (1 - 2 * e),
            "bco_pair": lambda: F.softplus(-beta * c) + F.softplus(beta * r),
            "sppo_hard": lambda: (c - 0.5 / beta) ** 2 + (r + 0.5 / beta) ** 2,
            "apo_zero": lambda: 1 - (beta * c).sigmoid() + (beta * r).sigmoid(),
            "apo_down": lambda: (beta * c).sigmoid() + 1 - q,
            "discopop": lambda: F.softplus(-d) * (1 - gate) + (-d).exp() * gate,
        }[loss_type]()
    (good, bad), nll = logits.chunk(2), logits.new_zeros(())
    if kind in ("cpo", "orpo") if compute_nll_loss is None else compute_nll_loss:
        nll = F.cross_entropy(good.transpose(1, 2), (target if nll_target is None else nll_target)[: len(good)])
    return losses.mean() + alpha * nll, (*own.chunk(2), good.mean(), bad.mean(), nll, beta * c, beta * r, *more)


def kto(
    x,
    weight,
    target,
    liked,
    bias=None,
    ref_input=None,
    ref_weight=None,
    ref_bias=None,
    kl=0,
    *,
    beta=0.1,
    use_ref_model=True,
    average_log_prob=False,
):
    logits = logits_of(x, weight, bias)
    own = ratios = sequence_log_probs(logits, target, average_log_prob)
    if use_ref_model:
        ratios = own - sequence_log_probs(logits_of(ref_input, ref_weight, ref_bias), target, average_log_prob).detach()
    losses = torch.cat((1 - (beta * (ratios - kl))[liked].sigmoid(), 1 - (beta * (kl - ratios))[~liked].sigmoid()))
    return losses.mean(), tuple(t[side].sum() for t in (own, logits, beta * ratios) for side in (liked, ~liked))


def grpo_terms(
    logp,
    mask,
    advantages,
    ref,
    old,
    *,
    loss_type="dapo",
    beta=0.04,
    epsilon_low=0.2,
    epsilon_high=0.2,
    importance_sampling_level="token",
    delta=None,
    use_bias_correction_kl=False,
    vllm_is_ratio=None,
    sapo_temperature_pos=1.0,
    sapo_temperature_neg=1.05,
    vespo_k_pos=2.0,
    vespo_lambda_pos=3.0,
    vespo_k_neg=3.0,
    vespo_lambda_neg=2.0,
):
    """Each token's loss, KL and clipping, one sequence at a time."""
    rows = []
    for i, (p, m, a) in enumerate(zip(logp, mask, advantages.tolist(), strict=True)):
        steps, fix = p - (p.detach() if old is None else old[i]), 1 if vllm_is_ratio is None else vllm_is_ratio[i]
        w = steps.exp() if importance_sampling_level == "token" else steps[m > 0].mean().exp().expand_as(p)
        clipped = torch.zeros_like(p)
        if loss_type == "cispo":
            loss, clipped = -a * w.clamp(max=epsilon_high).detach() * p * fix, (w > epsilon_high) * (a > 0)
        elif loss_type == "sapo":
            t = sapo_temperature_pos if a > 0 else sapo_temperature_neg
            loss = -a * 4 / t * (t * (w - 1)).sigmoid() * fix
        elif loss_type == "vespo":
            k, rate = (vespo_k_pos, vespo_lambda_pos) if a >= 0 else (vespo_k_neg, vespo_lambda_neg)
            per_token = torch.as_tensor(fix).shape == m.shape
            total = w[m > 0].prod().item() * float(fix[m > 0].prod() if per_token else fix)
            loss = -a * total**k * math.exp(rate * (1 - total)) * p
        else:
            kept = w.clamp(max=1 + epsilon_high) if a > 0 else w.clamp(min=1 - epsilon_low, max=delta)
            loss, clipped = -a * kept * fix, w > 1 + epsilon_high if a > 0 else w < 1 - epsilon_low
        gap = (p.detach() if ref is None else ref[i]) - p
        kl = (gap.exp() - gap - 1) * (w if use_bias_correction_kl else 1)
        rows.append(torch.stack((loss + beta * kl, kl, clipped.to(p.dtype))) * m)
    return torch.stack(rows, 1)


def grpo_of_logits(
    logits,
    ids,
    mask,
    advantages,
    ref,
    old,
    *,
    temperature=1.0,
    max_completion_length=None,
    num_items_in_batch=None,
    **options,
):
    loss, kl, clipped = grpo_terms(picked(logits / temperature, ids), mask, advantages, ref, old, **options)
    kind, count = options.get("loss_type", "dapo"), mask.sum()
    if kind in ("grpo", "sapo"):
        loss = (loss.sum(1) / mask.sum(1)).mean()
    elif kind in ("dr_grpo", "luspo"):
        loss = loss.sum(1).mean() / (max_completion_length or 1)
    else:
        loss = loss.sum() / (num_items_in_batch or count)
    return loss, (kl.sum() / count, clipped.sum() / count)[not options.get("beta", 0.04) :]


def grpo(x, weight, ids, mask, advantages, bias=None, ref=None, old=None, **options):
    return grpo_of_logits(logits_of(x, weight, bias), ids, mask, advantages, ref, old, **options)


def rollout(logits, temperature=1.0):
    """Ids, mask, advantages, and log-probabilities of a reference and an old policy that clip some tokens each way."""
    (batch, length), device = logits.shape[:2], logits.device
    ids, mask = targets(device, batch, length, ()), torch.ones(batch, length, dtype=torch.int64, device=device)
    mask[0, -1] = mask[-1, 1:] = 0
    logp = picked(logits.detach().float() / temperature, ids)
    drift = torch.tensor([-0.4, 0.4, -0.9, 0.05], device=device).repeat(batch)[:batch, None]
    advantages = torch.tensor([1.0, -0.5, -2.0, 0.7], device=device).repeat(batch)[:batch]
    return ids, mask, advantages, logp + 0.3 * torch.randn_like(logp), logp + drift + 0.2 * torch.randn_like(logp)


def in_fp64(value):
    if not torch.is_tensor(value):
        return value
    copy = value.detach().cpu()
    return copy.double().requires_grad_(value.requires_grad) if value.is_floating_point() else copy


def results(function, inputs, options, factor=1.5):
    loss, metrics = function(*inputs, **options)
    leaves = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
    return [t.detach().cpu() for t in (loss, *metrics, *torch.autograd.grad(factor * loss, leaves))]


def assert_agree(ours, oracle, *inputs, max_bytes=None, **options):
    """The loss, each metric and each gradient: of the kernels in fp32, and of the formula in fp64."""
    doubles = [in_fp64(t) for t in inputs], {name: in_fp64(t) for name, t in options.items()}
    want, bound = results(oracle, *doubles), {} if max_bytes is None else {"max_bytes": max_bytes}
    torch.testing.assert_close(results(ours, doubles[0], doubles[1] | bound), want, rtol=1e-7, atol=1e-9)
    for i, (got, exact) in enumerate(zip(results(ours, inputs, options | bound), want, strict=True)):
        assert (got.dtype, got.shape) == (torch.float32, exact.shape), i
        assert (got - exact).norm() <= 1e-5 * exact.norm() + 1e-6, i
