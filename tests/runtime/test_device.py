"""The device layer and the planner, with stand-ins for torch_npu and for triton-ascend's driver."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from liger_kernels import _runtime
from liger_kernels._runtime import Chip, Launch, Pattern, Tiles, ceil_pow2, plan_tiles
from liger_kernels._runtime import device as layer

KIB = 1024
CPU = torch.device("cpu")


class Device(SimpleNamespace):
    """torch knows no device of type npu until torch_npu has named it."""

    def __hash__(self):
        return hash((self.type, self.index))


NPU = Device(type="npu", index=1)


class Forbidden:
    def __getattr__(self, name):
        raise AssertionError(f"CUDA was touched: {name}")

    def __call__(self, *arguments):
        raise AssertionError("CUDA was touched")


class Card:
    """torch.npu, Triton's driver and a kernel, on a machine with two cards. Card 0 is current."""

    arg_names = ("X", "n")

    def __init__(self):
        self.current, self.arch, self.launched, self.utils = 0, "Ascend910B3", [], self

    def is_available(self):
        return True

    def current_device(self):
        return self.current

    get_current_device = current_device

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def get_current_target(self):
        return SimpleNamespace(backend="npu", arch=self.arch)

    def get_device_properties(self, index):
        return {"max_shared_mem": 1, "num_aicore": 17 + index, "num_vectorcore": 34 + 2 * index}

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.launched.append((self.current, grid, arguments, options))


def triton_with(backend, driver=None):
    backends, runtime = (
        SimpleNamespace(backends={backend: None}),
        SimpleNamespace(driver=SimpleNamespace(active=driver)),
    )
    return SimpleNamespace(backends=backends, runtime=runtime)


@pytest.fixture(autouse=True)
def patch():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LIGER_KERNELS_TARGET", raising=False)
        patch.delenv("LIGER_KERNELS_UB_BYTES", raising=False)
        _runtime.reset()
        yield patch
    _runtime.reset()


@pytest.fixture
def card(patch):
    """An Ascend machine on which any use of CUDA is an error."""
    card = Card()
    patch.setattr(torch, "npu", card, raising=False)
    patch.setattr(layer, "triton", triton_with("ascend", card))
    patch.setattr(torch, "cuda", Forbidden())
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        patch.setattr(torch._C, name, Forbidden(), raising=False)
    return card


def run_python(code, **variables):
    source = str(Path(__file__).parents[2] / "torch-ext")
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, env = [sys.executable, "-c", textwrap.dedent(code)], {**inherited, "PYTHONPATH": source, **variables}
    run = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("available", "expected"),
    [({"npu", "cuda", "xpu"}, ("npu", 3)), ({"cuda", "xpu"}, ("cuda", 3)), ({"xpu"}, ("xpu", 3)), (set(), ("cpu",))],
)
def test_the_best_device_is_found(patch, available, expected):
    modules = {
        kind: SimpleNamespace(is_available=lambda kind=kind: kind in available, current_device=lambda: 3)
        for kind in ("npu", "cuda", "xpu")
    }
    patch.setattr(layer, "torch", SimpleNamespace(device=lambda *parts: parts, **modules))
    assert _runtime.default_device() == expected


@pytest.mark.slow
def test_torch_npu_is_never_imported(tmp_path):
    """Without CANN its import fails, so here is one that ends the process."""
    (tmp_path / "torch_npu.py").write_text("import os, sys; print('imported', file=sys.stderr); os._exit(1)")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import torch, liger_kernels, liger_kernels._check.command
        liger_kernels._runtime.chip(liger_kernels._runtime.default_device())
        liger_kernels.rms_norm(torch.ones(2, 8))
    """
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


@pytest.mark.slow
def test_an_old_torch_is_named():
    run_python("""
        import pytest, torch
        torch.__version__ = torch.torch_version.TorchVersion("2.6.0+cpu")
        with pytest.raises(ImportError, match="needs torch 2.7 or later, not 2.6.0"):
            import liger_kernels
        torch.__version__ = torch.torch_version.TorchVersion("2.7.0a0+git1234")
        import liger_kernels
    """)


@pytest.mark.slow
def test_the_formulas_serve_without_any_triton():
    run_python("""
        import sys
        sys.modules["triton"] = None
        import torch
        from liger_kernels._check.inputs import SMALL
        from liger_kernels._check.specs import SPECS

        for op in SPECS:
            inputs = op.inputs(SMALL)
            torch.testing.assert_close(op.ours(*inputs), op.eager(*inputs), atol=1e-4, rtol=1e-4)
    """)


def test_vector_cores_come_from_the_driver_of_the_tensor_s_card(card):
    assert _runtime.chip(NPU) == Chip("npu", "Ascend910B3", 36, 192 * KIB)
    assert card.current == 0


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Ascend910B1", 192),
        ("Ascend910B4-1", 192),
        ("Ascend910_9391", 192),
        ("Ascend910_9589", 256),
        ("Ascend950PR", 256),
    ],
)
def test_the_buffer_s_size_comes_from_the_name(card, patch, name, size):
    card.arch = name
    assert _runtime.chip(NPU).buffer == size * KIB
    patch.setenv("LIGER_KERNELS_TARGET", name)
    assert _runtime.chip(CPU).buffer == size * KIB


def test_the_buffer_s_size_has_an_override(card, patch):
    patch.setenv("LIGER_KERNELS_UB_BYTES", "100000")
    assert _runtime.chip(NPU).buffer == 100000


@pytest.mark.parametrize("value", ["192KiB", "-1", "192", "1e5"])
def test_a_bad_override_is_named(card, patch, value):
    patch.setenv("LIGER_KERNELS_UB_BYTES", value)
    with pytest.raises(ValueError, match=f"LIGER_KERNELS_UB_BYTES.*{value}"):
        _runtime.chip(NPU)


@pytest.mark.parametrize(
    ("name", "backend", "cores"),
    [("Ascend910B1", "npu", 48), ("Ascend910B3", "npu", 40), ("sm90", "cuda", 132), ("gfx942", "rocm", 304)],
)
def test_a_target_plans_for_that_chip_and_sends_cpu_tensors_to_the_kernels(patch, name, backend, cores):
    patch.setattr(layer, "INTERPRETED", False)
    _runtime.reset()
    assert _runtime.route(torch.ones(1)) == _runtime.REFERENCE
    patch.setenv("LIGER_KERNELS_TARGET", name)
    _runtime.reset()
    assert _runtime.route(torch.ones(1)) == _runtime.DIRECT
    assert _runtime.chip(CPU)[:3] == (backend, name, cores)


def test_a_bad_target_is_named(patch):
    patch.setenv("LIGER_KERNELS_TARGET", "910B")
    with pytest.raises(ValueError, match=r"LIGER_KERNELS_TARGET.*Ascend910B1.*'910B'"):
        _runtime.chip(CPU)


@pytest.mark.parametrize(("hip", "backend"), [(None, "cuda"), ("6.4", "rocm")])
def test_a_gpu_s_facts_come_from_its_driver(patch, hip, backend):
    gpu = Card()
    gpu.get_device_properties = lambda index: {"multiprocessor_count": 100 + index, "max_shared_mem": 65536}
    gpu.get_device_name = lambda device: "a GPU"
    patch.setattr(layer, "triton", triton_with("nvidia", gpu))
    patch.setattr(layer, "torch", SimpleNamespace(cuda=gpu, version=SimpleNamespace(hip=hip)))
    assert _runtime.chip(torch.device("cuda", 1)) == Chip(backend, "a GPU", 101, 65536)


def test_an_xpu_s_facts_come_from_torch(patch):
    facts = SimpleNamespace(name="an XPU", gpu_subslice_count=56)
    patch.setattr(torch.xpu, "get_device_properties", lambda device: facts)
    assert _runtime.chip(torch.device("xpu", 0))[:3] == ("xpu", "an XPU", 56)


@pytest.mark.parametrize("triton", [None, triton_with("nvidia")], ids=["no-triton", "upstream-triton"])
def test_an_npu_without_triton_ascend_gets_the_install_line(card, patch, triton):
    patch.setattr(layer, "triton", triton)
    with pytest.raises(ImportError, match=r"^liger_kernels needs triton-ascend.*pip install triton-ascend$"):
        _runtime.chip(NPU)


def test_a_launch_goes_to_the_tensor_s_card_every_time_and_touches_no_cuda(card, patch):
    """Triton takes the current card's current stream unless it is given one, and warns of num_warps on Ascend."""
    patch.setattr("liger_kernels._runtime.launch.INTERPRETED", False)
    launch, x = Launch(card, NPU, Tiles(1, 16, 36), 36, n=5), torch.ones(4)
    launch(x)
    launch(x)
    assert card.launched == [(1, (36,), (x, 5), {})] * 2
    assert card.current == 0


@pytest.mark.parametrize(("status", "failures", "tries"), [(-6, 3, 4), (-6, 9, 4), (1, 1, 1)])
def test_a_compiler_that_crashes_is_tried_again_and_one_that_refuses_is_not(card, patch, status, failures, tries):
    def compile_and_launch(*arguments):
        card.launched.append(arguments)
        try:
            if len(card.launched) <= failures:
                raise subprocess.CalledProcessError(status, "triton-adapter-opt")
        except subprocess.CalledProcessError:
            raise SystemError("as triton-ascend wraps it")  # noqa: B904

    patch.setattr(Card, "__getitem__", lambda self, grid: compile_and_launch)
    with pytest.raises(SystemError) if failures >= tries else contextlib.nullcontext():
        Launch(card, NPU, Tiles(1, 16, 36), 36, n=5)(torch.ones(4))
    assert len(card.launched) == tries


def test_the_guard_is_undone_after_an_error(card):
    with pytest.raises(KeyError), _runtime.device_guard(NPU):
        raise KeyError(card.current)
    assert card.current == 0


@pytest.mark.usefixtures("empty_is_zero")
def test_no_op_touches_cuda_when_planned_for_ascend(card, patch):
    from liger_kernels._check.inputs import SMALL
    from liger_kernels._check.specs import SPECS

    from ..oracle import as_tuple, recording

    patch.setenv("LIGER_KERNELS_TARGET", "Ascend910B1")
    patch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda kernel, grid: card[grid])
    _runtime.reset()
    for op in SPECS:
        with recording() as names:
            outputs = [y for y in as_tuple(op.ours(*op.inputs(SMALL))) if y.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
        assert names, op.name
    assert card.launched
    assert all(grid[0] <= 48 and not options for _, grid, _, options in card.launched)


def test_autocast_is_asked_about_the_tensor_s_device(card, patch):
    patch.setattr(torch, "is_autocast_enabled", lambda kind: kind == "npu")
    patch.setattr(torch, "get_autocast_dtype", {"npu": torch.float16}.get)
    assert _runtime.autocast_dtype(NPU) == torch.float16
    assert _runtime.autocast_dtype(CPU) is None


def test_autocast_on_the_cpu():
    with torch.autocast("cpu", torch.bfloat16):
        assert _runtime.autocast_dtype(CPU) == torch.bfloat16
        assert _runtime.autocast_dtype(torch.device("meta")) is None


needs = {
    "pattern": st.sampled_from(Pattern),
    "width": st.integers(1, 300000) | st.integers(0, 18).map(lambda n: 2**n),
    "streamed": st.integers(2, 40),
    "live": st.integers(0, 16),
}
buffers = st.sampled_from([192 * KIB, 256 * KIB]) | st.integers(4 * KIB, 512 * KIB)
repeatable = settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])


@repeatable
@given(buffer=buffers, cores=st.integers(1, 64), **needs)
def test_ascend_s_tiles_fit_with_a_margin_and_waste_under_half(buffer, cores, pattern, width, streamed, live):
    tiles = plan_tiles(Chip("npu", "Ascend", cores, buffer), pattern, width, streamed=streamed, fp32_values=live)
    used = tiles.rows * tiles.cols * (2 * streamed + 4 * live)
    assert used <= 0.9 * buffer
    if pattern is Pattern.WINDOW:  # it takes a row at a time, however narrow
        assert tiles.rows == 1
    else:
        assert used > 0.45 * buffer
    assert (tiles.rows, tiles.cols) == (ceil_pow2(tiles.rows), ceil_pow2(tiles.cols))
    assert tiles.cols * 2 % 32 == 0  # in bf16 too, the last axis needs no padding
    assert (tiles.grid(10**9), tiles.grid(1)) == (cores, 1)


@repeatable
@given(buffer=buffers, **{**needs, "pattern": st.sampled_from([Pattern.ROWS, Pattern.SUMS])})
def test_ascend_splits_only_rows_that_do_not_fit(buffer, pattern, width, streamed, live):
    tiles = plan_tiles(Chip("npu", "Ascend", 48, buffer), pattern, width, streamed=streamed, fp32_values=live)
    assert (tiles.cols >= width) == (ceil_pow2(width) * (2 * streamed + 4 * live) <= 0.9 * buffer)


@repeatable
@given(name=st.sampled_from(["sm80", "sm90", "gfx942"]), **needs)
def test_a_gpu_s_tiles_can_be_launched(name, pattern, width, streamed, live):
    tiles = plan_tiles(layer._named(name), pattern, width, streamed=streamed, fp32_values=live)
    assert all(n == ceil_pow2(n) for n in (tiles.rows, tiles.cols, tiles.warps))
    assert tiles.warps * (64 if name == "gfx942" else 32) <= 1024
    assert 1 <= tiles.programs < 2**31
    assert tiles.stages >= 1
