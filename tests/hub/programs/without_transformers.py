"""The package imports without kernels or transformers, and `register_layers()` needs only the first."""

import sys

import pytest
from torch import nn

sys.modules["kernels"] = sys.modules["transformers"] = None

import liger_kernels  # noqa: E402

with pytest.raises(ModuleNotFoundError, match="pip install kernels"):
    liger_kernels.register_layers()

del sys.modules["kernels"]
import kernels  # noqa: E402


@kernels.use_kernel_forward_from_hub("RMSNorm")
class Norm(nn.Module):
    def forward(self, x):
        return x


liger_kernels.register_layers()
norm = kernels.kernelize(Norm(), mode=kernels.Mode.TRAINING, device="npu", use_fallback=False)
assert norm.forward.__func__ is liger_kernels.layers.LigerRMSNorm.forward
