"""`liger_kernel.ops.utils`: what other projects use to launch Triton kernels of their own."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from packaging.version import Version

from liger_kernels._runtime import ceil_pow2, chip

from .utils import infer_device, is_npu_available

_MAX_BLOCK_SIZE = 65536
torch_to_triton_dtype = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def is_hip() -> bool:
    return torch.version.hip is not None


def calculate_settings(n: int) -> tuple[int, int]:
    """The block size that holds a row of `n` elements, and the number of warps for it."""
    block_size = ceil_pow2(n)
    if block_size > _MAX_BLOCK_SIZE:
        raise RuntimeError(f"n must be at most {_MAX_BLOCK_SIZE} for a row to fit one block, not {n}")
    doublings = sum(block_size >= bound for bound in (2048, 8192, 32768))
    return block_size, min(4 << doublings, 16 if is_hip() else 32)


def compare_version(package: str, operator: Callable[[Version, Version], bool], target: str) -> bool:
    """`operator(installed, target)`, and False for a package that is not installed."""
    try:
        installed = importlib.import_module(package).__version__
    except ImportError:
        return False
    return operator(Version(installed), Version(target))


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a Function's forward or backward, which then gets contiguous tensors."""

    def dense(value: Any) -> Any:
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    @functools.wraps(fn)
    def call(ctx: Any, *arguments: Any, **named: Any) -> Any:
        return fn(ctx, *map(dense, arguments), **{name: dense(value) for name, value in named.items()})

    return call


def device_context(device: torch.device | str) -> contextlib.AbstractContextManager[Any]:
    """Makes it the current one, on which Triton launches."""
    device = torch.device(device)
    if device.type == "cpu" or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.get_device_module(device).device(device)


def get_amp_custom_fwd_bwd() -> tuple[Callable[..., Any], ...]:
    decorators = torch.amp.custom_fwd, torch.amp.custom_bwd
    return tuple(functools.partial(decorator, device_type=infer_device()) for decorator in decorators)


amp_custom_fwd, amp_custom_bwd = get_amp_custom_fwd_bwd()


def get_npu_core_count(default: int = 20) -> int:
    """The first NPU's vector cores."""
    return chip(torch.device("npu", 0)).cores if is_npu_available() else default
