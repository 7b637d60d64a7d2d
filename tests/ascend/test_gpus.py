"""A shorter sweep compiles to binaries for NVIDIA and AMD with upstream Triton, and fits the chip."""

import pytest
import torch

from liger_kernels import _runtime

from . import needs

needs.triton_backend("nvidia")

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from .capture import calls_of  # noqa: E402
from .cases import CASES  # noqa: E402
from .sweep import launches, planning_for  # noqa: E402

pytestmark = pytest.mark.compiles_only
TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def check_fits(call, name):
    compiled, limit = call.warm_up(TARGETS[name]), _runtime.chip(torch.device("cpu")).buffer
    assert compiled.kernel, f"{call} gave no binary"
    assert compiled.metadata.shared <= limit, f"{call} needs more shared memory than {name} has"
    assert compiled.metadata.num_warps * TARGETS[name].warp_size <= 1024, f"{call} needs too many threads"


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.exhaustive] if each == "sm80" else []) for each in TARGETS]
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_compiles(case, name):
    """A model's size in bf16. A case with several widths adds the widest whole row, and column tiles."""
    runs = [(torch.bfloat16, case.sizes[0])]
    if len(case.sizes) > 2 and isinstance(case.sizes[0], int):
        runs += [(torch.float32, 16384), (torch.float16, max(case.sizes))]
    with planning_for(name):
        for dtype, size in runs:
            for call in launches(case, dtype, size):
                check_fits(call, name)


@triton.jit
def transpose(X, Y, SIZE: tl.constexpr):
    tile = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(Y + tile, tl.trans(tl.load(X + tile)))


def test_too_much_shared_memory_is_found(monkeypatch):
    x = torch.empty(32, 32)
    (call,) = calls_of(transpose[(1,)], x, x, 32)
    with planning_for("sm80"):
        check_fits(call, "sm80")
        small = _runtime.chip(x.device)._replace(buffer=1024)
        monkeypatch.setattr(_runtime, "chip", lambda _: small)
        with pytest.raises(AssertionError, match="more shared memory"):
            check_fits(call, "sm80")
