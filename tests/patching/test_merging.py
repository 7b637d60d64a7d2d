"""An image's features go among the embeddings with the plain model's bits, and with no count in the backward."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import liger_kernels
from liger_kernels.patching.merging import MERGED, merged

from .models import assert_same_step, batch, build, outcome, pair, step

pytestmark = pytest.mark.usefixtures("formulas")
MARKS = torch.tensor([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]).bool()[..., None]
#: With these off, nothing else rounds differently in a tower or around it.
KERNELS_OFF = dict.fromkeys(("rope", "rms_norm", "layer_norm", "glu", "fused_linear_cross_entropy"), False)


class Selections(TorchDispatchMode):
    """Counts the op with which torch's backward waits for the device."""

    count = 0

    def __torch_dispatch__(self, op, types, inputs=(), named=None):
        self.count += op.overloadpacket.__name__ in ("masked_select", "masked_scatter_backward")
        return op(*inputs, **named or {})


def assert_same_bits(got, want):
    assert got.shape == want.shape and got.dtype == want.dtype
    assert torch.equal(*(tensor.detach().contiguous().view(torch.uint8) for tensor in (got, want)))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava", "llama4"])
def test_a_step_is_the_plain_one_without_the_count(name, device):
    (plain, ours), inputs = pair(name, device), batch(name, device)
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, MERGED) == "ran"
    for model, count in (plain, 1), (ours, 0):
        loss = model(**inputs).loss
        with Selections() as selections:
            loss.backward()
        assert selections.count == count


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava"])
def test_a_step_has_the_plain_ones_bits(name):
    plain, inputs = build(name), batch(name)
    liger_kernels.patch(ours := copy.deepcopy(plain), **KERNELS_OFF)
    (got, got_grads), (want, want_grads) = step(ours, inputs), step(plain, inputs)
    assert outcome(ours, MERGED) == "ran" and got_grads.keys() == want_grads.keys()
    assert_same_bits(got.logits, want.logits)
    for parameter, grad in want_grads.items():
        assert_same_bits(got_grads[parameter], grad)


@pytest.mark.parametrize(
    ("mask", "shape", "is_quick"),
    [
        pytest.param(MARKS, (4, 3), True, id="a value for each token"),
        pytest.param(MARKS.expand(2, 5, 3), (2, 2, 3), True, id="expanded"),
        pytest.param(MARKS, (7, 3), True, id="rows to spare"),
        pytest.param(MARKS & False, (2, 3), True, id="no marks"),
        pytest.param(MARKS, (11, 3), False, id="more rows than tokens"),
        pytest.param(MARKS, (13,), False, id="no whole rows"),
        pytest.param(MARKS & False, (0, 3), False, id="no rows"),
        pytest.param(MARKS[:1], (4, 3), False, id="one row of marks for all"),
        pytest.param(MARKS & torch.tensor([True, False, True]), (4, 3), False, id="some channels"),
    ],
)
def test_any_mask_and_features_give_torchs_bits(mask, shape, is_quick, device):
    mask = mask.to(device) if mask.is_contiguous() else mask[..., :1].to(device).expand_as(mask)
    embeddings, features = (torch.randn(each, device=device, requires_grad=True) for each in ((2, 5, 3), shape))
    upstream = torch.randn(3, 5, 2, device=device).permute(2, 1, 0)
    upstream[0, 0], upstream[0, 1, 0], upstream[1, 0, 1] = torch.nan, -0.0, torch.inf
    got, want = merged(torch.nn.Module(), embeddings, mask, features), embeddings.masked_scatter(mask, features)
    assert_same_bits(got, want)
    with Selections() as selections:
        grads = torch.autograd.grad(got, (embeddings, features), upstream)
    assert (selections.count == 0) == is_quick
    for ours, torchs in zip(grads, torch.autograd.grad(want, (embeddings, features), upstream), strict=True):
        assert_same_bits(ours, torchs)


def test_too_few_features_get_torchs_error():
    with pytest.raises(RuntimeError, match="Number of elements of source"):
        merged(torch.nn.Module(), torch.randn(2, 5, 3), MARKS, torch.randn(3, 3, requires_grad=True))


def test_every_kind_of_derivative():
    def merge(embeddings, features):
        return merged(torch.nn.Module(), embeddings, MARKS, features)

    inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 3), (5, 3)))
    assert torch.autograd.gradcheck(merge, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(merge, inputs)
    want = torch.zeros(2, 5, 3).double().masked_scatter(MARKS, inputs[1])
    with forward_ad.dual_level():
        dual = merge(inputs[0], forward_ad.make_dual(inputs[1], inputs[1].detach()))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, want)
    used = torch.func.grad(lambda features: merge(inputs[0], features).sum())(inputs[1])
    assert used[:, 0].tolist() == [1, 1, 1, 1, 0]


def test_the_switch_and_a_replaced_forward_take_effect(monkeypatch):
    (plain, ours), inputs = pair("llava"), batch("llava")
    own = type(plain.model).forward

    def forward(self, *arguments, pixel_values, **named):
        return own(self, *arguments, pixel_values=2 * pixel_values, **named)

    with monkeypatch.context() as patches:
        patches.setattr(type(plain.model), "forward", forward)
        assert_same_step(ours, plain, inputs)
        assert outcome(ours, MERGED) is None
    liger_kernels.patch(ours, fuse_layers=False)
    assert_same_step(ours, plain, inputs)
    assert outcome(ours, MERGED) is None
