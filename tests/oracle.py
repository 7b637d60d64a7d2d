"""How an op is judged: against fp64, beside eager PyTorch in the op's own dtype."""

import contextlib

import torch

import liger_kernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@contextlib.contextmanager
def recording(package=liger_kernels):
    """Gives the names of the kernels that this copy of the package launches."""
    Launch = package._runtime.Launch
    names, plain = [], Launch.__call__

    def call(self, *tensors):
        if self.programs:
            names.append(self.kernel.fn.__name__)
        plain(self, *tensors)

    Launch.__call__ = call
    try:
        yield names
    finally:
        Launch.__call__ = plain


def randn(*shape, dtype=torch.float32, device="cpu", grad=True):
    return torch.randn(shape).to(device, dtype).requires_grad_(grad)


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _wants_grad(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def _double(value):
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().cpu() if value.device.type == "npu" else value.detach()  # Ascend has no fp64
    if value.is_floating_point() or value.is_complex():
        copy = copy.to(torch.complex128 if value.is_complex() else torch.float64)
    return copy.requires_grad_(value.requires_grad)


def gradients(outputs, inputs, upstream):
    pairs = [(y, dy.to(y)) for y, dy in zip(outputs, upstream, strict=True) if y.requires_grad]
    leaves = list(filter(_wants_grad, inputs))
    if not pairs:
        return ()
    return torch.autograd.grad([y for y, _ in pairs], leaves, [dy for _, dy in pairs], retain_graph=True)


def assert_accurate(got, eager, exact, name="result", precision=None):
    """Our error is at most twice eager's, or a few units in the last place; in the norm and in the worst element."""
    assert got.shape == exact.shape, name
    if got.numel() == 0:
        return
    eps = max(torch.finfo(got.dtype).eps, precision or 0)
    ulps = 8 if eps < 1e-6 else 1  # fp32 adds up rounding errors of its own size, where 16 bits round just once
    exact = exact.detach().double()
    ours, theirs = (t.detach().to(exact.device).double() - exact for t in (got, eager))
    for order, slack in ((2, 1), (float("inf"), 2)):
        error, allowed, size = (torch.linalg.vector_norm(t, order).item() for t in (ours, theirs, exact))
        assert error <= slack * max(2 * allowed, ulps * eps * size), f"{name}: {error=:.3g} {allowed=:.3g} {size=:.3g}"


def check(ours, eager, *inputs, exact=None, kernels=True, forward_kernel=True, precision=None):
    """Values, dtypes and every gradient; nothing of the caller's is overwritten; a second backward gives the same bits.

    `exact` stands in for `eager` in fp64 where that one casts to fp32 inside. `precision` is the eps of a
    narrower dtype that a result went through.
    """
    tensors = [t for t in inputs if isinstance(t, torch.Tensor)]
    before = [t.detach().clone() for t in tensors]
    with recording() as names:
        got = as_tuple(ours(*inputs))
        forward = len(names)
        upstream = [torch.randn(y.shape).to(y) for y in got]
        kept = [dy.clone() for dy in upstream]
        got_grads = gradients(got, inputs, upstream)
    assert bool(forward) == (kernels and forward_kernel), f"kernels launched: {names}"
    if kernels and got_grads and got[0].dim():  # a scalar loss may form its gradients in the forward
        assert len(names) > forward, "the backward launched no kernel"
    for again, first in zip(gradients(got, inputs, upstream), got_grads, strict=True):
        assert torch.equal(again, first), "the second backward differs"
    for now, then in zip(tensors + upstream, before + kept, strict=True):
        assert torch.equal(now, then), "an input or an incoming gradient was overwritten"

    want = as_tuple(eager(*inputs))
    doubles = [_double(t) for t in inputs]
    truth = as_tuple((exact or eager)(*doubles))
    results = zip(
        got + got_grads,
        want + gradients(want, inputs, upstream),
        truth + gradients(truth, doubles, upstream),
        strict=True,
    )
    for i, (a, b, c) in enumerate(results):
        name = f"output {i}" if i < len(got) else f"gradient {i - len(got)}"
        assert a.dtype == b.dtype, name
        assert_accurate(a, b, c, name, precision)
    return got


def check_spec(op, inputs, dtype):
    """`check` of an op's spec, on inputs that were made for `dtype`."""
    return check(op.ours, op.eager, *inputs, forward_kernel=op.forward_kernel, precision=torch.finfo(dtype).eps)


def strided(tensor, layout):
    """The same values with other strides."""
    data = tensor.detach()
    gap = float("nan") if data.is_floating_point() else 1
    if layout == "padded":  # gaps between the rows, and a start that is not aligned
        view = data.new_full((*data.shape[:-1], data.shape[-1] + 3), gap)[..., 1:-2]
    elif layout == "stepped":
        view = data.new_full((*data.shape[:-1], 2 * data.shape[-1]), gap)[..., ::2]
    elif layout == "reversed":
        view = data.new_empty(data.shape[::-1]).permute(*reversed(range(data.dim())))
    elif layout == "swapped":
        view = data.transpose(0, -2).contiguous().transpose(0, -2) if data.dim() > 2 else data.clone()
    elif layout == "expanded":
        return data[:1].expand_as(data).requires_grad_(tensor.requires_grad)
    return view.copy_(data).requires_grad_(tensor.requires_grad)


LAYOUTS = ["padded", "stepped", "reversed", "swapped", "expanded"]
