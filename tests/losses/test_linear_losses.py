"""What the chunked primitive offers beyond cross entropy, and the work and memory that it saves."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import liger_kernels as lk
from liger_kernels.ops.lm_head.chunks import Chunks, Linear

from ..oracle import DTYPES, check, randn
from .test_cross_entropy import BF16, eager, head


def eager_log_probs(x, weight, target, bias=None, temperature=1.0, softcap=None):
    z = F.linear(x, weight, bias)
    z = z if z.dtype == torch.float64 else z.float()
    z = (softcap * torch.tanh(z / softcap) if softcap else z) / temperature
    live, log_p = target != -100, z.log_softmax(-1)
    entropy = -(log_p.exp() * log_p.where(z > -torch.inf, 0)).sum(-1)
    chosen = log_p.gather(-1, (target * live)[..., None])[..., 0]
    return tuple(t.where(live, 0) for t in (chosen, z.logsumexp(-1), entropy))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6}, {"temperature": 2.0, "softcap": 4.0}], ids=str)
def test_log_probs_for_any_upstream(device, tiling, options, dtype):
    x, weight, target = head("cpu" if dtype == torch.float64 else device, dtype, n=6, vocabulary=150)
    x, target = x.detach().view(2, 3, -1).requires_grad_(), target.view(2, 3)

    def ours(*inputs):
        return lk.linear_log_probs(*inputs, return_entropy=True, max_bytes=1024, **options)[:3]

    theirs = partial(eager_log_probs, **options)
    check(ours, theirs, x, weight, target, kernels=dtype != torch.float64, precision=torch.finfo(dtype).eps)


def test_entropy_and_argmax_with_forbidden_tokens(device, tiling):
    x, weight, _ = head(device, n=3, vocabulary=300)
    bias, target = torch.zeros(300, device=device), torch.tensor([250, -100, 299], device=device)
    bias[:200] = -torch.inf
    check(lambda *t: lk.linear_log_probs(*t, return_entropy=True)[:3], eager_log_probs, x, weight, target, bias)
    out = lk.linear_log_probs(x, weight, target, bias, return_argmax=True)
    assert torch.equal(out.argmax, F.linear(x, weight, bias).argmax(-1).where(target >= 0, -1))
    assert out.entropy is None
    with pytest.raises(ValueError, match=r"^temperature"):
        lk.linear_log_probs(x, weight, target, temperature=0)


class Work(TorchDispatchMode):
    """Counts the multiplications in matmuls, the waits for the device, and the largest tensor's bytes."""

    products = waits = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            self.products += result.numel() * args[name != "mm"].shape[1]
        self.waits += name in ("nonzero", "_local_scalar_dense")
        self.largest = max(
            self.largest, *(t.untyped_storage().nbytes() for t in tree_leaves(result) if torch.is_tensor(t)), 0
        )
        return result


@pytest.mark.parametrize(
    ("change", "options", "matmuls"),
    [
        (None, {}, 3),
        (None, {"reduction": "none"}, 4),
        ("frozen head", {}, 2),
        ("no_grad", {}, 1),
        ("half ignored", {}, 1.5),
        ("half ignored", {"skip_ignored": False}, 3),
    ],
)
def test_no_needless_matmul(device, change, options, matmuls):
    x, weight, _ = head(device, n=8)
    target = torch.arange(8, device=device)
    weight.requires_grad_(change != "frozen head")
    if change == "half ignored":
        target[::2] = -100
    with Work() as work, torch.set_grad_enabled(change != "no_grad"):
        loss = lk.liger_fused_linear_cross_entropy(x, weight, target, max_bytes=2048, **options)
        if loss.requires_grad:
            loss.sum().backward()
    assert work.products == matmuls * 8 * weight.numel()
    assert options.get("skip_ignored", True) or not work.waits


@pytest.mark.parametrize(("options", "bound"), [({"max_bytes": 5000}, 5000), ({"chunk_mem_const": 8}, 8 * 40 * 4 * 4)])
def test_no_tensor_is_larger_than_the_bound(device, options, bound):
    x, weight, target = head(device, n=40, width=4, vocabulary=128)
    with Work() as work:
        lk.liger_fused_linear_cross_entropy(x, weight, target, **options).backward()
    assert bound / 2 < work.largest <= bound


@pytest.mark.parametrize(("trains_head", "tokens"), [(False, 10), (True, 40)])
def test_a_frozen_head_takes_no_more_tokens_at_once_than_it_gains_from(device, monkeypatch, trains_head, tokens):
    monkeypatch.setattr("liger_kernels.ops.lm_head.passes._AMPLE_TOKENS", 12)
    x, weight, target = head(device, n=40, width=4, vocabulary=128)
    with Work() as work:
        lk.liger_fused_linear_cross_entropy(x, weight.requires_grad_(trains_head), target.abs()).backward()
    assert work.largest == tokens * 128 * 4


def test_the_last_row_of_logits_is_as_long_as_the_others():
    """cuBLAS takes an aligned stride as leave to read whole words, which compute-sanitizer finds past the end."""
    x, weight, _ = head("cpu", BF16, vocabulary=63)
    logits = Chunks(Linear(x, weight, None), length=len(x)).buffer
    assert logits.shape == (len(x), 63) and logits.stride() == (64, 1)
    assert logits.untyped_storage().nbytes() == len(x) * 64 * BF16.itemsize


@pytest.mark.parametrize("count", [None, 11, torch.tensor(11)])
@pytest.mark.parametrize("shifted", [False, True])
def test_causal_lm_loss_is_transformers_own(device, shifted, count):
    from transformers.loss.loss_utils import ForCausalLMLoss

    x, weight, labels = head(device, n=8)
    x, labels, bias = x.view(2, 4, -1), labels.view(2, 4), randn(100, device=device)
    options = {"num_items_in_batch": count, "shift_labels": labels.flip(0) if shifted else None, "use_cache": False}
    logits = F.linear(x, weight, bias)
    losses = (
        ForCausalLMLoss(logits, labels, 100, **options),
        lk.LigerForCausalLMLoss(logits, labels, 100, **options),
        lk.LigerForCausalLMLoss(
            None, labels, 100, hidden_states=x, lm_head_weight=weight, lm_head_bias=bias, **options
        ),
    )
    want, *ours = ((loss, *torch.autograd.grad(loss, (x, weight, bias), retain_graph=True)) for loss in losses)
    torch.testing.assert_close(ours, [want, want])


def test_causal_lm_loss_options_and_errors(device):
    x, weight, target = head(device)
    loss = partial(lk.LigerForCausalLMLoss, None, None, shift_labels=target, hidden_states=x, lm_head_weight=weight)
    got = loss(100, final_logit_softcapping=2.0, logit_scale=0.5, label_smoothing=0.1, hidden_size=16)
    torch.testing.assert_close(got, eager(0.5 * x @ weight.T, target, softcap=2.0, label_smoothing=0.1))
    bias = torch.randn(100, device=device)
    torch.testing.assert_close(loss(100, bias=bias), eager(F.linear(x, weight, bias), target))
    bad = [
        ("shift_labels", {"shift_labels": target[:3]}),
        ("shift_labels", {"shift_labels": target[:6].view(3, 2), "hidden_states": x[:6].view(2, 3, -1)}),
        ("hidden_states and lm_head_weight", {"lm_head_weight": None}),
        ("logit_scale", {"logit_scale": torch.tensor(2.0)}),
        ("chunk_mem_const", {"chunk_mem_const": -1}),
        ("reduction", {"reduction": "none", "num_items_in_batch": 3}),
        ("num_items_in_batch", {"num_items_in_batch": torch.ones(2)}),
    ]
    for name, arguments in bad:
        with pytest.raises((TypeError, ValueError), match=f"^{name}"):
            loss(100, **arguments)
    with pytest.raises(ValueError, match=r"^vocab_size"):
        loss(99)
