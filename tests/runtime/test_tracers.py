"""Every op under the tracers that cannot see a kernel. A graph is replayed on inputs that it was not traced with."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import liger_kernels

from ..oracle import as_tuple, randn
from .test_memory import assert_same, backward, every_op, inputs_of, on_plain_memory

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace", "ignore:There is a performance drop"
)


def tensors_of(op, device, seed=0):
    return tuple(value for value in inputs_of(op, device, seed=seed) if isinstance(value, torch.Tensor))


def of_tensors(op, device):
    """The op as a function of its tensors alone."""
    values = inputs_of(op, device)

    def function(*tensors):
        given = iter(tensors)
        return as_tuple(op.ours(*[next(given) if isinstance(value, torch.Tensor) else value for value in values]))

    return function


def weighted(outputs):
    """The sum whose gradients `backward` gives."""
    torch.manual_seed(1)
    return sum((y * torch.randn(y.shape).to(y.device, y.dtype)).sum() for y in outputs if y.requires_grad)


@every_op
def test_make_fx_and_jit_trace(op, device):
    function, (want, want_grads, _) = of_tensors(op, device), on_plain_memory(op.name, device)
    for trace in make_fx(function), lambda *tensors: torch.jit.trace(function, tensors, check_trace=False):
        graph, tensors = trace(*tensors_of(op, device, seed=1)), tensors_of(op, device)
        outputs = graph(*tensors)
        assert_same((*outputs, *backward(outputs, tensors)), want + want_grads)


@every_op
def test_fake_tensors(op, device):
    function, tensors = of_tensors(op, device), tensors_of(op, device)
    want, want_grads, _ = on_plain_memory(op.name, device)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(tensor) for tensor in tensors]
        outputs = function(*fakes)
        results = outputs + backward(outputs, fakes)
    assert [(type(y), y.shape, y.dtype) for y in results] == [(FakeTensor, y.shape, y.dtype) for y in want + want_grads]


@every_op
def test_grad_and_vmap(op, device):
    function, tensors = of_tensors(op, device), tensors_of(op, device)
    want, want_grads, _ = on_plain_memory(op.name, device)
    stacks = [torch.stack(pair).detach() for pair in zip(tensors_of(op, device, seed=1), tensors, strict=True)]
    assert_same([y[1] for y in torch.vmap(function)(*stacks)], want)
    if places := tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad):
        assert_same(torch.func.grad(lambda *given: weighted(function(*given)), places)(*tensors), want_grads)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_of_both_passes(device, pre_dispatch):
    def step(x):
        y = liger_kernels.rms_norm(x)
        return (y,) if pre_dispatch else (y, *torch.autograd.grad(y.sin().sum(), x))

    graph, x = make_fx(step, pre_dispatch=pre_dispatch)(randn(2, 8, device=device)), randn(2, 8, device=device)
    assert_same(graph(x), step(x))


def test_real_tensors_under_fake_mode(device, launches):
    x = randn(2, 8, device=device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(liger_kernels.rms_norm(x), FakeTensor) and not launches


def test_a_bad_label_under_vmap_is_refused():
    """On the CPU, where a failed assertion does not spoil the device."""
    with pytest.raises(RuntimeError, match="target holds a label"):
        torch.vmap(liger_kernels.liger_cross_entropy)(torch.randn(2, 1, 4), torch.tensor([[0], [4]]))


def test_what_cannot_be_traced_names_the_tracer(device):
    x = randn(2, 8, device=device)
    y = liger_kernels.rms_norm(x)
    with pytest.raises(RuntimeError, match=r"^make_fx cannot see a backward"):
        make_fx(lambda dy: torch.autograd.grad(y, x, dy))(x)
    for function in lambda x: liger_kernels.swiglu(x), lambda x: liger_kernels.rope(x, x, x, x):
        with pytest.raises(TypeError, match=r"torch\.fx\.symbolic_trace"):
            torch.fx.symbolic_trace(function)
