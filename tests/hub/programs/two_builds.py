"""The two builds in argv and the pip package each run their own kernels, in one compiled graph too."""

import contextlib
import sys
from pathlib import Path

import torch
from kernels import get_local_kernel
from torch.nn import functional as F
from watch import assert_close, assert_ran, best_device, launches

import liger_kernels

packages = [*(get_local_kernel(Path(build)) for build in sys.argv[1:]), liger_kernels]
first, second, installed = (package.rms_norm for package in packages)
namespaces = set()


def chain(x):
    return installed(second(first(x, eps=0.1) + 1, eps=0.2) + 1, eps=0.3)


def backend(graph, inputs):
    for module in graph.modules():  # An autograd function's forward and backward are subgraphs.
        namespaces.update(getattr(node.target, "namespace", None) for node in module.graph.nodes)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


x = torch.randn(3, 40, device=best_device(), requires_grad=True)
incoming = torch.randn_like(x)
expected = F.rms_norm(F.rms_norm(F.rms_norm(x, (40,), eps=0.1) + 1, (40,), eps=0.2) + 1, (40,), eps=0.3)
expected = (expected, *torch.autograd.grad(expected, x, incoming))

for function in (chain, torch.compile(chain, backend=backend, fullgraph=True)):
    with contextlib.ExitStack() as stack:
        records = [stack.enter_context(launches(package)) for package in packages]
        ours = function(x)
        assert_close((ours, *torch.autograd.grad(ours, x, incoming)), expected)
    for record in records:
        assert_ran(record, ["norm"], ("forward", "backward"))

assert len({package.__name__ for package in packages} & namespaces) == 3, namespaces
