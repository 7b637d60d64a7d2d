"""Run two ops of the installed package, and print its version and path."""

import torch
from torch.nn import functional as F
from watch import assert_close, assert_ran, best_device, launches

import liger_kernels as package

x = torch.randn(3, 40, device=best_device(), requires_grad=True)
with launches(package) as record:
    ours = package.swiglu(package.rms_norm(x, eps=1e-5), x)
    (gradient,) = torch.autograd.grad(ours.sum(), x)
expected = F.silu(F.rms_norm(x, (40,), eps=1e-5)) * x
assert_close((ours, gradient), (expected, *torch.autograd.grad(expected.sum(), x)))
assert_ran(record, ("norm", "glu"), ("forward", "backward"))
print(package.__version__, package.__file__)
