"""Routed experts against every expert on every token; and that they never wait, repeat, and keep little."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from liger_kernels import _runtime
from liger_kernels.fused.grouped_linear import GroupedLinear
from liger_kernels.fused.routed_experts import Experts, Routing, routed_experts
from liger_kernels.nn import LigerFusedMoEFunction
from liger_kernels.ops.expert_gate.reference import Gate
from liger_kernels.ops.grouped_matmul.op import grouped_matmul
from liger_kernels.ops.routing import op as routing

from ..oracle import DTYPES, assert_accurate, check, randn, recording

EXPERTS, TOKENS, CHOICES, HIDDEN, INNER = 4, 9, 3, 72, 64  # in bf16, sizes that torch's own kernel takes
BF16 = torch.bfloat16
moe = LigerFusedMoEFunction.apply


def scaled(scale, *shape, **options):
    return (scale * randn(*shape, grad=False, **options)).requires_grad_()


def inputs(device, dtype=torch.float32, tokens=TOKENS):
    """Nobody chooses expert 1, and a token may choose another twice."""
    new = partial(scaled, dtype=dtype, device=device)
    choices = torch.tensor([0, 2, 3])[torch.randint(3, (tokens, CHOICES))].to(device)
    weights = new(HIDDEN**-0.5, EXPERTS, 2 * INNER, HIDDEN), new(INNER**-0.5, EXPERTS, HIDDEN, INNER)
    return [new(1, tokens, HIDDEN), *weights, choices, new(1, tokens, CHOICES)]


def by_shares(outputs, choices, shares):
    is_chosen = choices.to(shares.device) == torch.arange(len(outputs), device=shares.device)[:, None, None]
    return (outputs * (is_chosen * shares).sum(-1, keepdim=True)).sum(0).to(outputs.dtype)


def swiglu(both):
    return F.silu(both[..., :INNER]) * both[..., INNER:]


def dense(x, gate_up, down, choices, shares):
    return by_shares(swiglu(x @ gate_up.mT) @ down.mT, choices, shares)


def unchecked(x, gate_up, down, choices, shares):
    experts = Experts(GroupedLinear(gate_up.mT), GroupedLinear(down.mT), Gate("silu"))
    return routed_experts(x, experts, Routing(choices, shares))


def results(function, arguments):
    y = function(*arguments)
    return y, *torch.autograd.grad(y, [each for each in arguments if each.requires_grad], y.detach().cos())


@pytest.mark.parametrize(("tokens", "k", "n_experts"), [(1, 1, 1), (0, 2, 3), (333, 3, 37), (70, 8, 300), (9, 2, 600)])
def test_the_sort_is_stable_and_leaves_out_what_is_no_expert(device, tiling, launches, tokens, k, n_experts):
    choices = torch.randint(-2, n_experts + 3, (tokens, k))
    choices[5:6], choices[6:7] = 2**32, -(2**40)
    places, ends = routing.sort(choices.to(device), n_experts, like=randn(1, device=device))
    ids = choices.flatten().tolist()
    order = sorted((i for i, each in enumerate(ids) if 0 <= each < n_experts), key=ids.__getitem__)
    rows = {choice: row for row, choice in enumerate(order)}
    assert places.flatten().tolist() == [rows.get(i, len(ids)) for i in range(len(ids))]
    assert ends.tolist() == [sum(0 <= each <= expert for each in ids) for expert in range(n_experts)]
    assert launches == (["count_choices_kernel", "place_choices_kernel"] if n_experts <= 512 else [])


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_groups_of_any_size_and_rows_after_the_last(device, dtype, inputs_first):
    counts = [0, 129, 0, 0, 128, 1, 0]
    ends = torch.tensor(counts).cumsum(0).int().to(device)
    weight = randn(7, *((70, 131) if inputs_first else (131, 70)), dtype=dtype, device=device)

    def ours(rows, weight):
        with_garbage = F.pad(rows, (0, 0, 0, 3), value=torch.nan)
        return grouped_matmul(with_garbage, weight if inputs_first else weight.mT, ends, all_rows=False)[:-3]

    def looped(rows, weight):
        return torch.cat(list(map(torch.mm, rows.split(counts), weight if inputs_first else weight.mT)))

    check(ours, looped, randn(sum(counts), 70, dtype=dtype, device=device), weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ligers_function(device, dtype):
    arguments = inputs(device, dtype)
    arguments[3] = arguments[3].int()
    check(moe, dense, *arguments)
    for grad in results(moe, arguments)[2:4]:
        assert grad.is_contiguous() and not grad[1].any()


@pytest.mark.parametrize("wanted", [0, 1, 2, 4])
def test_one_input_alone_wants_a_gradient(device, wanted):
    check(moe, dense, *(each if i == wanted else each.detach() for i, each in enumerate(inputs(device))))


def test_frozen_weights_cost_no_matmul_and_no_second_spread(device, launches):
    x, gate_up, down, choices, shares = inputs(device)
    results(moe, [x, gate_up.detach(), down.detach(), choices, shares])
    assert "grouped_gemm_weight_kernel" not in launches and launches.count("move_tokens_kernel") == 4


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_choice_that_is_no_expert_adds_nothing(device, dtype):
    arguments = inputs(device, dtype)
    arguments[3][::2, 0], arguments[3][1], arguments[3][2, 1] = EXPERTS, -1, 2**31 + 1
    check(unchecked, dense, *arguments)
    arguments[3].fill_(EXPERTS)
    assert not any(each.any() for each in results(unchecked, arguments))


def test_no_tokens(device):
    y, _, *weight_grads, _ = results(moe, inputs(device, BF16, tokens=0))
    assert y.shape == (0, HIDDEN) and not any(grad.any() for grad in weight_grads)


def gpt_oss(both):
    gate, up = both[..., ::2].clamp(max=0.75), both[..., 1::2].clamp(-0.75, 0.75)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def tanh_gate(both):
    return both[..., :INNER].tanh() * both[..., INNER:]


GATES = {
    "gpt-oss": (Gate("quick_gelu", "interleaved", 0.75, 1.0), gpt_oss),
    "clamped": (
        Gate("silu", limit=0.75),
        lambda y: F.silu(y[..., :INNER].clamp(max=0.75)) * y[..., INNER:].clamp(-0.75, 0.75),
    ),
    "no up": (Gate("relu2", "gate alone"), lambda y: y.relu().square()),
    "its own": (tanh_gate, tanh_gate),
}


def with_everything(name, device, dtype):
    """Biases, adapters on both layers, and weights with their inputs first. Gives ours, the formula, the inputs."""
    (gate, formula), new = GATES[name], partial(scaled, dtype=dtype, device=device)
    x, _, _, choices, shares = inputs(device, dtype)

    def layer(inputs, outputs):
        shapes = (inputs, outputs), (inputs, 3), (3, outputs), (outputs,)
        return [new(inputs**-0.5, EXPERTS, *shape) for shape in shapes]

    def ours(x, shares, up, a, b, up_bias, down, c, d, down_bias):
        experts = Experts(GroupedLinear(up, a, b), GroupedLinear(down, c, d), gate, up_bias, down_bias)
        return routed_experts(x, experts, Routing(choices, shares, all_local=True))

    def merged(x, shares, up, a, b, up_bias, down, c, d, down_bias):
        inner = formula(x @ up + x @ a @ b + up_bias[:, None])
        return by_shares(inner @ down + inner @ c @ d + down_bias[:, None], choices, shares)

    return ours, merged, [x, shares, *layer(HIDDEN, INNER if name == "no up" else 2 * INNER), *layer(INNER, HIDDEN)]


@pytest.mark.parametrize("name", GATES)
def test_gates_with_biases_and_adapters(device, name):
    ours, merged, arguments = with_everything(name, device, torch.float32)
    check(ours, merged, *arguments)
    if device.type != "npu":  # the references, which fp64 takes
        doubles = [each.detach().double().requires_grad_() for each in arguments]
        torch.testing.assert_close(results(ours, doubles), results(merged, doubles))


@pytest.mark.slow
def test_small_tiles(device, target):
    target("Ascend910B1", 4096)
    ours, merged, arguments = with_everything("gpt-oss", device, torch.float32)
    check(ours, merged, *arguments)


def test_biases_and_adapters_in_bf16(device):
    ours, merged, arguments = with_everything("no up", device, BF16)
    check(ours, merged, *arguments)


def test_autocast_gives_the_matmuls_its_dtype_and_each_gradient_its_tensors(device):
    arguments, kept = inputs(device), []

    def under_autocast(function):
        with (
            torch.autocast(device.type, BF16),
            torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
        ):
            y = function(*arguments).float()
        return y, *torch.autograd.grad(y, [each for each in arguments if each.requires_grad], torch.ones_like(y))

    got = under_autocast(moe)
    assert {each.dtype for each in kept if each.dim() > 1 and each.is_floating_point()} == {BF16}
    y = dense(*arguments)
    exact = y, *torch.autograd.grad(y.sum(), [each for each in arguments if each.requires_grad])
    for ours, eager, truth in zip(got, under_autocast(dense), exact, strict=True):
        assert ours.dtype == torch.float32
        assert_accurate(ours, eager, truth, precision=torch.finfo(BF16).eps)


def test_nothing_as_wide_as_a_token_is_kept_for_each_choice(device):
    ours, _, arguments = with_everything("gpt-oss", device, torch.float32)
    kept, given = [], {each.untyped_storage().data_ptr() for each in arguments}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        ours(*arguments)
    new = [each for each in kept if each.untyped_storage().data_ptr() not in given]
    assert [each.shape for each in new if each.numel() > TOKENS * CHOICES * EXPERTS] == [(TOKENS * CHOICES, 2 * INNER)]


class NoReading(TorchDispatchMode):
    """Refuses the ops whose result the host must wait for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_host_never_waits(device, monkeypatch, dtype):
    ours, _, arguments = with_everything("gpt-oss", device, dtype)
    calls = [(ours, arguments), (moe, inputs(device, dtype))]
    monkeypatch.setattr(_runtime, "leaves_checks_to_host", lambda device: False)  # as on a GPU
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        with NoReading():
            outputs = [results(*call) for call in calls]
    finally:
        set_mode("default")
    assert all(each.isfinite().all() for output in outputs for each in output)


def test_every_run_has_the_same_bits(device):
    arguments = inputs(device, BF16, tokens=TOKENS if device.type == "cpu" else 20011)
    first = results(moe, arguments)
    for _ in range(2):
        assert all(map(torch.equal, results(moe, arguments), first))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(device, reentrant):
    ours, _, arguments = with_everything("gpt-oss", device, torch.float32)
    want = torch.autograd.grad(ours(*arguments).sum(), arguments)
    with recording() as launches:
        checkpoint(ours, *arguments, use_reentrant=reentrant).sum().backward()
    assert all(torch.equal(each.grad, grad) for each, grad in zip(arguments, want, strict=True))
    assert launches.count("expert_gate_kernel") == (3 if reentrant else 2)


@pytest.mark.slow
def test_it_compiles_whole_for_any_number_of_tokens(device, launches):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((TOKENS, "default"), (TOKENS + 2, "fail_on_recompile")):
        arguments = inputs(device, BF16, tokens)
        launches.clear()
        with torch.compiler.set_stance(stance):
            got = results(compiled, arguments)
        assert launches.count("expert_gate_kernel") == 2
        torch.testing.assert_close(got, results(moe, arguments))


BAD = {
    "x": (0, [lambda x: x[None], lambda x: x.long(), lambda x: None]),
    "gate_up_proj": (1, [lambda w: w[:, 1:], lambda w: w.mT, lambda w: w[0], lambda w: w[:0], lambda w: w.half()]),
    "down_proj": (2, [lambda w: w[1:], lambda w: w.mT, lambda w: None, lambda w: w.to("meta")]),
    "top_k_index": (
        3,
        [
            lambda i: i.float(),
            lambda i: i[1:],
            lambda i: i[:, :0],
            lambda i: i.tolist(),
            lambda i: i + 1,
            lambda i: i - 1,
        ],
    ),
    "top_k_weights": (4, [lambda s: s[:, 1:], lambda s: s.long(), lambda s: None]),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named(name):
    position, changes = BAD[name]
    for change in changes:
        arguments = inputs("cpu")
        arguments[position] = change(arguments[position])
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            moe(*arguments)


def test_a_gate_that_changes_the_rows_is_refused(device):
    x, gate_up, down, choices, shares = inputs(device)
    for gate, message in ((lambda both: swiglu(both)[1:], "must keep their 27 rows"), (torch.tanh, "^weight must")):
        experts = Experts(GroupedLinear(gate_up.mT), GroupedLinear(down.mT), gate)
        with pytest.raises(ValueError, match=message):
            routed_experts(x, experts, Routing(choices, shares, all_local=True))
