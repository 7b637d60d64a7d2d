"""What a row of the table holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import Inputs


class Op(NamedTuple):
    name: str  # the public name; a further row for it adds "[its form]"
    inputs: Callable[[Inputs], tuple[Any, ...]]
    ours: Callable[..., Any]
    eager: Callable[..., Any]  # also the reference, when given wider dtypes, so it must not cast them down
    fused: Callable[..., Any] | None = None  # takes the torch_npu module, then the inputs
    forward_kernel: bool = True  # False where only the backward launches one


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
