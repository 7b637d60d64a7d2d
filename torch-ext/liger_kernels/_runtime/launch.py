"""Launching a kernel with little work on the host."""

import os
from collections.abc import Callable, Sequence
from subprocess import CalledProcessError
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .ascend_short_cut import AscendShortCut, find_ascend_short_cut
from .device import chip, device_guard
from .language import INTERPRETED
from .plan import Tiles
from .private import has_memory
from .short_cut import ShortCut, find_short_cut

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _killed_by_signal(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, CalledProcessError):
        error = error.__context__
    return error is not None and error.returncode < 0


def despite_crashes(
    function: Callable[Parameters, Result], *arguments: Parameters.args, **named: Parameters.kwargs
) -> Result:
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


def _compiler_options(device: torch.device, tiles: Tiles) -> dict[str, int | bool]:
    if chip(device).backend == "npu":
        return {}
    if "TRITON_DEFAULT_FP_FUSION" in os.environ:  # the user's choice
        return {"num_warps": tiles.warps}
    # Triton 3.9 warns unless it is told whether to fuse a multiplication with an addition, and 3.10 is not to fuse.
    return {"num_warps": tiles.warps, "enable_fp_fusion": True}


def with_copies(tensors: Sequence[Tensor | None], copy: Sequence[int]) -> tuple[Tensor | None, ...]:
    """The tensors, with those at the positions in `copy` made contiguous."""
    return tuple(t.contiguous() if t is not None and i in copy else t for i, t in enumerate(tensors))


class Launch:
    """A kernel with its grid and all its arguments but the tensors, which come first in its signature.

    Every call must pass the same dtypes, and None in the same places. Triton then has only the alignment of the
    pointers left to specialise on, so aligned calls after the first go straight to the compiled launcher.
    `copy` lists the positions of the inputs that the kernel cannot read in place.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        tiles: Tiles,
        programs: int,
        *,
        copy: Sequence[int] = (),
        **arguments: object,
    ) -> None:
        self.kernel, self.device, self.programs, self.copy = kernel, device, programs, copy
        self.arguments = tuple(arguments[name] for name in kernel.arg_names[len(kernel.arg_names) - len(arguments) :])
        self.options = _compiler_options(device, tiles)
        self._short_cut: ShortCut | None = None
        self._ascend_short_cut: AscendShortCut | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        if self.copy:
            tensors = with_copies(tensors, self.copy)
        cut = self._short_cut
        if (  # all in line, since a decoding step is bound by this path
            cut is not None
            and not (cut.enter_hooks.calls or cut.exit_hooks.calls or cut.set_knobs.get("instrumentation_mode"))
            and cut.runtime_knobs.launch_enter_hook is cut.enter_hooks
            and cut.runtime_knobs.launch_exit_hook is cut.exit_hooks
            and cut.current_device() == cut.device_index
        ):
            values: list[object] = []
            for tensor in tensors:
                if tensor is None:
                    values.append(0)
                    continue
                pointer = tensor.data_ptr()
                if pointer & 15:  # it needs another compilation
                    break
                values.append(pointer)
            else:
                stream = cut.current_stream(cut.device_index)
                if cut.packs_arguments:
                    values += self.arguments
                    cut.launch(self.programs, 1, 1, stream, *cut.settings, values)
                else:
                    cut.launch(self.programs, 1, 1, stream, *cut.settings, *values, *self.arguments)
                return
        if self._ascend_short_cut is not None and self._ascend_short_cut.try_launch(tensors):
            return
        if self.programs:
            self._through_triton(tensors)

    def _through_triton(self, tensors: Sequence[Tensor | None]) -> None:
        try:
            with device_guard(self.device):
                arguments = (*tensors, *self.arguments)
                compiled = despite_crashes(self.kernel[(self.programs,)], *arguments, **self.options)
        except RuntimeError as error:
            if self.device.type == "cpu" and "active drivers" in str(error):
                raise RuntimeError("with LIGER_KERNELS_TARGET, CPU tensors also need TRITON_INTERPRET=1") from error
            if not all(tensor is None or has_memory(tensor) for tensor in tensors):
                raise RuntimeError("an input has no memory, as torch's ZeroTensor has none: clone it first") from error
            raise
        if self.device.type == "cuda" and not (torch.version.hip or INTERPRETED) and compiled is not None:
            if all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in tensors):
                self._short_cut = find_short_cut(compiled, self.device.index)
        elif self.device.type == "npu" and not INTERPRETED and compiled is not None and self._ascend_short_cut is None:
            index = self.device.index
            self._ascend_short_cut = find_ascend_short_cut(compiled, index, self.programs, tensors, self.arguments)
