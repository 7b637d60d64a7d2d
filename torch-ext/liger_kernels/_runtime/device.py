"""What the planner needs to know about a device, and how to get onto it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .language import INTERPRETED, triton
from .layout import forget_plans, planned
from .private import active_tracer

KIB = 1024


class Chip(NamedTuple):
    backend: str  # npu, cuda, rocm, xpu or cpu
    name: str
    cores: int  # vector cores on Ascend, multiprocessors on a GPU
    buffer: int  # bytes of Unified Buffer on Ascend, of shared memory for one program on a GPU


_GPUS = {
    "sm80": Chip("cuda", "sm80", 108, 163 * KIB),
    "sm90": Chip("cuda", "sm90", 132, 227 * KIB),
    "gfx942": Chip("rocm", "gfx942", 304, 64 * KIB),
}
_INTERPRETER = Chip("cpu", "interpreter", 2, 227 * KIB)

#: Device types whose tensors go to the kernels. All others get the PyTorch references.
KERNEL_DEVICES = {"cuda", "xpu", "npu"}


def reset() -> None:
    """Forgets every plan, so that a change to LIGER_KERNELS_TARGET or LIGER_KERNELS_UB_BYTES takes effect."""
    forget_plans()
    KERNEL_DEVICES.discard("cpu")
    if INTERPRETED or os.environ.get("LIGER_KERNELS_TARGET"):
        KERNEL_DEVICES.add("cpu")


reset()


def _ascend(name: str, cores: int) -> Chip:
    # The driver does not report the Unified Buffer. Atlas A2 and A3 have 192 KiB, the 950 series 256.
    size = 256 * KIB if re.match(r"Ascend(910_95|950)", name) else 192 * KIB
    if override := os.environ.get("LIGER_KERNELS_UB_BYTES"):
        if not override.isdecimal() or int(override) < 4 * KIB:
            raise ValueError(f"LIGER_KERNELS_UB_BYTES must be a number of bytes, at least 4096, not {override!r}")
        size = int(override)
    return Chip("npu", name, cores, size)


def _named(name: str) -> Chip:
    if re.fullmatch(r"Ascend\d{3}[\w-]*", name):
        if name in ("Ascend950PR_9579", "Ascend910_9579"):  # one chip, by its name and its earlier one
            return _ascend(name, 56)
        return _ascend(name, 40 if name.startswith(("Ascend910B3", "Ascend910B4")) else 48)
    if name not in _GPUS:
        raise ValueError(
            f"LIGER_KERNELS_TARGET must be an Ascend chip, such as Ascend910B1, or one of {', '.join(_GPUS)}, "
            f"not {name!r}"
        )
    return _GPUS[name]


def _require_triton(device: torch.device) -> None:
    if device.type == "npu" and not (triton and "ascend" in triton.backends.backends):
        raise ImportError(
            "liger_kernels needs triton-ascend to run on an Ascend NPU, in the release that is made for your CANN. "
            "`python -m liger_kernels check` and docs/ascend.md give the command. PyPI's 3.2.0 fails on CANN 9, so "
            "do not just pip install triton-ascend"
        )
    if triton is None:
        raise ImportError(f"liger_kernels needs Triton to run its kernels on {device.type}: pip install triton")


@planned
def chip(device: torch.device) -> Chip:
    """The chip to plan for when tensors are on `device`."""
    _require_triton(device)
    if target := os.environ.get("LIGER_KERNELS_TARGET"):
        return _named(target)
    if device.type == "cpu":
        return _INTERPRETER
    if device.type == "xpu":
        facts = torch.xpu.get_device_properties(device)
        return Chip("xpu", facts.name, facts.gpu_subslice_count, 64 * KIB)
    driver = triton.runtime.driver.active
    with device_guard(device):
        facts = driver.utils.get_device_properties(driver.get_current_device())
        if device.type == "npu":
            return _ascend(driver.get_current_target().arch, facts["num_vectorcore"])
    backend = "rocm" if torch.version.hip else "cuda"
    return Chip(backend, torch.cuda.get_device_name(device), facts["multiprocessor_count"], facts["max_shared_mem"])


def default_device() -> torch.device:
    """The best device here. torch loads torch_npu by itself where it is installed, so it is never imported."""
    for kind in ("npu", "cuda", "xpu"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return torch.device(kind, getattr(torch, kind).current_device())
    return torch.device("cpu")


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the current one. Triton launches on the current device, and on that device's current stream."""
    return contextlib.nullcontext() if device.type == "cpu" else getattr(torch, device.type).device(device.index)


def may_wait(device: torch.device) -> bool:
    """Whether the host may read a value from `device` now: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling() or device.type == "meta" or active_tracer():
        return False
    capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return not (capturing and capturing())


def leaves_checks_to_host(device: torch.device) -> bool:
    """Whether the host should read a condition now, since asserting it would block too and give a poorer error."""
    return device.type in ("cpu", "npu") and may_wait(device)


def copy_to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host, without waiting. torch_npu would wait for the device unless the memory is pinned."""
    return (values.pin_memory() if device.type == "npu" else values).to(device, non_blocking=True, copy=True)


def copy_to_host(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Starts the copy. The result waits for that alone, if at all, and not for the work that is queued since."""
    if values.device.type == "cpu" or values.device.type not in KERNEL_DEVICES:
        return values.cpu
    with device_guard(values.device):
        copy, done = values.to("cpu", non_blocking=True), getattr(torch, values.device.type).Event()
        done.record()

    def wait() -> torch.Tensor:
        if not done.query():
            done.synchronize()
        return copy

    return wait


def random_state(device: torch.device) -> torch.Tensor:
    """That of the device's generator, which the host holds."""
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def _set_random_state(device: torch.device, state: torch.Tensor) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else getattr(torch, device.type).set_rng_state(state, device)


@contextlib.contextmanager
def from_random_state(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    """Draws again what was drawn from that state on. Afterwards the generator goes on from where it was."""
    now = random_state(device)
    _set_random_state(device, state)
    try:
        yield
    finally:
        _set_random_state(device, now)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives a matmul on `device`, or None where it is off."""
    kind = device.type  # which makes a string each time
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
