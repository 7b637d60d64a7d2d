"""DPO, CPO, SimPO, ORPO and KTO: each formula, its metrics, and bad input."""

from functools import partial

import pytest
import torch

from liger_kernels.nn import preference as lk

from . import policies
from .policies import ROW, assert_agree, model, paired, targets

PAIRED = [
    *(("dpo", {"loss_type": t}) for t in "sigmoid hinge nca_pair bco_pair sppo_hard apo_zero apo_down".split()),
    ("dpo", {"loss_type": "exo_pair", "label_smoothing": 0.01}),
    ("dpo", {"loss_type": "robust", "label_smoothing": 0.2}),
    ("dpo", {"loss_type": "discopop", "discopop_tau": 0.4}),
    ("dpo", {"compute_nll_loss": True, "alpha": 0.3, "average_log_prob": True}),
    ("dpo", {"use_ref_model": False}),
    ("cpo", {}),
    ("cpo", {"label_smoothing": 0.1, "alpha": 0.5, "average_log_prob": True}),
    ("simpo", {}),
    ("simpo", {"label_smoothing": 0.1, "gamma": 1.2, "compute_nll_loss": True, "alpha": 2.0}),
    ("orpo", {}),
    ("orpo", {"compute_nll_loss": False}),
]


@pytest.mark.parametrize(("kind", "options"), PAIRED, ids=str)
def test_paired_losses(device, kind, options):
    x, weight, bias = model(device)
    reference = model(device, grad=False) if kind == "dpo" else ()
    ours, inputs = getattr(lk, f"liger_fused_linear_{kind}"), (x, weight, targets(device), bias, *reference)
    assert_agree(ours, partial(paired, kind), *inputs, beta=0.7, max_bytes=5 * ROW, **options)


@pytest.mark.parametrize("labels", ["the prompt too", "others"])
def test_orpo_with_labels_for_the_nll(device, labels):
    (x, weight, bias), target, taught = model(device), targets(device), targets(device, prompts=(0, 1))
    taught = taught.where(target < 0, target) if labels == "the prompt too" else taught
    ours, oracle = lk.liger_fused_linear_orpo, partial(paired, "orpo")
    assert_agree(ours, oracle, x, weight, target, bias, nll_target=taught, max_bytes=6 * ROW)


@pytest.mark.parametrize(
    ("kl", "options"),
    [(0.3, {}), ([0.3], {"average_log_prob": True}), ([0.1, 0.0, 2.0], {"use_ref_model": False})],
    ids=str,
)
def test_kto(device, kl, options):
    (x, weight, bias), liked = model(device, batch=3), torch.tensor([True, False, True], device=device)
    inputs = x, weight, targets(device, 3), liked, bias, *model(device, batch=3, grad=False)
    kl = torch.tensor(kl, device=device)
    assert_agree(lk.liger_fused_linear_kto, policies.kto, *inputs, kl, beta=0.7, max_bytes=3 * ROW, **options)


def test_the_modules_hand_on_their_arguments(device):
    (x, weight, bias), target, reference = model(device), targets(device), model(device, grad=False)
    liked, kl, taught = target[:, 0] < 0, torch.ones((), device=device), targets(device, prompts=())
    first = weight, x, target.where(target >= 0, 77), bias
    options, smooth = {"ignore_index": 77, "beta": 0.7}, {"label_smoothing": 0.1, "alpha": 0.5}
    oracle = partial(paired, x=x, weight=weight, target=target, bias=bias, beta=0.7)
    got = (
        lk.LigerFusedLinearDPOLoss(**options, loss_type="hinge")(*first, *reference),
        lk.LigerFusedLinearCPOLoss(**options, **smooth)(*first),
        lk.LigerFusedLinearSimPOLoss(**options, **smooth, gamma=2.0)(*first),
        lk.LigerFusedLinearORPOLoss(**options)(*first, taught),
        lk.LigerFusedLinearKTOLoss(**options, use_ref_model=True)(x, weight, *first[2:], liked, *reference, kl),
    )
    want = (
        paired("dpo", x, weight, target, bias, *reference, beta=0.7, loss_type="hinge"),
        oracle("cpo", **smooth),
        oracle("simpo", **smooth, gamma=2.0, compute_nll_loss=True),
        oracle("orpo", nll_target=taught),
        policies.kto(x, weight, target, liked, bias, *reference, kl, beta=0.7),
    )
    torch.testing.assert_close(got, want)
    assert not any(metric.requires_grad for _, metrics in got for metric in metrics)


def test_extremes_stay_finite(device):
    """DiscoPOP's exponential overflows at a wide margin, and ORPO's odds at a sequence without labels."""
    (x, weight, _), target = model(device), targets(device, prompts=(3, 0, 0, 3))
    for loss, _ in (
        lk.liger_fused_linear_dpo(x, weight, target, use_ref_model=False, beta=50.0, loss_type="discopop"),
        lk.liger_fused_linear_orpo(x, weight, target),
    ):
        assert all(t.isfinite().all() for t in (loss, *torch.autograd.grad(loss, (x, weight))))


def test_bad_input(device):
    (x, weight, bias), target = model(device), targets(device)
    head, liked = {"_input": x, "weight": weight, "target": target}, target[:, 0] < 0
    dpo = partial(lk.liger_fused_linear_dpo, **head, ref_input=x, ref_weight=weight)
    kto = partial(lk.liger_fused_linear_kto, **head, preference_labels=liked, use_ref_model=False)
    bad = [
        (dpo, {"_input": x[:3], "target": target[:3], "use_ref_model": False}),
        (dpo, {"_input": x.flatten(0, 1), "target": target.flatten()}),
        (dpo, {"weight": weight[:, 1:]}),
        (dpo, {"target": target + 50}),
        (dpo, {"target": target[:, 1:]}),
        (dpo, {"bias": bias[1:]}),
        (dpo, {"ref_input": None}),
        (dpo, {"ref_input": x[:2]}),
        (dpo, {"ref_weight": None}),
        (dpo, {"ref_bias": bias[1:]}),
        (dpo, {"loss_type": "ipo"}),
        (dpo, {"label_smoothing": 0.1}),
        (dpo, {"label_smoothing": 0.5, "loss_type": "robust"}),
        (dpo, {"beta": 0, "loss_type": "sppo_hard"}),
        (dpo, {"discopop_tau": 0}),
        (dpo, {"alpha": None}),
        (dpo, {"max_bytes": 0}),
        (lk.LigerFusedLinearDPOLoss, {"label_smoothing": 0.0, "loss_type": "exo_pair"}),
        (partial(lk.liger_fused_linear_cpo, **head), {"label_smoothing": 2}),
        (partial(lk.liger_fused_linear_simpo, **head), {"gamma": float("nan")}),
        (partial(lk.liger_fused_linear_orpo, **head), {"nll_target": target[:2]}),
        (kto, {"preference_labels": None}),
        (kto, {"preference_labels": liked[:2]}),
        (kto, {"kl": torch.zeros(2, device=device)}),
    ]
    for function, arguments in bad:
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} "):
            function(**arguments)


@pytest.mark.parametrize("kind", ["orpo", "simpo"])
def test_a_pair_with_an_empty_side_is_not_judged(device, kind):
    (x, weight, bias), target = model(device), targets(device)
    target[3] = -100
    ours = getattr(lk, f"liger_fused_linear_{kind}")(x, weight, target, bias, compute_nll_loss=False)[0]
    other = paired(kind, x[::2], weight, target[::2], bias, compute_nll_loss=False)[0] / 2
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (x, weight))) for loss in (ours, other)))
