"""Single ops on the stand-in, what takes the place of the costly ones, and that the stand-in sees those."""

from collections import Counter

import pytest
import torch

import liger_kernels as lk
from liger_kernels import _runtime as rt
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS
from liger_kernels.nn import LigerEmbedding
from liger_kernels.ops.lm_head.chunks import Chunks, Linear

from ..oracle import as_tuple, assert_accurate
from .costs import Cost, CostlyOp, added, costly_ops

BF16 = torch.bfloat16


def npu(*values):
    return torch.tensor(values).to("npu")


def matrix():
    return torch.ones(2, 2, dtype=BF16, device="npu")


@pytest.mark.parametrize(
    ("op", "cost"),
    [
        (lambda ids: torch._assert_async(ids[0]), Cost.FALLBACK),
        (lambda ids: torch.nonzero_static(ids, size=2), Cost.FALLBACK),
        (lambda ids: ids.sort(), Cost.AI_CPU),
        (lambda ids: torch.searchsorted(ids, ids), Cost.AI_CPU),
        (lambda ids: ids.nonzero(), Cost.WAIT),
        (lambda ids: ids[ids > 1], Cost.WAIT),
        (lambda ids: ids[0].item(), Cost.WAIT),
        (lambda ids: ids.cpu(), Cost.WAIT),
        (lambda ids: rt.copy_to_host(ids)(), Cost.WAIT),
        (lambda ids: torch.ones(2).to(ids.device, non_blocking=True), Cost.WAIT),
        (lambda ids: rt.copy_to_device(torch.ones(2), ids.device), None),
        (lambda ids: matrix().addmm_(matrix(), matrix()), Cost.WIDENING),
        (lambda ids: ids.float().sort(), None),
        (lambda ids: torch.addmm(matrix()[0], matrix(), matrix()), None),
    ],
)
def test_the_stand_in_judges(op, cost):
    ids = npu(1, 2)
    with costly_ops() as costly:
        op(ids)
    assert [each.cost for each in costly.elements()] == ([cost] if cost else [])


def test_an_op_counts_as_added_if_it_is_ours_or_more_frequent():
    def count(**times):
        return Counter({CostlyOp(Cost.AI_CPU, "sort", caller): n for caller, n in times.items()})

    assert not added(count(transformers=2), count(transformers=2))
    assert added(count(transformers=3), count(transformers=2))
    assert added(count(liger_kernels=1), count(transformers=2))


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)
def test_an_op_costs_nothing_but_waiting_for_its_labels_or_ids(op, launches):
    inputs = op.inputs(SMALL.on("npu", BF16))
    with costly_ops() as costly:
        outputs = [y for y in as_tuple(op.ours(*inputs)) if y.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    has_ids = any(torch.is_tensor(each) and not each.is_floating_point() for each in inputs)
    assert launches and {each.cost for each in costly} <= ({Cost.WAIT} if has_ids else set()), costly


@pytest.mark.parametrize("n_ids", [5, 2**20, 2**20 + 1])
def test_ids_are_sorted_and_counted_as_integers_would_be(n_ids):
    inside = torch.tensor([n_ids - 1, 0, n_ids - 2, 3, n_ids - 1, 0, n_ids // 2, n_ids - 2])
    ids = torch.cat((inside, torch.tensor([-7, n_ids, 2**40, -1])))[torch.randperm(12)]
    on_npu, wanted = ids.to("npu"), inside.to("npu")
    with costly_ops() as costly:
        got = rt.sort_ids(on_npu, n_ids)
        ends = rt.ends_of(wanted, got.ids, n_ids)
    want = ids.sort(stable=True)
    assert torch.equal(got.ids.cpu()[2:-2], want.values[2:-2]) and torch.equal(
        got.places.cpu()[2:-2], want.indices[2:-2]
    )
    assert (got.ids.cpu()[:2] < 0).all() and (got.ids.cpu()[-2:] >= n_ids).all()
    torch.testing.assert_close(ends.cpu(), torch.searchsorted(want.values, inside, right=True, out_int32=True))
    assert bool(costly) == (n_ids > 2**20)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("flags", [(0, 1, 1, 0, 1), (0, 0), (1, 1)])
def test_positions(flags):
    on_npu = npu(*flags).bool()
    with costly_ops() as costly:
        got = rt.positions(on_npu, sum(flags))
    assert not costly
    torch.testing.assert_close(got.cpu(), torch.tensor(flags).nonzero()[:, 0])


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_product_is_added_a_slab_at_a_time(monkeypatch, dtype):
    monkeypatch.setattr("liger_kernels._runtime.matmul._NPU_SLAB_ELEMENTS", 5 * 8)
    total, a, b = (torch.randn(shape).to(dtype) for shape in ((11, 8), (11, 6), (6, 8)))
    got, rows, plain = total.to("npu"), [], torch.Tensor.addmm_
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda slab, *ab, **k: rows.append(len(slab)) or plain(slab, *ab, **k))
    operands = a.to("npu"), b.to("npu")
    with costly_ops() as costly:
        rt.add_product(got, *operands, scale=0.3)
    assert not costly and rows == [4, 4, 3]
    assert_accurate(got.cpu(), total + 0.3 * (a @ b), total.double() + 0.3 * a.double() @ b.double())


def test_a_slab_of_a_transposed_operand_is_bounded_too(monkeypatch):
    monkeypatch.setattr("liger_kernels._runtime.matmul._NPU_SLAB_ELEMENTS", 32)
    total, a, b = (torch.randn(shape).to("npu", BF16) for shape in ((5, 2), (16, 5), (16, 2)))
    parts, plain = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda part, *rest, **k: parts.append(part.numel()) or plain(part, *rest, **k))
    rt.add_product(total, a.T, b)
    assert parts == [32, 32, 16]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_wide_sum_casts_a_slab_at_a_time(monkeypatch, axis):
    monkeypatch.setattr("liger_kernels._runtime.matmul._NPU_SLAB_ELEMENTS", 24)
    monkeypatch.setattr("tests.npu.costs.LARGE", 24)
    x = torch.randn(7, 9).to("npu", BF16)
    with costly_ops() as theirs:
        want = x.sum(axis, dtype=torch.float32)
    with costly_ops() as ours:
        got = rt.wide_sum(x, axis, torch.float32)
    assert theirs and not ours
    torch.testing.assert_close(got.cpu(), want.cpu())


def test_the_logits_have_no_gaps_between_their_rows():
    x, weight = torch.randn(3, 8).to("npu"), torch.randn(63, 8).to("npu")
    assert Chunks(Linear(x, weight, None), length=3).buffer.is_contiguous()


@pytest.mark.usefixtures("_either_way")
def test_a_bad_label_or_id_is_named():
    x, weight = torch.randn(2, 8).to("npu"), torch.randn(5, 8).to("npu")
    with pytest.raises(ValueError, match=r"^target holds 8"):
        lk.liger_cross_entropy(x, npu(0, 8))
    with pytest.raises(ValueError, match=r"^target holds 5"):
        lk.liger_fused_linear_cross_entropy(x, weight, npu(5, 0), skip_ignored=False)
    with pytest.raises(ValueError, match=r"^score_ids holds 5"):
        lk.linear_log_probs(x, weight, npu(1, 0), score_ids=npu([5], [0]), skip_ignored=False)
    with pytest.raises(ValueError, match=r"^indices must be in"):
        LigerEmbedding(5, 8).to("npu")(npu(5))


def test_log_probabilities_within_a_support():
    inputs = torch.randn(2, 8), torch.randn(9, 8), torch.tensor([1, 4]), torch.tensor([[8, 3, 8, -1], [4, 0, 2, 0]])
    x, weight, target, support = (each.to("npu") for each in inputs)
    with costly_ops() as costly:
        got = lk.linear_log_probs(x, weight, target, support_ids=support).log_probs
    logits = inputs[0] @ inputs[1].T
    want = torch.stack((logits[0, [1, 3, 8]].log_softmax(0)[0], logits[1, [4, 0, 2]].log_softmax(0)[0]))
    torch.testing.assert_close(got.cpu(), want)
    assert {each.cost for each in costly} == {Cost.WAIT}
