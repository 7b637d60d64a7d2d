"""How each release of Triton calls the C function that launches a kernel on an NVIDIA GPU.

The convention is private to Triton, so a release is listed only once tests/runtime/test_short_cut.py passes on it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .language import triton
from .private import cuda_device_getter, cuda_stream_getter

#: Whether the C function takes the kernel's arguments as one sequence. 3.6 builds a function for each kernel, which
#: takes them one by one. Later releases have one function for all kernels, and tell it the kernel's signature.
PACKS_ARGUMENTS = {"3.6": False, "3.7": True, "3.8": True, "3.9": True}


@dataclass(frozen=True, slots=True)
class ShortCut:
    """All that a launch needs but the grid, the stream and the kernel's arguments."""

    launch: Callable[..., None]
    settings: tuple[object, ...]  # what `launch` takes between the stream and the kernel's arguments
    packs_arguments: bool
    device_index: int
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    # Profilers and sanitizers may switch themselves on at any time, and then have to see every launch.
    runtime_knobs: Any
    enter_hooks: Any
    exit_hooks: Any
    set_knobs: Mapping[str, object]  # those of compilation that code has set. Reading a knob asks the environment too
    kernel: object  # from 3.8, Triton unloads a kernel's code when the last reference to it goes


def find_short_cut(kernel: Any, device_index: int) -> ShortCut | None:
    """For a compiled kernel that Triton has just launched, or None if its launches have to go through Triton."""
    packs_arguments = PACKS_ARGUMENTS.get(".".join(triton.__version__.split(".")[:2]))
    if packs_arguments is None:
        return None
    launcher, knobs = kernel.run, triton.knobs.runtime
    if packs_arguments != hasattr(launcher, "kernel_signature"):  # a build from between two releases
        return None
    if launcher.global_scratch_size or launcher.profile_scratch_size:  # allocated anew for each launch
        return None
    if kernel.metadata.instrumentation_mode:  # gsan, for one, adds arguments of its own
        return None
    if not (hasattr(knobs.launch_enter_hook, "calls") and hasattr(knobs.launch_exit_hook, "calls")):
        return None  # something else has taken the place of a chain of hooks

    head = (kernel.function, launcher.launch_cooperative_grid, launcher.launch_pdl)
    no_scratch = (None, None)  # global, and the profiler's
    no_hooks = (None, None, None)  # what the hooks are told, and the two hooks
    settings: tuple[object, ...]
    if packs_arguments:
        signature = (launcher.arg_annotations, launcher.kernel_signature)
        settings = (*head, kernel.packed_metadata, *no_hooks, *no_scratch, *signature)
    else:
        settings = (*head, *no_scratch, kernel.packed_metadata, *no_hooks)
    return ShortCut(
        launch=launcher.launch,
        settings=settings,
        packs_arguments=packs_arguments,
        device_index=device_index,
        current_device=cuda_device_getter(),
        current_stream=cuda_stream_getter(),
        runtime_knobs=knobs,
        enter_hooks=knobs.launch_enter_hook,
        exit_hooks=knobs.launch_exit_hook,
        set_knobs=vars(triton.knobs.compilation),
        kernel=kernel,
    )
