"""Every op, given tensors that are not plain memory: as inputs, from a saved-tensor hook, and as gradients."""

import functools
import itertools

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import liger_kernels
from liger_kernels._check.inputs import Inputs
from liger_kernels._check.specs import SPECS
from liger_kernels._runtime import why_reference

from ..oracle import as_tuple, randn, recording, strided

TINY = Inputs(batch=2, tokens=3, hidden=16, intermediate=24, heads=2, kv_heads=1, head_size=8, vocabulary=19)
every_op = pytest.mark.parametrize("op", [pytest.param(op, id=op.name, marks=pytest.mark.slow) for op in SPECS])


class Wrapped(torch.Tensor):
    """A subclass that has no memory of its own, as a quantised activation is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        outer = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        outer.inner = inner.contiguous()
        return outer

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return cls(result) if op is torch.ops.aten.detach.default else result


class Arrivals:
    """Makes pending tensors whose memory holds rubbish until they are waited for."""

    def __init__(self, monkeypatch):
        self.late = {}
        monkeypatch.setattr("torch.distributed._functional_collectives.wait_tensor", self.wait)

    def __call__(self, values):
        memory = torch.full_like(values, float("nan") if values.is_floating_point() else 1)
        self.late[memory.untyped_storage().data_ptr()] = memory.data, values
        return AsyncCollectiveTensor(memory)

    def wait(self, tensor):
        if late := self.late.pop(tensor.untyped_storage().data_ptr(), None):
            memory, values = late
            memory.copy_(values)
        return tensor


@pytest.fixture
def pending(monkeypatch):
    return Arrivals(monkeypatch)


def negated(values):
    return values if values.dtype == torch.bool else torch._neg_view(-values)


def stepped(values):
    return strided(values, "stepped") if values.dim() else values


def in_turn(*disguises):
    """Each tensor gets the next disguise."""
    turns = itertools.cycle(disguises)
    return lambda values: next(turns)(values)


def inputs_of(op, device, disguise=lambda values: values, seed=0):
    torch.manual_seed(seed)
    return [
        disguise(value.detach()).requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value
        for value in op.inputs(TINY.on(str(device), torch.float32))
    ]


def backward(outputs, inputs, disguise=lambda values: values):
    outputs = [y for y in outputs if y is not None and y.requires_grad]
    torch.manual_seed(1)
    upstream = [disguise(torch.randn(y.shape).to(y.device, y.dtype)) for y in outputs]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(outputs, leaves, upstream) if outputs else ()


@functools.cache
def on_plain_memory(name, device):
    """The outputs, the gradients and the kernels. tests/ops/test_properties.py holds these to fp64."""
    (op,) = [op for op in SPECS if op.name == name]
    inputs = inputs_of(op, device)
    with recording() as names:
        outputs = as_tuple(op.ours(*inputs))
        return outputs, backward(outputs, inputs), names


def assert_same(got, want):
    got = [
        None if tensor is None else torch.empty_like(like).copy_(tensor) for tensor, like in zip(got, want, strict=True)
    ]
    torch.testing.assert_close(got, list(want), rtol=1e-4, atol=1e-5)


@every_op
def test_pending_inputs_are_waited_for_and_take_the_kernels(op, device, pending):
    want, want_grads, kernels = on_plain_memory(op.name, device)
    inputs = inputs_of(op, device, pending)
    with recording() as names:
        outputs = as_tuple(op.ours(*inputs))
        assert_same(outputs + backward(outputs, inputs), want + want_grads)
    assert len(names) == len(kernels)
    with torch.no_grad():
        assert_same(as_tuple(op.ours(*inputs_of(op, device, pending))), want)


@every_op
def test_negated_inputs(op, device):
    want, want_grads, _ = on_plain_memory(op.name, device)
    inputs = inputs_of(op, device, negated)
    outputs = as_tuple(op.ours(*inputs))
    assert_same(outputs + backward(outputs, inputs), want + want_grads)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [op for op in SPECS if any(not x.is_floating_point() for x in op.inputs(TINY) if isinstance(x, torch.Tensor))],
    ids=lambda op: op.name,
)
def test_indices_alone(op, device, pending):
    want, want_grads, _ = on_plain_memory(op.name, device)
    for disguise in pending, negated, Wrapped:
        inputs = inputs_of(op, device, lambda x, disguise=disguise: x if x.is_floating_point() else disguise(x))
        outputs = as_tuple(op.ours(*inputs))
        assert_same(outputs + backward(outputs, inputs), want + want_grads)


@every_op
@pytest.mark.parametrize("kind", ["stepped", "mixed"])
def test_saved_tensors_and_gradients(op, device, pending, kind):
    _, want_grads, kernels = on_plain_memory(op.name, device)
    inputs = inputs_of(op, device)
    unpack = stepped if kind == "stepped" else in_turn(negated, pending, Wrapped)
    with recording() as names:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            outputs = as_tuple(op.ours(*inputs))
        assert_same(backward(outputs, inputs, negated if kind == "stepped" else pending), want_grads)
    assert len(names) == len(kernels)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.sgn().sum(),  # zeros without memory
        lambda y: y.gather(1, torch.tensor([[1], [0]], device=y.device), sparse_grad=True).sum(),
    ],
    ids=["zeros", "sparse"],
)
def test_gradients_without_memory(use, device, launches):
    x = randn(2, 8, device=device)
    eager = x * (x * x).mean(1, True).rsqrt()
    (upstream,) = torch.autograd.grad(use(eager), eager)
    got = torch.autograd.grad(use(liger_kernels.rms_norm(x)), x)
    want = torch.autograd.grad(eager, x, upstream.to_dense())
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert "norm_backward_kernel" in launches


def test_an_input_without_memory_is_named():
    """A GPU would be given its null pointer, so the interpreter alone can tell."""
    zeros = torch._efficientzerotensor(2, 8)
    if why_reference(zeros) is None:
        with pytest.raises(RuntimeError, match="an input has no memory"):
            liger_kernels.rms_norm(zeros)
    assert not liger_kernels.rms_norm(zeros.clone()).any()


def test_batched_gradients_are_named(device):
    x = randn(2, 8, device=device)
    with pytest.raises(RuntimeError, match="is_grads_batched"):
        torch.autograd.grad(liger_kernels.rms_norm(x), x, randn(3, 2, 8, device=device), is_grads_batched=True)


def test_any_one_input_may_be_the_odd_one(device, pending):
    inputs = [randn(2, 8, device=device, grad=False), randn(2, 8, device=device, grad=False), torch.randn(8).to(device)]
    want = liger_kernels.add_rms_norm(*inputs)
    for i, disguise in itertools.product(range(3), (pending, negated, Wrapped)):
        assert_same(liger_kernels.add_rms_norm(*inputs[:i], disguise(inputs[i]), *inputs[i + 1 :]), want)


def test_a_hook_on_one_saved_tensor(device):
    x = randn(4, 8, device=device)
    y = liger_kernels.rms_norm(x)
    want = backward([y], [x])
    y = liger_kernels.rms_norm(x)
    y.grad_fn._raw_saved_tensors[2].register_hooks(torch.Tensor.detach, stepped)  # the rows' statistics
    assert_same(backward([y], [x]), want)
