"""Launching a kernel with little work on the host."""

from collections.abc import Callable, Sequence
from subprocess import CalledProcessError
from typing import Any

import torch

from .device import chip, device_guard
from .language import INTERPRETED, triton
from .plan import Tiles

# The compiled launcher's calling convention is private to Triton, so only versions run on a GPU take the short cut.
_SHORT_CUT = triton is not None and not INTERPRETED and triton.__version__.startswith("3.6.")


def _killed_by_signal(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, CalledProcessError):
        error = error.__context__
    return error is not None and error.returncode < 0


def despite_crashes(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Tries again when one of a compiler's programs crashes, which is before anything is launched.

    triton-ascend 3.2.0's `triton-adapter-opt` reads a freed hash table entry, and for some kernels aborts in about one
    run of 64, depending on where its memory lies.
    """
    for _ in range(3):
        try:
            return function(*arguments, **named)
        except Exception as error:
            if not _killed_by_signal(error):
                raise
    return function(*arguments, **named)


class Launch:
    """A kernel with its grid and all its arguments but the tensors, which come first in its signature.

    Every call must pass the same dtypes, and None in the same places. Triton then has only the alignment of the
    pointers left to specialise on, so aligned calls after the first go straight to the compiled launcher.
    `copy` lists the positions of the inputs that the kernel cannot read in place.
    """

    def __init__(
        self, kernel: Any, device: torch.device, tiles: Tiles, programs: int, copy: Sequence[int] = (), **arguments: Any
    ) -> None:
        self.kernel, self.device, self.programs, self.copy = kernel, device, programs, copy
        self.arguments = tuple(arguments[name] for name in kernel.arg_names[len(kernel.arg_names) - len(arguments) :])
        self.options = {} if chip(device).backend == "npu" else {"num_warps": tiles.warps}
        self._compiled: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Any) -> None:
        if self.copy:
            tensors = tuple(t.contiguous() if i in self.copy else t for i, t in enumerate(tensors))
        if self._compiled is not None:
            launch, index, fixed, hooks = self._compiled
            pointers, bits = [], 0
            for tensor in tensors:
                pointer = 0 if tensor is None else tensor.data_ptr()
                bits |= pointer
                pointers.append(pointer)
            if not (bits & 15 or hooks) and torch._C._cuda_getDevice() == index:
                stream = torch._C._cuda_getCurrentRawStream(index)
                launch(self.programs, 1, 1, stream, *fixed, *pointers, *self.arguments)
                return
        if self.programs:
            self._through_triton(tensors)

    def _through_triton(self, tensors: Sequence[Any]) -> None:
        try:
            with device_guard(self.device):
                compiled = despite_crashes(self.kernel[(self.programs,)], *tensors, *self.arguments, **self.options)
        except RuntimeError as error:
            if self.device.type == "cpu" and "active drivers" in str(error):
                raise RuntimeError("with LIGER_KERNELS_TARGET, CPU tensors also need TRITON_INTERPRET=1") from error
            raise
        if _SHORT_CUT and self.device.type == "cuda" and not torch.version.hip:
            self._remember(compiled, tensors)

    def _remember(self, compiled: Any, tensors: Sequence[Any]) -> None:
        run, hooks = compiled.run, getattr(triton.knobs.runtime.launch_enter_hook, "calls", None)
        aligned = all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in tensors)
        if aligned and hooks is not None and not (run.global_scratch_size or run.profile_scratch_size):
            scratch, profiler = (None, None), (None, None, None)
            flags = (run.launch_cooperative_grid, run.launch_pdl)
            fixed = (compiled.function, *flags, *scratch, compiled.packed_metadata, *profiler)
            self._compiled = (run.launch, self.device.index, fixed, hooks)
