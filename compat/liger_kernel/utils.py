"""Liger-Kernel's questions about the machine and the installed packages."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

_GPU_FAMILIES = {
    "volta_turing": "sm_70 sm_75",
    "ampere_ada": "sm_80 sm_86 sm_89",
    "hopper": "sm_90",
    "blackwell": "sm_100",
    "blackwell_ultra": "sm_103",
    "blackwell_consumer": "sm_120 sm_121",
    "cdna": "gfx908",
    "cdna2": "gfx90a",
    "cdna3": "gfx940 gfx941 gfx942",
    "rdna3": "gfx1100 gfx1101 gfx1102",
}
_FAMILIES_BY_NAME = {
    "npu": {"910": "ascend910", "310": "ascend310"},
    "xpu": dict.fromkeys(("max", "pvc", "ponte"), "pvc") | dict.fromkeys(("arc", "battlemage", "alchemist"), "arc"),
}


def _available(kind: str) -> bool:
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def is_npu_available() -> bool:
    return _available("npu")


def is_peft_available() -> bool:
    return importlib.util.find_spec("peft") is not None


PEFT_AVAILABLE = is_peft_available()


def infer_device() -> str:
    """The type of the accelerator, or "cpu". It does not initialise the device, so it is safe before a fork."""
    return next(filter(_available, ("cuda", "npu", "xpu")), "cpu")


@functools.cache
def infer_device_arch(device_id: int = 0) -> str:
    """The accelerator's family, such as "hopper", "cdna3" or "ascend910"; for an unknown one, its code or its type."""
    kind = infer_device()
    if kind == "cpu":
        return kind
    properties = getattr(torch, kind).get_device_properties(device_id)
    if kind != "cuda":
        words = _FAMILIES_BY_NAME[kind]
        return next((family for word, family in words.items() if word in properties.name.lower()), kind)
    code = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return next((family for family, codes in _GPU_FAMILIES.items() if code in codes.split()), code)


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
