"""Repairs to Triton's interpreter, applied under TRITON_INTERPRET=1 alone.

It stores bf16 as raw 16-bit integers: it truncates where a device rounds, does arithmetic on the bits and has no
bf16 constants. From NumPy 2.4 it also fails on a `range` whose bound is known only at run time. And it patches
the whole language anew at each call of a helper, which takes nine tenths of a kernel's time.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _widen(handle: Any) -> Any:
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_even(values: Any) -> Any:
    values = np.array(values, dtype=np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return interpreter.TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _patch_once_a_launch() -> None:
    plain_patch, plain_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: dict[str, Any] = {}

    def patch(function: Any) -> Any:
        if function.__module__ not in patched:
            patched[function.__module__] = plain_patch(function)
        return patched[function.__module__]

    def launch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        patched.clear()
        return plain_launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def repair() -> None:
    builder = interpreter.InterpreterBuilder
    if getattr(builder, "repaired_by_liger_kernels", False):  # two builds can share a process
        return
    plain_cast, plain_binary, plain_patch = builder.cast_impl, builder.binary_op, interpreter._patch_lang_tensor

    def cast(self: Any, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = _widen(source)
        return _round_to_even(source.data) if target.scalar == tl.bfloat16 else plain_cast(self, source, target)

    def binary(self: Any, left: Any, right: Any, op: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return plain_binary(self, left, right, op)
        result = op(_widen(left).data, _widen(right).data)
        return interpreter.TensorHandle(result, tl.int1) if result.dtype == bool else _round_to_even(result)

    def patch_tensor(tensor: Any, *scope: Any) -> None:
        plain_patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    builder.cast_impl, builder.binary_op, interpreter._patch_lang_tensor = cast, binary, patch_tensor
    builder.get_bf16 = lambda self, value: _round_to_even([value])
    _patch_once_a_launch()
    builder.repaired_by_liger_kernels = True
