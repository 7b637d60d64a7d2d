"""Inputs that Liger-Kernel 0.8.7 gets wrong, through Liger's own interface. The right value is plain PyTorch's.

Those that need a model or several ranks are in tests/patching, offsets past 32 bits in tests/ops/test_launching.py,
and Ascend's buffer, alignment and grid in tests/ascend.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from liger_kernels import _runtime, nn

from .oracle import randn

close = torch.testing.assert_close


@pytest.fixture
def tensor(device, launches):
    """Makes tensors from literals, the floats with a gradient. The test fails if no kernel ran."""

    def make(values, dtype=None):
        result = torch.tensor(values, dtype=dtype, device=device)
        return result.requires_grad_(result.is_floating_point())

    yield make
    assert launches


def angles(*shape, device):
    theta = torch.randn(*shape, device=device).repeat(1, 1, 2)
    return theta.cos(), theta.sin()


def labels(x):
    return torch.tensor([0, 3, -100, 1], device=x.device)


def turn(function, x, y, table, *rest):
    return torch.cat(function(x[None, None], y[None, None], table.cos(), table.sin(), *rest))


def turn_complex(x, y):
    frequencies = torch.polar(torch.ones(4, 4), torch.arange(16.0).view(4, 4)).to(x.device)
    return torch.cat(nn.LigerLlama4RopeFunction.apply(x[None, :, None], y[None, :, None], frequencies))


#: Each takes two (4, 8) tensors, and is given every permission to overwrite that Liger has.
OPS = {
    "rms_norm": lambda x, y: nn.liger_rms_norm(x, y[0], 1e-6, in_place=True),
    "add_rms_norm": lambda x, y: torch.cat(nn.liger_fused_add_rms_norm(x, y, y[0], 1e-6, in_place=True)),
    "layer_norm": lambda x, y: nn.liger_layer_norm(x, y[0], y[1], 1e-6),
    "swiglu": nn.liger_swiglu,
    "geglu": nn.liger_geglu,
    "packed_swiglu": lambda x, y: nn.LigerFusedGateUpSiLUMulFunction.apply(x, True) + y[:, :4],
    "rope": lambda x, y: turn(nn.liger_rope, x, y, torch.arange(32.0).view(1, 4, 8).to(x)),
    "mrope": lambda x, y: turn(nn.liger_qwen2vl_mrope, x, y, torch.arange(96.0).view(3, 1, 4, 8).to(x), [2, 1, 1]),
    "llama4_rope": turn_complex,
    "cross_entropy": lambda x, y: nn.liger_cross_entropy(x, labels(x), in_place=True) + y.sum(),
    "fused_loss": lambda x, y: nn.liger_fused_linear_cross_entropy(x, y, labels(x)),
    "fused_loss_per_token": lambda x, y: nn.liger_fused_linear_cross_entropy(x, y, labels(x), reduction="none"),
    "scaled_loss": lambda x, y: nn.LigerFusedLinearScaledCrossEntropyFunction.apply(x, y, labels(x), 0.7),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture
def pair(tensor):
    return [tensor(torch.randn(4, 8).tolist()) for _ in range(2)]


def test_cross_entropy_keeps_the_logits(tensor):
    logits = tensor([[1.0, 2.0, 3.0]])
    nn.LigerCrossEntropyLoss()(logits, tensor([0])).backward()
    assert logits.tolist() == [[1, 2, 3]]
    close(logits.grad, tensor([[-0.9100, 0.2447, 0.6652]]), atol=1e-4, rtol=0)


def test_tanh_sees_its_own_output_after_swiglu(tensor):
    x, up = tensor([1.0, -1.0]), tensor([2.0, 3.0])
    ours, plain = nn.LigerSiLUMulFunction.apply(x.tanh(), up), F.silu(x.tanh()) * up
    close(torch.autograd.grad(ours.sum(), (x, up)), torch.autograd.grad(plain.sum(), (x, up)))


def test_rope_keeps_a_key_of_one_head(tensor, device):
    q, k = randn(1, 2, 3, 4, device=device), randn(1, 1, 3, 4, device=device)
    before, tables = k.detach().clone(), angles(1, 3, 2, device=device)
    close(nn.liger_rotary_pos_emb(q, k, *tables), apply_rotary_pos_emb(q, before, *tables))
    assert torch.equal(k, before)


def test_rms_norm_keeps_the_incoming_gradient(tensor, device):
    r, x = tensor([[1.0, 2.0, 3.0, 4.0]]), tensor([[4.0, 3.0, 2.0, 1.0]])
    (2 * r + nn.LigerRMSNorm(4, in_place=True).to(device)(x)).backward(torch.ones_like(x))
    assert r.grad.tolist() == [[2, 2, 2, 2]]


@every_op
def test_nothing_is_overwritten_and_a_second_backward_repeats_the_first(op, pair):
    before = [x.detach().clone() for x in pair]
    result = op(*pair)
    upstream = torch.full_like(result, 3.0)
    first = [x.clone() for x in torch.autograd.grad(result, pair, upstream, retain_graph=True)]
    close(torch.autograd.grad(result, pair, upstream), first, atol=0, rtol=0)
    close(pair, before, atol=0, rtol=0)
    assert (upstream == 3).all()


def test_column_major_logits(tensor):
    logits = tensor([[1.0, 4.0], [2.0, 5.0], [3.0, 6.0]]).T
    (gradient,) = torch.autograd.grad(nn.liger_cross_entropy(logits, tensor([0, 1])), logits)
    close(gradient[0], tensor([-0.455, 0.122, 0.333]), atol=1e-3, rtol=0)


@every_op
def test_strides_change_nothing(op, pair):
    expected, got = op(*pair), op(*(x.T.contiguous().T for x in pair))
    upstream = torch.randn_like(got)
    close(got, expected)
    close(torch.autograd.grad(got, pair, upstream), torch.autograd.grad(expected, pair, upstream))


def test_rope_obeys_unsqueeze_dim(tensor, device):
    inputs = randn(2, 3, 3, 4, device=device), randn(2, 3, 3, 4, device=device), *angles(2, 3, 2, device=device)
    close(nn.liger_rotary_pos_emb(*inputs, unsqueeze_dim=2), apply_rotary_pos_emb(*inputs, unsqueeze_dim=2))


def test_only_the_head_needs_a_gradient(pair):
    x, head = pair[0].detach(), pair[1]
    nn.LigerFusedLinearCrossEntropyLoss()(head, x, labels(x)).backward()
    close(head.grad, torch.autograd.grad(F.cross_entropy(x @ head.T, labels(x)), head)[0])


@every_op
@pytest.mark.parametrize("learns", [0, 1])
def test_freezing_one_input_leaves_the_gradient_of_the_other(op, learns, pair):
    frozen = [x if i == learns else x.detach() for i, x in enumerate(pair)]
    close(*(torch.autograd.grad(op(*inputs).square().sum(), pair[learns]) for inputs in (frozen, pair)))


@pytest.mark.parametrize("label", [7, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label, device):
    x, head, target = randn(2, 4, device=device), randn(7, 4, device=device), torch.tensor([0, label], device=device)
    with pytest.raises(ValueError, match=f"target holds {label}"):
        nn.LigerFusedLinearCrossEntropyLoss()(head, x, target)
    with pytest.raises(ValueError, match=f"target holds {label}"):
        nn.LigerFusedLinearScaledCrossEntropyFunction.apply(x, head, target)


def test_no_rows_sum_to_zero(device):
    x, head, target = randn(0, 4, device=device), randn(7, 4, device=device), torch.zeros(0, device=device).long()
    for loss in (
        nn.LigerFusedLinearCrossEntropyLoss(reduction="sum")(head, x, target),
        nn.LigerCrossEntropyLoss(reduction="sum")(x @ head.T, target),
    ):
        assert loss.item() == 0
        assert not torch.autograd.grad(loss, head)[0].any()


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_rescues_small_fp16_gradients(fused, tensor):
    logits, target = tensor([[0, -18, -19, 0.5]], torch.float16), tensor([0])
    if fused:
        loss = nn.liger_fused_linear_cross_entropy(logits, torch.eye(4).to(logits), target)
    else:
        loss = nn.liger_cross_entropy(logits, target)
    (loss * 32768).backward()
    assert logits.grad[0, 1].item() == pytest.approx(1.88e-4, rel=5e-3)


@pytest.mark.slow
def test_the_compiled_fused_loss_ignores_a_label(pair):
    x, head = pair
    backend = "aot_eager" if x.device.type == "cpu" else "inductor"
    ours = torch.compile(nn.LigerFusedLinearCrossEntropyLoss(), fullgraph=True, backend=backend)(head, x, labels(x))
    plain = F.cross_entropy(x @ head.T, labels(x))
    close(ours, plain)
    close(torch.autograd.grad(ours, pair), torch.autograd.grad(plain, pair))


@pytest.mark.gpu
@every_op
def test_a_launch_goes_to_the_gpu_of_its_tensors(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pair = [torch.randn(4, 8) for _ in range(2)]
    with torch.cuda.device(0):
        close(op(*(x.to("cuda:1") for x in pair)).cpu(), op(*(x.to("cuda:0") for x in pair)).cpu())


def test_numpy_s_numbers_are_numbers(device, launches):
    x, labels = randn(4, 8, device=device), torch.tensor([0, 3, 5, 1], device=device)
    calls = [
        lambda real, _: nn.liger_rms_norm(x, x[0], real(0.25), real(0.5)),
        lambda real, integer: nn.liger_group_norm(x[..., None], x[0], x[1], integer(8), integer(2), real(0.25)),
        lambda real, integer: nn.liger_cross_entropy(x, labels, ignore_index=integer(3), label_smoothing=real(0.25)),
        lambda real, _: nn.liger_fused_linear_cross_entropy(x, x.repeat(2, 1), labels, softcap=real(2)),
        lambda real, _: nn.liger_fused_linear_jsd(x, x, x.flip(0), x, None, real(0.25), -100, real(2)),
        lambda _, integer: nn.liger_rope(*[x[None, None]] * 2, x[None].detach(), x[None].detach(), None, integer(1)),
    ]
    for call in calls:
        got = call(np.float32, np.int64)  # first, since an equal float would find its plan
        assert launches
        launches.clear()
        _runtime.reset()
        close(got, call(float, int), rtol=0, atol=0)
