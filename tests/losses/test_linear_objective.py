"""The driver of the post-training losses: its chunks, its work and memory, and when it needs the head."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from liger_kernels._runtime import Launch
from liger_kernels.nn.grpo import liger_fused_linear_grpo
from liger_kernels.nn.preference import liger_fused_linear_dpo, liger_fused_linear_kto, liger_fused_linear_orpo
from liger_kernels.ops.lm_head import objective
from liger_kernels.ops.lm_head.chunks import Linear
from liger_kernels.ops.lm_head.reference import Head
from liger_kernels.ops.token_stats.shards import WHOLE

from ..oracle import DTYPES, LAYOUTS, assert_accurate, check, strided
from . import policies
from .policies import ROW, assert_agree, in_fp64, logits_of, model, paired, rollout, targets
from .test_linear_losses import Work

OURS = partial(liger_fused_linear_dpo, use_ref_model=False, compute_nll_loss=True, beta=0.7)
ORACLE = partial(paired, "dpo", use_ref_model=False, compute_nll_loss=True, beta=0.7)


def ours(*inputs, **options):
    return OURS(*inputs, **{"max_bytes": 4 * ROW} | options)[0]


def eager(*inputs):
    return ORACLE(*inputs)[0]


def inputs(device, dtype=torch.float32):
    x, weight, bias = model(device, dtype)
    return x, weight, targets(device), bias


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(device, tiling, dtype):
    check(ours, eager, *inputs(device, dtype), precision=torch.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [1, 3, 4, 7, 100])
@pytest.mark.parametrize(
    ("batch", "prompts"), [(2, ()), (6, ()), (6, (0, 2, 1, 0, 2, 1))], ids=["one pair", "whole", "ragged"]
)
def test_any_bound_gives_the_same(device, batch, prompts, rows):
    x, weight, bias = model(device, batch=batch, length=2)
    assert_agree(OURS, ORACLE, x, weight, targets(device, batch, 2, prompts), bias, max_bytes=rows * ROW)


@pytest.mark.parametrize("learning", [(0,), (1,), (3,), (0, 3)], ids=str)
def test_partly_frozen(device, learning):
    tensors = [t.requires_grad_(i in learning) for i, t in enumerate(inputs(device))]
    assert_agree(OURS, ORACLE, *tensors, max_bytes=4 * ROW)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, layout):
    x, weight, target, bias = inputs(device)
    assert_agree(OURS, ORACLE, strided(x, layout), strided(weight, layout), target.T.contiguous().T, bias)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)], ids=["no pairs", "no tokens", "all ignored"])
def test_nothing_to_learn(device, shape):
    (x, weight, bias), target = model(device, torch.float32, *shape), targets(device, *shape, (3, 3))
    ones = torch.ones(shape[0], device=device)
    for loss, metrics in (
        OURS(x, weight, target, bias),
        liger_fused_linear_kto(x, weight, target, ones > 0, bias, x, weight),
        liger_fused_linear_grpo(x, weight, target, target >= 0, ones, bias, ref_input=x, ref_weight=weight),
    ):
        assert all(t.isfinite().all() for t in (loss, *metrics))
        assert not any(d.any() for d in torch.autograd.grad(loss, (x, weight, bias)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    def cast(function):
        return torch.autocast(device.type, dtype)(function)

    check(cast(ours), cast(eager), *inputs(device), exact=eager, precision=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("how", ["ZeRO-3", "FSDP"])
def test_the_head_may_be_gone_by_the_backward(device, how, dtype):
    x, weight, target, bias = inputs("cpu" if dtype == torch.float64 else device, dtype)
    want = torch.autograd.grad(ours(x, weight, target, bias), (x, weight, bias))
    loss = ours(x, weight, target, bias)
    for parameter in (weight, bias):
        parameter.data.fill_(torch.nan)
        if how == "ZeRO-3":
            parameter.data = parameter.new_empty(0)
        else:
            parameter.untyped_storage().resize_(0)
    for again in (True, False):
        got = torch.autograd.grad(loss, (x, weight, bias), retain_graph=again)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_scaled_backward_repeats_only_while_the_graph_is_kept(device):
    x, weight, target, bias = inputs(device)
    loss = 3 * ours(x, weight, target, bias)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, weight, create_graph=True)
    assert torch.equal(*(torch.autograd.grad(loss, weight, retain_graph=again)[0] for again in (True, False)))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_loss_scale_reaches_fp16_gradients_in_time(device):
    x, weight, _ = model(device, torch.float16)
    tensors = x, weight, *rollout(logits_of(x, weight))[:3]
    options = {"beta": 0.0, "num_items_in_batch": 2**26}  # unscaled, every logit's gradient rounds to 0
    got, plain, exact = (
        policies.results(function, values, options, factor=2**24)[-2:]
        for function, values in (
            (liger_fused_linear_grpo, tensors),
            (policies.grpo, tensors),
            (policies.grpo, [*map(in_fp64, tensors)]),
        )
    )
    for triple in zip(got, plain, exact, strict=True):
        assert_accurate(*triple)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(device, reentrant):
    x, weight, target, bias = inputs(device)
    checkpoint(ours, x, weight, target, bias, use_reentrant=reentrant).backward()
    torch.testing.assert_close((x.grad, weight.grad), torch.autograd.grad(eager(x, weight, target, bias), (x, weight)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "orpo", "kto", "grpo"])
def test_compiled_as_one_graph_with_gradients_from_the_forward(device, name):
    (x, weight, target, bias), reference = inputs(device), model(device, grad=False)
    ids, mask, advantages, ref, old = rollout(logits_of(x, weight, bias))
    function, arguments, options = {
        "dpo": (liger_fused_linear_dpo, (target, bias, *reference), {}),
        "orpo": (liger_fused_linear_orpo, (target, bias), {"nll_target": ids}),
        "kto": (liger_fused_linear_kto, (target, advantages > 0, bias, *reference), {}),
        "grpo": (liger_fused_linear_grpo, (ids, mask, advantages, bias, ref, old), {"loss_type": "vespo"}),
    }[name]
    want = policies.results(function, (x, weight, *arguments), options)
    torch.compiler.reset()

    def compiled(*inputs, **options):
        result = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)(*inputs, **options)
        weight.data.fill_(torch.nan)
        return result

    torch.testing.assert_close(policies.results(compiled, (x, weight, *arguments), options), want)


class Memory(Work):
    """Also follows the bytes of the storages that are made and still alive."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in given:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


GSPO = {"importance_sampling_level": "sequence"}


@pytest.mark.parametrize(
    ("name", "batch", "change", "options", "matmuls"),
    [
        ("dpo", 8, None, {}, 4),
        ("dpo", 4, None, {}, 4),
        ("dpo", 2, None, {}, 4.5),  # a pair takes two chunks, and the second is kept
        ("dpo", 8, "half is prompt", {}, 2),
        ("dpo", 2, "half is prompt", {}, 2),
        ("dpo", 2, "frozen head", {}, 3),
        ("dpo", 8, "no_grad", {}, 2),
        ("grpo", 1, None, {}, 3),
        ("grpo", 8, "half is prompt", {}, 1.5),
        ("grpo", 2, None, GSPO, 3),
        ("grpo", 1, None, GSPO, 3.5),
        ("grpo", 1, "on policy", GSPO, 3),
    ],
    ids=str,
)
def test_work_and_memory(device, monkeypatch, name, batch, change, options, matmuls):
    """Llama 3's head on 8192 tokens, scaled down: half of the tokens just fit the bound. No kernel runs."""
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    tokens, width, vocabulary = 64, 128, 4032
    bound, shape = tokens // 2 * 4 * (vocabulary + width), (batch, tokens // batch)
    x = torch.zeros(*shape, width, device=device, requires_grad=True)
    weight = torch.zeros(vocabulary, width, device=device, requires_grad=change != "frozen head")
    target, zeros = torch.zeros(shape, dtype=torch.int64, device=device), torch.zeros(shape, device=device)
    if change == "half is prompt":
        target[:, : shape[1] // 2] = -100
    with Memory() as work, torch.set_grad_enabled(change != "no_grad"):
        if name == "dpo":
            loss, _ = liger_fused_linear_dpo(x, weight, target, None, x, weight, max_bytes=bound)
        else:
            rest = target >= 0, zeros[:, 0], None, zeros, None if change == "on policy" else zeros
            loss, _ = liger_fused_linear_grpo(x, weight, target, *rest, max_bytes=bound, **options)
        forward = work.products
        if loss.requires_grad:
            (loss / 2).backward()
    assert work.products == forward <= matmuls * tokens * weight.numel()
    beyond = work.peak - sum(t.nbytes for t in (x, weight) if t.grad is not None)
    assert bound / 2 < beyond <= bound + 400 * tokens


def test_the_default_bound_holds_a_pair_of_llama_3s_sequences():
    hidden, weight = (torch.empty(n, 4096, dtype=torch.bfloat16, device="meta") for n in (8192, 128256))
    head = Head(Linear(hidden, weight, None), torch.empty(8192, device="meta"), WHOLE)
    visits = objective.schedule(head, objective.Groups(2, 2, 2048), objective.MAX_BYTES).visits
    assert visits == [(slice(0, 4096), True, True), (slice(4096, 8192), True, True)]
    assert objective.MAX_BYTES + 400 * 8192 < 1.1e9
