"""GRPO, fused and from logits: each loss type, its metrics, and bad input."""

from functools import partial

import numpy
import pytest
import torch

from liger_kernels.nn import grpo as lk

from ..oracle import DTYPES, check, randn, strided
from . import policies
from .policies import ROW, VOCABULARY, assert_agree, logits_of, model, picked, rollout

SEQUENCE = {"importance_sampling_level": "sequence"}
OPTIONS = [
    {"loss_type": "grpo", "epsilon_low": 0.1, "epsilon_high": 0.3},
    {"loss_type": "bnpo", "beta": 0.0, "delta": 1.6, "vllm_is_ratio": (4, 3)},
    {"loss_type": "dr_grpo", "max_completion_length": 7, "use_bias_correction_kl": True},
    {"loss_type": "dapo", "num_items_in_batch": 23, "vllm_is_ratio": (4,)},
    {"loss_type": "cispo", "epsilon_high": 1.3, "vllm_is_ratio": (4, 1)},
    {"loss_type": "sapo", "sapo_temperature_pos": 0.8, "sapo_temperature_neg": 1.5},
    {"loss_type": "vespo", "vespo_k_pos": 1.5, "vespo_lambda_pos": 0.4, "vespo_k_neg": 0.5, "vespo_lambda_neg": 0.1},
    {"loss_type": "vespo", "vllm_is_ratio": (4, 3)},
    {"loss_type": "vespo", "vllm_is_ratio": (4,), "on_policy": True},
    {"loss_type": "luspo"},
    {"loss_type": "luspo", **SEQUENCE, "beta": 0.0},
    {"loss_type": "grpo", **SEQUENCE, "delta": 1.6, "use_bias_correction_kl": True, "vllm_is_ratio": (4, 3)},
    {"loss_type": "dapo", **SEQUENCE, "on_policy": True},
    {"loss_type": "dapo", **SEQUENCE, "on_policy": True, "use_bias_correction_kl": True},
]


def prepared(logits, options):
    options = {"temperature": 0.8, "beta": 0.3, "epsilon_low": 0.2, "epsilon_high": 0.25} | options
    *batch, old = rollout(logits, 0.8)
    if "vllm_is_ratio" in options:
        options["vllm_is_ratio"] = 0.5 + torch.rand(options["vllm_is_ratio"], device=logits.device)
    return (*batch, None if options.pop("on_policy", False) else old), options


def from_logits(logits, ids, mask, advantages, ref, old, epsilon_low=0.2, epsilon_high=0.2, reduce=True, **options):
    return lk.triton_grpo_loss(
        logits, old, ref, ids, advantages, mask, eps_low=epsilon_low, eps_high=epsilon_high, reduce=reduce, **options
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fused(device, options):
    x, weight, bias = model(device)
    (ids, mask, advantages, ref, old), options = prepared(logits_of(x, weight, bias), options)
    inputs = x, weight, ids, mask, advantages, bias, ref, old
    assert_agree(lk.liger_fused_linear_grpo, policies.grpo, *inputs, max_bytes=2 * ROW, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_from_logits(device, options):
    logits = randn(4, 4, VOCABULARY, device=device)
    batch, options = prepared(logits[:, :-1], options)
    assert_agree(from_logits, lambda z, *t, **o: policies.grpo_of_logits(z[:, :-1], *t, **o), logits, *batch, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_token_from_logits(device, tiling, dtype):
    logits = strided(randn(2, 3, 300, dtype=dtype, device=device), "padded")
    ids, mask, advantages, ref, old = rollout(logits[:, :-1])

    def eager(z, ref, old):
        z = z[:, :-1] if z.dtype == torch.float64 else z[:, :-1].float()
        return policies.grpo_terms(picked(z, ids.to(z.device)), mask.to(z.device), advantages, ref, old)

    def ours(z, ref, old):
        return from_logits(z, ids, mask, advantages, ref, old, reduce=False, temperature=1.0)

    check(lambda *t: ours(*t)[0], lambda *t: eager(*t)[0], logits, ref, old)
    torch.testing.assert_close(ours(logits, ref, old)[1:], tuple(eager(logits, ref, old)[1:]))


def test_the_function_on_logits_and_the_selective_log_softmax(device):
    logits = randn(4, 4, VOCABULARY, device=device)
    ids, mask, advantages, _, old = rollout(logits[:, :-1])
    logp, phi = picked(logits[:, :-1] / 0.9, ids), torch.rand(4, 1, device=device)
    longer = [torch.cat((t, t), 1) for t in (ids, mask)]
    torch.testing.assert_close(lk.fused_selective_log_softmax(logits, longer[0], mask=longer[1]), logp.detach() * mask)
    apply = partial(lk.GrpoLossFunction.apply, logits, old, None, ids, advantages, None, 0.9, 0.0, 0.2, 0.2, True)
    loss, kl, clipped = apply("vespo", phi_seq=phi)
    torch.testing.assert_close(loss, -(phi * advantages[:, None] * logp).mean())
    assert (kl, clipped) == (None, 0)
    torch.testing.assert_close(apply("dr_grpo")[0], apply("bnpo")[0])  # divides by the completions' own length


def test_the_module_with_a_reference_head(device):
    (x, weight, bias), reference = model(device), model(device, grad=False)
    ids, mask, advantages, _, old = rollout(logits_of(x, weight, bias))
    ref, fix = picked(logits_of(*reference) / 0.7, ids), torch.rand(4, device=device)
    batch, count = (x, weight, ids, mask, advantages, bias), torch.tensor(20)
    got = lk.LigerFusedLinearGRPOLoss(temperature=0.7)(*batch, None, old, *reference, fix, count)
    want = policies.grpo(*batch, ref, old, temperature=0.7, vllm_is_ratio=fix, num_items_in_batch=20)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(lk.LigerFusedLinearGRPOLoss(use_ref_model=False)(*batch, ref), policies.grpo(*batch))


@pytest.mark.parametrize("options", [{}, SEQUENCE, {"loss_type": "vespo"}], ids=str)
def test_what_lies_under_the_mask_is_not_read(device, options):
    x, weight, bias = model(device)
    ids, mask, advantages, ref, old = rollout(logits_of(x, weight, bias))

    def run(ids, ref, old, fix):
        inputs = x, weight, ids, mask, advantages, bias, ref, old
        return policies.results(lk.liger_fused_linear_grpo, inputs, options | {"vllm_is_ratio": fix})

    numbers = ref, old, torch.rand_like(ref)
    spoilt = run(ids.where(mask > 0, -100), *(t.where(mask > 0, torch.nan) for t in numbers))
    torch.testing.assert_close(spoilt, run(ids, *numbers), rtol=0, atol=0)


def test_the_kl_keeps_its_digits_near_the_reference(device):
    logits, ids = torch.zeros(1, 4, 2, device=device), torch.zeros(1, 3, dtype=torch.int64, device=device)
    logits[..., 0] = 200  # the log-probability is 0, so the gap is exact
    gap = torch.tensor([[-1e-5, 1e-3, -0.1]], device=device)
    _, kl, _ = lk.triton_grpo_loss(logits, None, gap, ids, torch.zeros(1, device=device))
    gap = gap.cpu().double()
    torch.testing.assert_close(kl.cpu().double(), gap.expm1() - gap, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("given", "divisor"), [(None, (9 + 13) / 2), (30, 15)])
def test_tokens_are_counted_over_the_ranks(device, monkeypatch, given, divisor):
    x, weight, _ = model(device)
    batch = x, weight, *rollout(logits_of(x, weight))[:3]
    want, _ = policies.grpo(*batch, num_items_in_batch=divisor)
    for name, function in {"is_initialized": lambda: True, "get_world_size": lambda: 2}.items():
        monkeypatch.setattr(torch.distributed, name, function)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda count: count.add_(13))
    torch.testing.assert_close(lk.liger_fused_linear_grpo(*batch, beta=0.0, num_items_in_batch=given)[0], want)


def test_of_two_references_the_log_probabilities_count(device):
    x, weight, _ = model(device)
    ids, mask, advantages, ref, _ = rollout(logits_of(x, weight))
    loss = partial(lk.liger_fused_linear_grpo, x, weight, ids, mask, advantages, ref_per_token_logps=ref)
    with pytest.warns(UserWarning, match="ref_input is not read"):
        assert loss(ref_input=-x, ref_weight=weight)[0] == loss()[0]


def test_bad_input(device):
    (x, weight, _), logits = model(device), randn(4, 4, VOCABULARY, device=device)
    ids, mask, advantages, ref, _ = rollout(logits[:, 1:])
    fused = partial(
        lk.liger_fused_linear_grpo,
        _input=x,
        weight=weight,
        selected_token_ids=ids,
        attention_mask=mask,
        advantages=advantages,
        ref_per_token_logps=ref,
    )
    plain = partial(
        lk.triton_grpo_loss, logits=logits, old_logp=None, ref_logp=ref, completion_ids=ids, advantages=advantages
    )
    bad = [
        (fused, {"_input": x[0]}),
        (fused, {"selected_token_ids": torch.full_like(ids, -100)}),
        (fused, {"selected_token_ids": ids.float()}),
        (fused, {"attention_mask": mask[:, 1:]}),
        (fused, {"advantages": ref}),
        (fused, {"ref_per_token_logps": None}),
        (fused, {"ref_weight": None, "ref_input": x, "ref_per_token_logps": None}),
        (fused, {"old_per_token_logps": ref[:1]}),
        (fused, {"vllm_is_ratio": ref[:, 1:]}),
        (fused, {"num_items_in_batch": advantages}),
        (fused, {"max_completion_length": None, "loss_type": "dr_grpo"}),
        (fused, {**SEQUENCE, "loss_type": "cispo"}),
        (fused, {"delta": 2.0, "loss_type": "sapo"}),
        (fused, {"temperature": 0}),
        (lk.LigerFusedLinearGRPOLoss, {"loss_type": "ppo"}),
        (lk.LigerFusedLinearGRPOLoss, {"sapo_temperature_neg": 0, "loss_type": "sapo"}),
        (plain, {"logits": logits[0]}),
        (plain, {"completion_ids": ids[:, 1:]}),
        (plain, {"completion_mask": mask.T}),
        (plain, {"ref_logp": None}),
        (plain, {"eps_low": -1}),
    ]
    if device.type == "cpu":  # elsewhere the host does not wait, and it is a device assertion
        bad.append((plain, {"completion_ids": ids + VOCABULARY}))
    for function, arguments in bad:
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} "):
            function(**arguments)


def test_a_head_that_is_kept_in_fp32(device):
    x, weight, bias = model(device)
    x = x.detach().bfloat16().requires_grad_()
    batch = *rollout(logits_of(x.float(), weight, bias))[:3], bias
    ours = lk.liger_fused_linear_grpo(x, weight, *batch, beta=0.0, num_items_in_batch=numpy.int64(7))[0]
    plain = policies.grpo(x.float(), weight, *batch, beta=0.0, num_items_in_batch=7)[0]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (x, weight))) for loss in (ours, plain)))


def test_under_autocast_an_fp32_head_s_gradient_is_summed_in_fp32(device):
    x, weight = randn(4, 32, 16, device=device), randn(64, 16, device=device)
    ids = torch.randint(64, (4, 32), device=device)
    batch = ids, torch.ones_like(ids), torch.randn(4, device=device)

    def gradient(max_bytes):
        with torch.autocast(device.type, torch.float16):
            loss = lk.liger_fused_linear_grpo(x, weight, *batch, beta=0.0, max_bytes=max_bytes)[0]
        return torch.autograd.grad(1024 * loss, weight)[0] / 1024

    many, one = gradient(1), gradient(2**20)
    assert (many - one).norm() < torch.finfo(torch.float16).eps / 2 * one.norm()
