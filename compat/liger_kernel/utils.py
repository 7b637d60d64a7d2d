"""Liger-Kernel's questions about the machine and the installed packages."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch


def _available(kind: str) -> bool:
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def is_npu_available() -> bool:
    return _available("npu")


def is_peft_available() -> bool:
    return importlib.util.find_spec("peft") is not None


def infer_device() -> str:
    """The type of the accelerator, or "cpu". It does not initialise the device, so it is safe before a fork."""
    return next(filter(_available, ("cuda", "npu", "xpu")), "cpu")


def infer_comm_backend() -> str:
    """The torch.distributed backend for `infer_device()`."""
    return {"cuda": "nccl", "npu": "hccl", "xpu": "xccl", "cpu": "gloo"}[infer_device()]


def get_total_gpu_memory() -> int:
    """The first accelerator's memory, in whole GiB."""
    if (kind := infer_device()) == "cpu":
        raise RuntimeError("there is no accelerator to report the memory of")
    return getattr(torch, kind).get_device_properties(0).total_memory // 2**30


def transformers_version_dispatch(
    required_version: str,
    before_fn: Callable[..., Any],
    after_fn: Callable[..., Any],
    before_args: tuple[Any, ...] = (),
    after_args: tuple[Any, ...] = (),
    before_kwargs: dict[str, Any] | None = None,
    after_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Calls `after_fn` if transformers is at least `required_version`, and else `before_fn`."""
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__) >= Version(required_version):
        return after_fn(*after_args, **(after_kwargs or {}))
    return before_fn(*before_args, **(before_kwargs or {}))
