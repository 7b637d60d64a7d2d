"""The stand-ins of torch_npu's ops behind our passes: the same results, within their limits, where they are chosen."""

import json

import pytest
import torch
import torch.nn.functional as F

import liger_kernels as lk
from liger_kernels import _runtime as rt
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS
from liger_kernels.ops.grouped_matmul.op import grouped_matmul
from liger_kernels.ops.routing import op as routing
from liger_kernels.vendor import attention, choices, experts

from ..oracle import as_tuple, assert_accurate, recording
from ..patching import stand_ins
from ..patching.models import build
from . import fused_ops

BF16, NPU = torch.bfloat16, torch.device("npu", 0)


@pytest.fixture(autouse=True)
def _torch_npu_does_all(backend):
    backend("torch_npu")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(NPU, dtype).requires_grad_()


def results(function, *inputs):
    """The outputs, and the gradients for the same upstream at every call."""
    outputs = [y for y in as_tuple(function(*inputs)) if y is not None and y.requires_grad]
    upstream = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in outputs]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def vendors_calls(function, *inputs):
    """Those that the function makes, having checked that the results are ours, in their strides too."""
    with fused_ops.calls() as calls:
        got = results(function, *inputs)
    with choices.forced("ours"):
        want = results(function, *inputs)
    for ours, theirs in zip(want, got, strict=True):
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        assert theirs.squeeze().stride() == ours.squeeze().stride()
        error, size = (theirs.cpu().float() - ours.cpu().float()).norm(), ours.cpu().float().norm()
        assert error <= (1e-5 if ours.dtype == torch.float32 else 2 * torch.finfo(ours.dtype).eps) * size
    return set(calls)


NORM = {"npu_rms_norm", "npu_rms_norm_backward"}
SWIGLU, ROTARY = {"npu_swiglu", "npu_swiglu_backward"}, {"npu_rotary_mul"}
BY_VENDOR = {
    "rms_norm": NORM,
    "add_rms_norm": {"npu_add_rms_norm", "npu_rms_norm_backward"},
    "patch[norm + residual]": NORM,
    "swiglu": SWIGLU,
    "swiglu[packed]": SWIGLU,
    "rope": ROTARY,
}
SHARE_A_PASS = [
    op for op in SPECS if any(word in op.name.lower() for word in ("rms", "layer_n", "glu", "ro", "mlp", "norm +"))
]


@pytest.mark.parametrize("op", SHARE_A_PASS, ids=lambda op: op.name)
def test_an_op_gives_our_results(op):
    called = vendors_calls(op.ours, *op.inputs(SMALL.on("npu", torch.float32)))
    assert called >= BY_VENDOR.get(op.name, set())


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", BY_VENDOR)
def test_in_16_bits(name, dtype):
    (op,) = (op for op in SPECS if op.name == name)
    assert vendors_calls(op.ours, *op.inputs(SMALL.on("npu", dtype))) == BY_VENDOR[name]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("head_axis", [1, 2, -2])
def test_rope_in_each_layout_with_tables_whose_halves_differ(head_axis, transposed, batch):
    def heads(count):
        shape = (2, count, 5, 8) if head_axis == 1 else (2, 5, count, 8)
        x = torch.randn(shape).transpose(1, 2).contiguous().transpose(1, 2) if transposed else torch.randn(shape)
        return x.to(NPU).requires_grad_()

    def turned(q, k):
        return [y.mul_(2) for y in lk.rope(q, k, cos, sin, head_axis)]

    cos, sin = (torch.rand(batch, 5, 8).to(NPU) for _ in range(2))
    assert vendors_calls(turned, heads(4), heads(2)) == ROTARY


def turn(q_shape, table_shape, **options):
    table = torch.rand(table_shape).to(NPU)
    return lambda: ((lambda q, k: lk.rope(q, k, table, table, **options)), randn(*q_shape), randn(*q_shape))


@pytest.mark.parametrize(
    "call",
    [
        lambda: (lk.rms_norm, randn(8), randn(8)),
        lambda: (lk.rms_norm, randn(2, 8, dtype=BF16), randn(8)),
        lambda: (lk.rms_norm, randn(0, 8), randn(8)),
        lambda: (lambda x, weight: lk.rms_norm(x, weight, offset=1.0), randn(2, 8), randn(8)),
        lambda: (lk.swiglu, randn(2, 8, dtype=BF16), randn(2, 8)),
        lambda: (lk.swiglu, randn(0, 8)),
        lambda: (lk.geglu, randn(2, 8)),
        lambda: turn((2, 3, 8), (3, 8), unsqueeze_dim=0)(),
        lambda: turn((1, 2, 3, 8), (1, 3, 4))(),
        lambda: turn((1, 2, 3, 8), (1, 1, 8))(),
        lambda: turn((1, 2, 3, 8), (1, 3, 8), interleaved=True)(),
        lambda: turn((1, 1, 1, 896), (1, 1, 896))(),
        lambda: turn((1, 1000, 1, 2), (1, 1, 2))(),
    ],
)
def test_a_call_beyond_the_limits_goes_to_our_kernel(call):
    assert not vendors_calls(*call())


def test_bad_input_gets_our_error():
    with pytest.raises(ValueError, match=r"^eps"):
        lk.rms_norm(randn(2, 8), randn(8), -1.0)
    with pytest.raises(ValueError, match=r"^weight"):
        lk.rms_norm(randn(2, 8), randn(4))
    with pytest.raises(ValueError, match=r"^up"):
        lk.swiglu(randn(2, 8), randn(2, 6))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_matmuls_with_an_expert_that_nobody_chose(is_transposed):
    ends = torch.tensor([2, 2, 7], dtype=torch.int32).to(NPU)

    def plain(rows, weight):
        matrices = weight if is_transposed else weight.mT
        return torch.cat([part @ matrix for part, matrix in zip(rows.split([2, 0, 5]), matrices, strict=True)])

    inputs = randn(7, 4), randn(3, *((4, 6) if is_transposed else (6, 4)))
    with fused_ops.calls() as calls:
        got = results(lambda rows, w: grouped_matmul(rows, w if is_transposed else w.mT, ends, all_rows=True), *inputs)
    assert set(calls) == {"npu_grouped_matmul"}
    torch.testing.assert_close([each.cpu() for each in got], [each.cpu() for each in results(plain, *inputs)])


@pytest.mark.parametrize(
    ("shape", "takes"), [((1024, 2, 2), True), ((1025, 2, 2), False), ((1, 2, 65535), True), ((1, 65536, 2), False)]
)
def test_the_limits_of_the_grouped_matmul(shape, takes):
    rows, ends = torch.zeros(1, shape[1], device=NPU), torch.ones(shape[0], dtype=torch.int32, device=NPU)
    assert (experts.product(rows, torch.zeros(shape, device=NPU), ends, all_rows=True) is not NotImplemented) == takes


@pytest.mark.parametrize(
    ("dtype", "all_local", "takes"), [(BF16, True, True), (BF16, False, False), (torch.float16, True, False)]
)
def test_tokens_are_permuted_in_bf16_if_every_expert_is_here(dtype, all_local, takes):
    chosen = torch.tensor([[3, 0], [0, 1], [3, 1]]).to(NPU)

    def there_and_back(x, factors):
        places = routing.sort(chosen, 4, like=x).places
        return routing.combine(routing.spread(x, places, all_placed=all_local) * factors, places, all_placed=all_local)

    assert bool(vendors_calls(there_and_back, randn(3, 32, dtype=dtype), randn(6, 1, dtype=dtype))) == takes


def test_experts_that_are_shared_out_keep_our_routing():
    model = build("mixtral", experts="grouped_mm").to(NPU, BF16)
    lk.patch(model)
    (module,) = (each for each in model.modules() if hasattr(each, "gate_up_proj"))
    module._is_expert_parallel = True
    with fused_ops.calls() as calls, recording() as launched:
        module(randn(2, 32, dtype=BF16), torch.tensor([[0, 4], [4, 1]]).to(NPU), randn(2, 2, dtype=BF16))
    assert not calls and {"move_tokens_kernel", "grouped_gemm_kernel"} <= set(launched)


@pytest.mark.parametrize("options", [rt.AttentionOptions(), rt.AttentionOptions(scale=0.7, window=2)])
def test_attention_stays_within_each_sequence(options):
    ends, inputs = [4, 5, 9], [randn(1, heads, 9, 8, dtype=BF16) for heads in (4, 2, 2)]

    def plain(*heads):
        flat = (each.squeeze(0).transpose(0, 1) for each in heads)
        bounds = torch.tensor([0, *ends], dtype=torch.int32)
        return stand_ins.flash_attention(*flat, bounds, 4, **options._asdict()).unsqueeze(0)

    got = results(lambda *heads: attention.varlen_attention(*heads, ends, options), *inputs)
    theirs, exact = (
        results(plain, *(each.detach().to("cpu", dtype).requires_grad_() for each in inputs))
        for dtype in (BF16, torch.float64)
    )
    for triple in zip(got, theirs, exact, strict=True):
        assert_accurate(triple[0].cpu(), *triple[1:])


def test_attentions_dropout_is_passed_on_as_what_is_kept():
    q = torch.ones(1, 64, 8, 8, dtype=BF16, device=NPU)
    output = attention.varlen_attention(q, q, q, list(range(1, 9)), rt.AttentionOptions(dropout=0.25))
    assert 0.15 < (output == 0).float().mean().item() < 0.35


@pytest.mark.parametrize(("heads", "size", "n_sequences"), [(257, 8, 1), (1, 769, 1), (1, 8, 1025)])
def test_attention_beyond_the_limits_is_declined(heads, size, n_sequences):
    q, ends = torch.empty(1, heads, n_sequences, size, dtype=BF16, device=NPU), list(range(1, n_sequences + 1))
    assert attention.varlen_attention(q, q, q, ends, rt.AttentionOptions()) is None


def test_a_cpu_tensor_never_goes_to_torch_npu():
    with fused_ops.calls() as calls:
        torch.testing.assert_close(lk.swiglu(x := torch.randn(2, 8)), F.silu(x[:, :4]) * x[:, 4:])
    assert not calls


def vendors_jobs():
    return {job for job in choices.JOBS if choices.is_vendors(job, NPU)}


DEFAULTS = {"rms_norm_forward", "grouped_matmul", "token_permutation", "varlen_attention"}


def test_a_stored_choice_holds_for_its_chip_and_the_variable_overrides_it(backend):
    backend(None)
    assert vendors_jobs() == DEFAULTS
    choices.store("Ascend910B3", {"swiglu": "torch_npu"})
    choices.store("Ascend910B1", {"rope": "torch_npu"})
    choices.store("Ascend910B1", {"grouped_matmul": "ours"})
    assert vendors_jobs() == DEFAULTS ^ {"rope", "grouped_matmul"}
    assert choices.stored()["Ascend910B3"] == {"swiglu": "torch_npu"}
    backend("ours")
    assert not vendors_jobs()
    backend("vendor")
    with pytest.raises(ValueError, match=r"^LIGER_KERNELS_NPU_BACKEND must be one of 'ours', 'torch_npu'"):
        vendors_jobs()


def test_format_1_of_the_tuning_file_is_read_and_a_later_job_in_it_is_kept(backend):
    backend(None)
    choices.tuning_file().write_text('{"format": 1, "chips": {"Ascend910B1": {"swiglu": "torch_npu", "new": "ours"}}}')
    assert vendors_jobs() == DEFAULTS | {"swiglu"}
    choices.store("Ascend910B1", {"swiglu": "ours"})
    assert choices.stored() == {"Ascend910B1": {"swiglu": "ours", "new": "ours"}}


def test_a_chip_that_the_ops_are_not_documented_for_has_no_default(backend, target):
    backend(None)
    target("Ascend950PR_9579")
    assert not vendors_jobs()


@pytest.mark.parametrize(
    "content", ["", "[]", {"format": 2, "chips": {}}, {"format": 1}, {"format": 1, "chips": {"a": {"rope": "best"}}}]
)
def test_a_bad_tuning_file_is_named_and_not_overwritten(backend, content):
    backend(None)
    text = content if isinstance(content, str) else json.dumps(content)
    choices.tuning_file().write_text(text)
    for use in vendors_jobs, lambda: choices.store("Ascend910B1", {}):
        with pytest.raises(ValueError, match=r"tuning.json is no tuning file"):
            use()
    assert choices.tuning_file().read_text() == text
