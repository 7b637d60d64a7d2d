"""Run by test_torch_2_7.py: every op with Ascend's tiles in triton-ascend's interpreter, eager and compiled."""

import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint

from liger_kernels._check.inputs import SMALL
from liger_kernels._check.specs import SPECS
from liger_kernels._runtime.private import is_checkpointed

from ..oracle import as_tuple, check_spec, gradients, recording

each_op = pytest.mark.parametrize("op", SPECS, ids=lambda op: op.name)


def test_the_stack():
    assert torch.__version__.startswith("2.7.")
    assert list(triton.backends.backends) == ["ascend"]


@each_op
@pytest.mark.parametrize(("dtype", "buffer"), [(torch.bfloat16, None), (torch.float32, 8192)])
def test_eager(target, op, dtype, buffer):
    target("Ascend910B1", buffer)
    check_spec(op, op.inputs(SMALL.on("cpu", dtype)), dtype)


def test_a_checkpoint_is_noticed():
    seen = [is_checkpointed()]
    checkpoint(lambda x: seen.append(is_checkpointed()), torch.ones(1, requires_grad=True), use_reentrant=False)
    assert seen == [False, True]


@each_op
def test_compiled_as_one_graph(target, op):
    target("Ascend910B1")
    torch.compiler.reset()
    inputs = op.inputs(SMALL)
    want = as_tuple(op.ours(*inputs))
    upstream = [torch.randn(y.shape) for y in want]
    with recording() as names:
        got = as_tuple(torch.compile(op.ours, fullgraph=True, backend="aot_eager")(*inputs))
        got += gradients(got, inputs, upstream)
    assert names
    torch.testing.assert_close(got, want + gradients(want, inputs, upstream))
