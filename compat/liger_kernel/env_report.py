"""`python -m liger_kernel.env_report` prints what a bug report needs."""

import platform
from importlib.metadata import distributions

from .utils import infer_device_arch

_PACKAGES = "liger-kernel", "liger-kernels", "torch", "torch-npu", "triton", "triton-ascend", "transformers"


def print_env_report() -> None:
    print(f"{platform.platform()}, Python {platform.python_version()}, on {infer_device_arch()}")
    for name in _PACKAGES:
        print(name, next((found.version for found in distributions(name=name)), "is not installed"))


if __name__ == "__main__":
    print_env_report()
