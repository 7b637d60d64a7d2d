"""As much of torch_npu as `kernels` looks at when it picks a variant."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch


def stand_in_for_an_npu():
    """It lasts for the process."""
    torch.version.cuda = torch.version.hip = torch.version.xpu = None  # Ascend's stack is built on torch for the CPU.
    if torch._C._get_privateuse1_backend_name() != "npu":
        torch.utils.rename_privateuse1_backend("npu")
        for name in ("torch_npu", "torch_npu.utils", "torch_npu.utils.collect_env"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__spec__ = ModuleSpec(name, None)
        sys.modules["torch_npu.utils.collect_env"].get_cann_version = lambda: "8.5.0"
