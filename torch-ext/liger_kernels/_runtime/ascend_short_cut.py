"""How triton-ascend calls the launcher of a compiled kernel.

The convention is private to it, so a release is listed only once tests/ascend/test_short_cut.py passes on it.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import Tensor

from .language import triton
from .private import npu_device_getter, npu_stream_getter

TESTED_RELEASES = {"3.2.0"}


@dataclass(frozen=True, slots=True)
class AscendShortCut:
    """All that a launch needs but the stream and the tensors."""

    launcher: Callable[..., None]  # its Python half, which is where triton-ascend's own switches act
    programs: int
    settings: tuple[object, ...]  # what `launcher` takes between the stream and the kernel's arguments
    numbers: tuple[object, ...]  # the arguments after the tensors, but for the declared constants
    device_index: int
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    # Profilers may add their hooks to these two at any time, and then have to see every launch.
    kernel: Any
    compiled_class: Any

    def try_launch(self, tensors: Sequence[Tensor | None]) -> bool:
        """False, with nothing launched, if this launch has to go through Triton."""
        if (
            self.compiled_class.launch_enter_hook is not None
            or self.compiled_class.launch_exit_hook is not None
            or self.kernel.pre_run_hooks
            or os.environ.get("TRITON_DEBUG") == "1"  # this and an unaligned tensor need another compilation
            or not _are_aligned(tensors)
            or self.current_device() != self.device_index
        ):
            return False
        stream = self.current_stream(self.device_index)
        # Tensors, not addresses: while CANN's profiler is on, the launcher asks each for its shape.
        self.launcher(self.programs, 1, 1, stream, *self.settings, *tensors, *self.numbers)
        return True


def _are_aligned(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:  # `all` over a generator takes longer
        if tensor is not None and tensor.data_ptr() & 15:
            return False
    return True


@functools.cache
def _is_tested(triton_file: str) -> bool:
    """3.2.1 and 3.2.2 call themselves 3.2.0 too, so only the installer's record beside the package tells them apart."""
    records = metadata.distributions(name="triton-ascend", path=[str(Path(triton_file).parents[1])])
    releases = {record.version for record in records}
    return len(releases) == 1 and releases <= TESTED_RELEASES


def find_ascend_short_cut(
    compiled: Any, device_index: int, programs: int, tensors: Sequence[Tensor | None], arguments: Sequence[object]
) -> AscendShortCut | None:
    """For a compiled kernel that Triton has just launched in this way, or None if later launches cannot use it."""
    if not _is_tested(triton.__file__) or compiled.metadata.debug or not _are_aligned(tensors):
        return None
    kernel = compiled.src.fn
    # The launcher takes None and 1 as well, although they were compiled in, and drops them itself.
    pairs = zip(kernel.params[len(tensors) :], arguments, strict=True)
    no_hooks = (None, None, None)  # what the hooks are told, and the two hooks
    return AscendShortCut(
        launcher=compiled.run,
        programs=programs,
        settings=(compiled.function, compiled.packed_metadata, *no_hooks),
        numbers=tuple(value for parameter, value in pairs if not parameter.is_constexpr),
        device_index=device_index,
        current_device=npu_device_getter(),
        current_stream=npu_stream_getter(),
        kernel=kernel,
        compiled_class=triton.compiler.CompiledKernel,
    )
