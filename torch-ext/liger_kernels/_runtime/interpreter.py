"""Repairs to Triton's interpreter, applied under TRITON_INTERPRET=1 alone.

It stores bf16 as raw 16-bit integers: it truncates where a device rounds, does arithmetic on the bits and has no
bf16 constants. From NumPy 2.4 it also fails on a `range` whose bound is known only at run time. And it patches
the whole language anew at each call of a helper, which takes nine tenths of a kernel's time.
"""

from collections.abc import Callable

import numpy as np
import triton.language as tl
from numpy.typing import ArrayLike
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from .private import wrap_language_patch, wrap_tensor_patch

Patch = Callable[..., object]


def _widen(handle: TensorHandle) -> TensorHandle:
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_even(values: ArrayLike) -> TensorHandle:
    wide = np.array(values, dtype=np.float32)
    bits = wide.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _repair_bf16() -> None:
    plain_cast, plain_binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    plain_dot = InterpreterBuilder.create_dot

    def cast(self: InterpreterBuilder, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        if source.dtype.scalar == tl.bfloat16:
            source = _widen(source)
        return _round_to_even(source.data) if target.scalar == tl.bfloat16 else plain_cast(self, source, target)

    def binary(self: InterpreterBuilder, left: TensorHandle, right: TensorHandle, op: np.ufunc) -> TensorHandle:
        if left.dtype.scalar != tl.bfloat16:
            return plain_binary(self, left, right, op)
        result = op(_widen(left).data, _widen(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _round_to_even(result)

    def dot(self: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *rest: object) -> TensorHandle:
        if left.dtype.scalar == tl.bfloat16:
            left, right = _widen(left), _widen(right)
        return plain_dot(self, left, right, *rest)

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast, binary
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = lambda self, value: _round_to_even([value])


def _with_index(plain_patch: Patch) -> Patch:
    def patch(tensor: tl.tensor, *scope: object) -> None:
        plain_patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    return patch


def _once_a_launch(plain_patch: Patch) -> Patch:
    plain_launch = GridExecutor.__call__
    patched: dict[str, object] = {}

    def patch(function: Callable[..., object]) -> object:
        if function.__module__ not in patched:
            patched[function.__module__] = plain_patch(function)
        return patched[function.__module__]

    def launch(self: GridExecutor, *arguments: object, **keywords: object) -> object:
        patched.clear()
        return plain_launch(self, *arguments, **keywords)

    GridExecutor.__call__ = launch
    return patch


def repair() -> None:
    if getattr(InterpreterBuilder, "repaired_by_liger_kernels", False):  # two builds can share a process
        return
    _repair_bf16()
    wrap_tensor_patch(_with_index)
    wrap_language_patch(_once_a_launch)
    InterpreterBuilder.repaired_by_liger_kernels = True
