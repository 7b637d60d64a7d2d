"""Prepares a worker as conftest.py prepares a test, which must come before the package is imported."""

import functools
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def _prepare(formulas):
    """Gives the words for where the sweep runs."""
    sys.path.insert(0, str(ROOT / "torch-ext"))
    sys.path.append(str(ROOT / ".envs" / "peft"))
    import torch

    from .. import conftest  # noqa: F401 (it chooses between the accelerator and the interpreter)

    # isort: split
    import transformers

    from liger_kernels import _runtime

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    device = _runtime.default_device()
    if device.type != "cpu":
        where = f"the kernels on an {getattr(torch, device.type).get_device_name()}"
    elif formulas:
        _runtime.dispatch.KERNEL_DEVICES = _runtime.dispatch.KERNEL_DEVICES - {"cpu"}
        where = "PyTorch's formulas in the kernels' place, on a CPU"
    else:
        where = "the kernels in Triton's interpreter, on a CPU"
    return device, f"transformers {transformers.__version__}, with {where}"


def compare_here(model_type, kind, options):
    device, setting = _prepare(options.formulas)
    import torch

    from .compare import compare

    result = compare(model_type, kind, device, lora=options.lora)
    result.setting = setting
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        result.broke_device = True
    return result
