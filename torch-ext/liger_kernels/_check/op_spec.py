"""All that is said once about an op. The self-check, the property tests, the Ascend sweep and a benchmark follow."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .inputs import MODEL, Inputs

Outputs = Tensor | Sequence[Tensor | None]
OpFunction = Callable[..., Outputs]


class Sweep(NamedTuple):
    """The sizes at which the op is compiled for Ascend and for GPUs. The first is a model's."""

    size: Literal["hidden", "intermediate", "head_size", "vocabulary"]  #: the field of `Inputs` that its kernel tiles
    values: tuple[int, ...]


HIDDEN = Sweep("hidden", (4096, 1, 128, 577, 5120, 32768))
INTERMEDIATE = Sweep("intermediate", (14336, 1, 577, 32768))
VOCABULARY = Sweep("vocabulary", (128256, 1, 577, 50257, 262144))
LLAMA_HEAD_SIZE = Sweep("head_size", (128,))
LLAMA_VOCABULARY = Sweep("vocabulary", (128256,))


class Benchmark(NamedTuple):
    """A row of the benchmarks' "ops" suite."""

    title: str | None = None  #: by default the op's name
    sizes: Inputs = MODEL
    #: The least memory traffic of both passes, in units of the first input. By default the inputs are read twice, and
    #: the outputs and all gradients move once.
    passes: float | None = None


class OpSpec(NamedTuple):
    name: str  #: the public name; a further spec for it adds "[its form]"
    inputs: Callable[[Inputs], tuple[object, ...]]
    ours: OpFunction
    #: The same in plain PyTorch, without any code of the op's folder. Given wider dtypes it is the oracle, so it must
    #: not cast them down.
    eager: OpFunction
    sweep: Sweep = HIDDEN
    benchmarks: tuple[Benchmark, ...] = (Benchmark(),)  #: none for an op that benchmarks/ times in a way of its own
    on_npu: OpFunction | None = None  #: torch_npu's fused op. It takes that module, then the inputs.
    forward_kernel: bool = True  #: False where only the backward launches one


def wide(x: Tensor) -> Tensor:
    """In fp32, or in fp64 if it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
