"""The short cut against the installed Triton's own way to the C launcher. tests/tritons runs this on each release.

Triton's Python code is real from `kernel[grid](...)` to the end of `CudaLauncher.__call__`. The compiler and the C
function are stand-ins, so no GPU is needed.
"""

import contextlib
import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

from liger_kernels._runtime import Chip, Launch, Tiles, launch

nvidia = pytest.importorskip("triton.backends.nvidia.driver")
triton = pytest.importorskip("triton", minversion="3.6")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

STREAM, FUNCTION, PROGRAMS = 1001, 1002, 7
CHAINS = ["launch_enter_hook", "launch_exit_hook"]


def scale(X, BIAS, Y, n_rows, step, factor, BLOCK: tl.constexpr):
    """It has an absent tensor, a number that Triton turns into a constant, and a declared constant."""


class Compiled:
    """A compiled kernel with a real launcher."""

    function, packed_metadata = FUNCTION, (4, 1, 512)

    def __init__(self, source, metadata):
        self.metadata, self.run = metadata, nvidia.CudaLauncher(source, metadata)

    def launch_metadata(self, *arguments):
        return None


class Gpu:
    """Triton's driver and compiler, and torch's view of the device."""

    def __init__(self):
        self.utils, self.current = self, 0
        self.calls, self.through_triton, self.compiled = [], 0, weakref.WeakSet()
        # The two flags differ, so that they cannot change places unseen.
        self.metadata = {"launch_cooperative_grid": False, "launch_pdl": True}
        self.metadata |= {"global_scratch_size": 0, "global_scratch_align": 1}
        self.metadata |= {"profile_scratch_size": 0, "profile_scratch_align": 1}

    def get_current_device(self):
        return self.current

    def get_current_stream(self, index):
        return STREAM + index

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, index):
        return {"max_shared_mem": 2**16}

    def build_signature_metadata(self, types):
        return " ".join(types).encode()

    def compile(self, source, target, options, **named):
        compiled = Compiled(source, SimpleNamespace(**options | self.metadata))
        self.compiled.add(compiled)
        return compiled

    def launch(self, *arguments):
        self.calls.append(arguments)

    def guard(self, device):
        self.through_triton += 1
        return contextlib.nullcontext()


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(triton.compiler, "compile", gpu.compile)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(nvidia, "compile_module_from_src", lambda **named: gpu, raising=False)
    monkeypatch.setattr(nvidia, "PyKernelArg", dict, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", gpu.get_current_device, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", gpu.get_current_stream, raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "chip", lambda device: Chip("cuda", "sm90", 132, 2**16))
    monkeypatch.setattr(launch, "device_guard", gpu.guard)
    return gpu


def plan():
    kernel, device = triton.JITFunction(scale), torch.device("cuda", 0)
    return Launch(kernel, device, Tiles(1, 16, PROGRAMS), PROGRAMS, n_rows=5, step=1, factor=0.5, BLOCK=16)


def tensors(offset=0):
    return torch.empty(32)[offset:], None, torch.empty(32)


def as_c_reads(value):
    """A tensor is its address, a list is as good as a tuple, and a chain without hooks is as good as none."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, (tuple, list)):
        return [as_c_reads(each) for each in value]
    return None if isinstance(value, triton.knobs.HookChain) and not value.calls else value


def test_the_c_function_gets_what_triton_gives_it(gpu):
    call, (x, _, y) = plan(), tensors()
    call(*tensors())
    call(x, None, y)
    assert gpu.through_triton == 1
    plan()(x, None, y)
    assert gpu.through_triton == 2

    _, ours, tritons = map(as_c_reads, gpu.calls)
    arguments = tritons[-1] if isinstance(tritons[-1], list) else tritons
    assert arguments[-7:] == [x.data_ptr(), None, y.data_ptr(), 5, 1, 0.5, 16]
    arguments[-6] = 0  # the absent tensor is a constant, which the C function skips
    assert ours == tritons
    assert ours[:5] == [PROGRAMS, 1, 1, STREAM, FUNCTION]


def test_unaligned_tensors_go_through_triton_and_their_kernel_is_not_kept(gpu):
    call, counts = plan(), []
    for offset in (1, 0, 0, 1, 0):
        call(*tensors(offset))
        counts.append(gpu.through_triton)
    assert counts == [1, 2, 2, 3, 3]


def test_another_current_device_goes_through_triton(gpu):
    call = plan()
    call(*tensors())
    gpu.current = 1
    call(*tensors())
    assert gpu.through_triton == 2


@pytest.mark.parametrize("how", ["added", "assigned"])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_hook_sees_every_launch_while_it_is_there(gpu, monkeypatch, chain, how):
    call = plan()
    call(*tensors())
    with monkeypatch.context() as patch:
        if how == "added":
            patch.setattr(getattr(triton.knobs.runtime, chain), "calls", [print])
        else:
            patch.setattr(triton.knobs.runtime, chain, print)
        for _ in range(2):
            call(*tensors())
            assert getattr(triton.knobs.runtime, chain) in gpu.calls[-1][:13]
    call(*tensors())
    before = gpu.through_triton
    call(*tensors())
    assert gpu.through_triton == before


@pytest.mark.parametrize("kind", ["global", "profile"])
def test_scratch_is_allocated_for_every_launch(gpu, monkeypatch, kind):
    allocator = SimpleNamespace(get=lambda: lambda size, alignment, stream: f"{size} bytes")
    allocators = SimpleNamespace(_allocator=allocator, _profile_allocator=allocator, has_profile_allocator=lambda: True)
    monkeypatch.setattr(nvidia, "_allocation", allocators)
    gpu.metadata[f"{kind}_scratch_size"] = 10
    call = plan()
    for _ in range(2):
        call(*tensors())
        assert f"{10 * PROGRAMS} bytes" in gpu.calls[-1][:13]


def test_gsan_sees_every_launch_while_it_is_on_and_none_after(gpu, monkeypatch):
    call, modes, knobs = plan(), [], triton.knobs.compilation
    monkeypatch.setattr(nvidia.CudaLauncher, "__call__", lambda *_: modes.append(knobs.instrumentation_mode))
    for mode in ("gsan", "gsan", "", "", "gsan"):
        monkeypatch.setattr(knobs, "instrumentation_mode", mode)
        call(*tensors())
    assert modes == ["gsan", "gsan", "", "gsan"]


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0", "4.6.0", "the other convention's"])
def test_an_unknown_triton_launches_by_itself(gpu, monkeypatch, version):
    if version == "the other convention's":
        version = "3.7.0" if triton.__version__.startswith("3.6.") else "3.6.0"
    monkeypatch.setattr(triton, "__version__", version)
    call = plan()
    call(*tensors())
    call(*tensors())
    assert gpu.through_triton == 2


def test_the_kernel_outlives_triton_s_cache(gpu):
    call = plan()
    call(*tensors())
    call.kernel.device_caches.clear()
    gc.collect()
    assert len(gpu.compiled) == 1


def test_fusion_is_asked_for_whatever_triton_s_default(gpu, monkeypatch):
    monkeypatch.setitem(vars(triton.knobs.language), "default_fp_fusion", False)
    call = plan()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(*tensors())
    assert [kernel.metadata.enable_fp_fusion for kernel in gpu.compiled] == [True]


def test_a_user_can_still_switch_fusion_off(gpu, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    call = plan()
    call(*tensors())
    assert [kernel.metadata.enable_fp_fusion for kernel in gpu.compiled] == [False]
