"""The short cut against the installed triton-ascend's own way to the card.

Its Python code is real from `kernel[grid](...)` to the end of `NPULauncher.__call__`. With the `built` fixture, so is
the C++ launcher that it generates. card.py stands in for the rest.
"""

import shutil
from importlib import metadata

import pytest
import torch

import liger_kernels
from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS
from liger_kernels._runtime import Launch, Tiles, ascend_short_cut, device_guard, jit, tl, with_copies

from ..oracle import as_tuple, recording
from . import needs

needs.triton_backend("ascend")
needs.require(shutil.which("g++"), "g++")

import triton  # noqa: E402

from .card import NPU, Card, KernelLaunched, StreamAskedFor, Synchronized, TaskQueued, TensorProfiled  # noqa: E402

PROGRAMS = 7


def scale(X, BIAS, Y, n_rows, BLOCK: tl.constexpr, step, stride, factor):
    """It has an absent tensor, a declared constant among the numbers, and a number that Triton turns into one."""


@pytest.fixture
def card(monkeypatch, tmp_path, target):
    card = Card(tmp_path)
    card.install(monkeypatch)
    target("Ascend910B1")
    return card


@pytest.fixture
def built(card, tmp_path_factory):
    card.build_in = tmp_path_factory.getbasetemp() / "launchers"


@pytest.fixture
def compared(card, monkeypatch):
    """Makes each launch a second time, through Triton, and expects the same. Lists what the short cut launched."""
    names, ours = [], Launch.__call__

    def twice(launch, *tensors):
        tensors, before = with_copies(tensors, launch.copy), card.through_triton
        events = card.events_of(ours, launch, *tensors)
        if events and card.through_triton == before:
            names.append(launch.kernel.fn.__name__)
        assert events == (card.events_of(plainly, launch, *tensors) if launch.programs else [])

    monkeypatch.setattr(Launch, "__call__", twice)
    return names


def plainly(launch, *tensors):
    with device_guard(launch.device):
        launch.kernel[(launch.programs,)](*tensors, *launch.arguments)


def plan():
    numbers = {"n_rows": 5, "BLOCK": 16, "step": 1, "stride": 2**33, "factor": 0.5}
    return Launch(jit(scale), NPU, Tiles(1, 16, PROGRAMS), PROGRAMS, **numbers)


def warm_plan():
    call = plan()
    call(*tensors())
    return call


def tensors(x_offset=0, y_offset=0):
    return torch.empty(40)[x_offset:], None, torch.empty(2, 24)[:, y_offset:]


def step(op, inputs):
    outputs = [y for y in as_tuple(op(*inputs)) if y.requires_grad]
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def test_no_release_is_listed_that_does_not_run_here():
    assert {metadata.version("triton-ascend")} == ascend_short_cut.TESTED_RELEASES


@pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)
@pytest.mark.usefixtures("empty_is_zero")
def test_the_launcher_gets_what_triton_gives_it(compared, target, monkeypatch, op):
    def aligned(launch, *tensors):
        twice(launch, *(t.clone() if t is not None and t.data_ptr() % 16 else t for t in tensors))

    twice = Launch.__call__
    monkeypatch.setattr(Launch, "__call__", aligned)  # some specs pass a slice
    for dtype, buffer in (torch.bfloat16, None), (torch.float32, 8192):  # a small buffer takes other kernels too
        target("Ascend910B1", buffer)
        step(op.ours, op.inputs(SMALL.on("cpu", dtype)))
        compared.clear()
        with recording() as launched:
            step(op.ours, op.inputs(SMALL.on("cpu", dtype)))
        assert compared == launched != []


def test_the_runtime_gets_the_same_from_the_real_launcher(built, compared):
    for _ in range(2):
        step(liger_kernels.rms_norm, (SMALL.rows(SMALL.hidden), SMALL(SMALL.hidden)))
    assert {"norm_forward_kernel", "norm_backward_kernel"} <= set(compared)


@pytest.mark.parametrize("queued", [True, False], ids=["task-queue", "no-task-queue"])
def test_the_kernel_follows_the_task_queue_on_the_current_stream(card, built, monkeypatch, queued):
    monkeypatch.setenv("TRITON_ENABLE_TASKQUEUE", str(queued))
    call, (x, _, y) = warm_plan(), tensors()
    card.streams[NPU.index] = stream = 77
    ours = card.events_of(call, x, None, y)
    assert card.through_triton == 1

    (function,) = card.sources
    arguments = (x.data_ptr(), y.data_ptr(), 5, 2**33, 0.5, PROGRAMS, 1, 1)
    kernel = KernelLaunched(NPU.index, function, PROGRAMS, stream, arguments)
    launched = [TaskQueued("scale"), kernel] if queued else [kernel, Synchronized(stream)]
    assert ours == card.events_of(plainly, call, x, None, y) == [StreamAskedFor(NPU.index), *launched]


def test_a_profiler_that_starts_late_gets_the_shapes(card, built):
    call, given = warm_plan(), tensors()
    with card.profiling():
        ours = card.events_of(call, *given)
        assert card.through_triton == 1
        assert ours == card.events_of(plainly, call, *given)
    assert ours[-2:] == [TensorProfiled((40,)), TensorProfiled((2, 24))]


@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook", "pre_run_hooks"])
def test_a_hook_sees_every_launch_while_it_is_there(card, built, monkeypatch, hook, from_the_start):
    call, seen = plan() if from_the_start else warm_plan(), []

    def note(*arguments, **named):
        seen.append(arguments)

    with monkeypatch.context() as patch:
        if hook == "pre_run_hooks":
            patch.setattr(call.kernel, hook, [note])
        else:
            patch.setattr(triton.compiler.CompiledKernel, hook, note)
        call(*tensors())
        call(*tensors())
    before = card.through_triton
    call(*tensors())
    assert (len(seen), card.through_triton) == (2, before)


@pytest.mark.parametrize("which", ["x_offset", "y_offset"])
def test_unaligned_tensors_go_through_triton_and_their_kernel_is_not_kept(card, compared, which):
    call, counts = plan(), []
    for offset in (2, 0, 0, 2, 1, 4):  # of 4 bytes each
        call(*tensors(**{which: offset}))
        counts.append(len(compared))
    assert counts == [0, 0, 1, 1, 1, 2]
    assert len(card.sources) == 2


def test_with_another_current_device_it_launches_on_its_own(card, compared):
    call = warm_plan()
    with card.device(0):
        call(*tensors())
        assert (card.events[-1].device, card.current, compared) == (NPU.index, 0, [])
    call(*tensors())
    assert compared == ["scale"]


def test_the_debug_build_runs_while_it_is_asked_for_and_not_after(card, built, monkeypatch):
    call, switches, debugged = plan(), "110010", ""
    for switch in switches:
        monkeypatch.setenv("TRITON_DEBUG", switch)
        debugged += str(int(card.events_of(call, *tensors())[-1].function in card.debug_functions))
    assert (debugged, card.through_triton) == (switches, 4)


def test_nothing_is_launched_when_only_compiling(card, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_COMPILE_ONLY", "1")
    assert card.events_of(warm_plan(), *tensors()) == [StreamAskedFor(NPU.index)]
    assert capsys.readouterr().out.count("skip running kernel") == 2


def test_shapes_are_registered_for_every_launch_if_asked_for(card, monkeypatch):
    monkeypatch.setenv("TRITON_REGISTER_TENSOR_MSPROF", "1")
    call = warm_plan()
    call(*tensors(x_offset=4))
    (compiled,) = call.kernel.cache[NPU.index].values()
    assert compiled.packed_metadata["tensor_params_shape"] == [[36], [2, 24]]


@pytest.mark.parametrize(
    ("releases", "through_triton"),
    [("3.2.0", 1), *((other, 2) for other in ("3.2.1", "3.2.2", "3.2.0rc4", "3.2.0+git23ac271", "3.2.0 3.2.1", ""))],
)
def test_only_a_tested_release_takes_it(card, monkeypatch, tmp_path, releases, through_triton):
    """`triton.__version__` stays 3.2.0, and the record of the real 3.2.0 stays on the path, in another folder."""
    for release in releases.split():
        record = tmp_path / f"triton_ascend-{release}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: triton-ascend\nVersion: {release}\n")
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "triton" / "__init__.py"))
    warm_plan()(*tensors())
    assert card.through_triton == through_triton
