"""What every op shares: where it launches, how far it can address, and what it refuses to get wrong."""

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.autograd import forward_ad

import liger_kernels as lk
from liger_kernels import _runtime
from liger_kernels._runtime import launch, short_cut

from ..ops.test_rope import eager as eager_rope
from ..oracle import randn

BF16 = torch.bfloat16


def rotated(x):
    table = x.detach()[:, 0]
    return lk.rope(x, x, table, table)[0]


def first_class(x):
    return torch.zeros(x.shape[0], dtype=torch.long, device=x.device)


OPS = {
    "norm": lk.rms_norm,
    "glu": lk.swiglu,
    "rope": rotated,
    "norm_rope": lambda x: lk.rms_norm_rope(x, x, x[0, 0, 0], x[0, 0, 0], x.detach()[:, 0], x.detach()[:, 0])[0],
    "cross_entropy": lambda x: lk.liger_cross_entropy(x.flatten(1), first_class(x)),
    "fused_loss": lambda x: lk.liger_fused_linear_cross_entropy(x.flatten(1), x.flatten(1), first_class(x)),
    "log_probs": lambda x: lk.linear_log_probs(x.flatten(1), x.flatten(1), first_class(x)).log_probs,
}


@pytest.mark.parametrize("name", OPS)
def test_a_second_derivative_is_refused(device, name):
    x = randn(2, 2, 3, 8, device=device)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(OPS[name](x).sum(), x, create_graph=True)


def test_forward_mode_takes_the_formula(device):
    x, tangent = torch.randn(2, 3, 8, device=device)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        got, want = (forward_ad.unpack_dual(y).tangent for y in (lk.swiglu(dual, dual), F.silu(dual) * dual))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", OPS)
def test_meta_tensors(name):
    assert OPS[name](torch.empty(2, 2, 3, 8, device="meta")).is_meta


def test_one_plan_serves_aligned_and_unaligned_tensors(device):
    storage = torch.randn(4 * 64 + 1, device=device)
    for start in (0, 0, 1, 1, 0):
        x = storage[start : start + 256].view(4, 64)
        torch.testing.assert_close(lk.rms_norm(x), F.rms_norm(x, (64,), eps=1e-6))


@pytest.fixture
def through_triton(monkeypatch):
    """The device of each launch that did not take the short cut, from fresh plans."""
    devices, guard = [], launch.device_guard
    monkeypatch.setattr(launch, "device_guard", lambda device: devices.append(device) or guard(device))
    _runtime.reset()
    yield devices
    _runtime.reset()


def with_gradient(op, x):
    y = op(x)
    return y, torch.autograd.grad(y, x, y.detach().cos())[0]


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="the short cut is for NVIDIA's launcher")
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", OPS)
def test_the_short_cut_is_taken_and_gives_triton_s_bits(device, launches, through_triton, monkeypatch, name, dtype):
    first, second = (randn(4, 2, 3, 8, dtype=dtype, device=device) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(launch, "find_short_cut", lambda kernel, device_index: None)
        want = with_gradient(OPS[name], second)
    assert len(through_triton) == len(launches) > 0
    with_gradient(OPS[name], first)
    through_triton.clear()
    launches.clear()
    got = with_gradient(OPS[name], second)
    assert launches and not through_triton
    assert all(map(torch.equal, got, want))


@pytest.mark.gpu
@pytest.mark.parametrize("chain", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profiler_that_starts_late_sees_every_launch(device, chain):
    x, seen, hooks = torch.randn(4, 64, device=device), [], getattr(triton.knobs.runtime, chain)
    lk.rms_norm(x)
    hooks.add(seen.append)
    try:
        lk.rms_norm(x)
        lk.rms_norm(x)
    finally:
        hooks.remove(seen.append)
    assert [told.get()["name"] for told in seen] == ["norm_forward_kernel"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_it_launches_on_the_tensor_s_device(device, launches, through_triton, monkeypatch, name):
    monkeypatch.setattr(short_cut, "cuda_device_getter", lambda: lambda: device.index + 1)  # another is current
    x = randn(2, 2, 3, 8, device=device)
    assert torch.equal(OPS[name](x), OPS[name](x))
    assert through_triton == [device] * len(launches)


@pytest.mark.gpu
def test_it_launches_on_the_current_stream(device):
    x, fresh = torch.randn(2, 64, 64, device=device)
    want = lk.rms_norm(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the copy
        got = lk.rms_norm(x.copy_(fresh))
    torch.cuda.synchronize()
    assert torch.equal(got, want)


@pytest.mark.gpu
def test_the_losses_need_no_wait_for_the_device(device, monkeypatch):
    def refuse(_):
        raise RuntimeError("synchronized with an event, which the debug mode does not see")

    monkeypatch.setattr(torch.cuda.Event, "synchronize", refuse)
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: False)  # or a quick card would need no waiting for
    x, weight, target = randn(9, 16, device=device), randn(33, 16, device=device), torch.arange(9, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        lk.liger_cross_entropy(x, target).backward()
        lk.liger_fused_linear_cross_entropy(x, weight, target, skip_ignored=False).backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            lk.liger_fused_linear_cross_entropy(x, weight, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_past_two_billion_elements(device):
    """The last rows, whose offsets do not fit 32 bits, come out as they do by themselves."""
    torch._C._set_deterministic_algorithms(False)
    x = torch.randn(2**31 // 4096 + 8, 4096, dtype=BF16, device=device, requires_grad=True)
    weight, table = torch.randn(4096, dtype=BF16, device=device), torch.randn(1, 1, 128, dtype=BF16, device=device)
    target = torch.randint(4096, (len(x),), device=device)

    def turned(x, rope):
        q = x.view(1, -1, 32, 128).transpose(1, 2)
        return rope(q, q[:, :1].detach(), table, table)[0].transpose(1, 2).reshape(x.shape)

    pairs = [
        (lambda x: lk.rms_norm(x, weight), lambda x: F.rms_norm(x, (4096,), weight.float(), 1e-6)),
        (lk.swiglu, lambda x: F.silu(x[:, :2048]) * x[:, 2048:]),
        (lambda x: turned(x, lk.rope), lambda x: turned(x, eager_rope)),
        (
            lambda x: lk.liger_cross_entropy(x, target, reduction="none"),
            lambda x: F.cross_entropy(x, target[-8:], reduction="none"),
        ),
    ]
    for ours, theirs in pairs:
        y, tail = ours(x), x[-8:].detach().float().requires_grad_()
        (dx,), want = torch.autograd.grad(y, x, y.detach()), theirs(tail)
        for a, b in ((y[-8:], want), (dx[-8:], torch.autograd.grad(want, tail, y[-8:].detach().float())[0])):
            assert (a.float() - b).norm() < 0.01 * b.norm()
        del y, dx


@pytest.mark.gpu
def test_a_chunk_of_logits_past_two_billion_elements(device):
    x, weight = randn(8200, 16, dtype=BF16, device=device), randn(262144, 16, dtype=BF16, device=device)
    target = torch.randint(262144, (8200,), device=device)
    loss = lk.liger_fused_linear_cross_entropy(x, weight, target, reduction="sum", max_bytes=2**33)
    want = F.cross_entropy((x[-8:] @ weight.T).float(), target[-8:], reduction="sum")
    got, want = (torch.autograd.grad(y, x)[0][-8:].float() for y in (loss, want))
    assert (got - want).norm() < 0.01 * want.norm()
