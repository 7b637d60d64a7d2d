"""Turn a case into the launches that it makes, forward and backward, with no kernel run."""

import contextlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from liger_kernels import _runtime

from ..oracle import as_tuple
from .capture import calls_of

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
ROWS, MANY_ROWS = 3, 70001


class _NoMatmuls(TorchDispatchMode):
    """Matmuls return unwritten memory. Integers that a kernel would have written are zero, so they can index."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each process spends seconds importing it

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in ("addmm_", "baddbmm_"):
            return args[0]
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            left, right = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            return kwargs["out"] if "out" in kwargs else left.new_empty(*left.shape[:-1], right.shape[-1])
        result = op(*args, **kwargs)
        return result.zero_() if "empty" in name and result.dtype in (torch.int32, torch.int64) else result


@contextlib.contextmanager
def planning_for(chip):
    try:
        with mock.patch.dict(os.environ, LIGER_KERNELS_TARGET=chip):
            os.environ.pop("LIGER_KERNELS_UB_BYTES", None)
            _runtime.reset()
            yield
    finally:
        _runtime.reset()


def launches(case, default_dtype, size, rows=ROWS, training=True):
    leaves = []

    def new(*shape, dtype=None, grad=True):
        tensor = torch.empty(shape, dtype=dtype or default_dtype)
        if grad and training and tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
        return tensor

    def step():
        outputs = [y for y in as_tuple(case.run(new, rows, size)) if y is not None and y.requires_grad]
        if outputs:
            torch.autograd.grad(outputs, leaves, [torch.empty_like(y) for y in outputs], allow_unused=True)

    with _NoMatmuls():
        calls = calls_of(step)
    assert calls, f"{case.name} launched no kernel at size {size}"
    return calls


def boundaries(case, dtype):
    """The widest row that a kernel takes whole, and the next one, for each kernel that changes at some width."""

    def whole(width):
        return [call.named.get("COLS", width) >= width for call in launches(case, dtype, width)]

    edges = [n for n in (2**k for k in range(10, 16)) if all(isinstance(s, int) for s in case.sizes)]
    return [n + step for n in edges if whole(n) != whole(n + 1) for step in (0, 1)]


def sweep(case, dtype):
    """The launches to compile for Ascend, each with its size. bf16 takes every size, and fp32 and fp16 share them."""
    first, *rest = case.sizes
    sizes = {torch.bfloat16: rest, torch.float32: rest[::2], torch.float16: rest[1::2]}[dtype]
    with planning_for("Ascend910B1"):
        runs = [(size, {}) for size in (first, *sizes)]
        if len(case.sizes) > 2 and dtype != torch.float16:  # fp16 is planned as bf16 is
            runs += [(size, {}) for size in boundaries(case, dtype)]
        if dtype == torch.bfloat16:
            narrow = min(first, 4096) if isinstance(first, int) else first  # so many rows of logits would not fit
            runs += [(narrow, {"rows": MANY_ROWS})]
            runs += [(first, {"training": False})] if case.forward_kernel else []
        return [(size, call) for size, options in runs for call in launches(case, dtype, size, **options)]
