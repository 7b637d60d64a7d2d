"""Load the repo id in argv as a user of `kernels` would, run what comes, and print where it came from.

The second argument is a JSON list with the keyword arguments of each load. The third is a commit to load for an NPU.
"""

import json
import sys

import kernels
import torch
from kernels import LayerRepository, Mode, get_kernel, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from stand_in import stand_in_for_an_npu
from torch.nn import functional as F
from watch import assert_close, assert_ran, best_device, launches

WIDTH, EPS = 40, 1e-5
DEVICE = best_device()


@use_kernel_forward_from_hub("RMSNorm")
class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, device=DEVICE))
        self.variance_epsilon = EPS

    def forward(self, hidden_states):
        x = hidden_states.float()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return self.weight * x.to(hidden_states.dtype)


def assert_is_a_triton_norm(function, weight, package):
    x = torch.randn(3, WIDTH, device=DEVICE, requires_grad=True)
    upstream = torch.randn_like(x)
    with launches(package) as record:
        ours = function(x)
        gradients = torch.autograd.grad(ours, (x, weight), upstream)
    expected = F.rms_norm(x, (WIDTH,), weight, EPS)
    assert_close((ours, gradients), (expected, torch.autograd.grad(expected, (x, weight), upstream)))
    assert_ran(record, ("norm",), ("forward", "backward"))


def load_and_run(repo_id, options, device_type):
    package = get_kernel(repo_id, **options)
    norm = Norm()
    assert_is_a_triton_norm(lambda x: package.rms_norm(x, norm.weight, eps=EPS), norm.weight, package)

    repository = LayerRepository(repo_id=repo_id, layer_name="LigerRMSNorm", **options)
    with use_kernel_mapping({"RMSNorm": {device_type: repository}}, inherit_mapping=False):
        kernelize(norm, mode=Mode.TRAINING, device=device_type, use_fallback=False)
    assert_is_a_triton_norm(norm, norm.weight, package)
    return package.__file__


repo_id, loads, commit = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
# 0.11.0 has no mapping for the CPU. The name only selects the layer, which runs wherever its tensors are.
device_type = "mps" if kernels.__version__ == "0.11.0" and DEVICE.type == "cpu" else DEVICE.type
files = [load_and_run(repo_id, options, device_type) for options in loads]

stand_in_for_an_npu()
# By commit, since `kernels` would answer a LayerRepository that it has seen with the other variant's layer.
trust = {name: value for name, value in loads[0].items() if name == "trust_remote_code"}
on_npu = load_and_run(repo_id, {"revision": commit, **trust}, "npu")
print("loaded:", json.dumps({"release": kernels.__version__, "files": files, "on_npu": on_npu}))
