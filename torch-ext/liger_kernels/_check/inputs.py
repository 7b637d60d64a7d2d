"""The sizes that the check uses, and random tensors of those sizes."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Called with a shape, it gives a new tensor, which is why a spec names it `new`."""

    batch: int
    tokens: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def on(self, device: str, dtype: torch.dtype) -> "Inputs":
        return dataclasses.replace(self, device=device, dtype=dtype)

    def but(self, **sizes: Any) -> "Inputs":
        return dataclasses.replace(self, **sizes)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal noise that wants a gradient."""
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype).requires_grad_()

    def rows(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Noise of that shape for each token of the batch."""
        return self(self.batch, self.tokens, *shape, scale=scale)

    def q_and_k(self) -> tuple[Tensor, Tensor]:
        return self.rows(self.heads, self.head_size), self.rows(self.kv_heads, self.head_size)

    def labels(self) -> Tensor:
        """One for each token. Every fifth is ignored."""
        labels = torch.randint(self.vocabulary, (self.batch * self.tokens,))
        labels[1::5] = -100
        return labels.view(self.batch, self.tokens).to(self.device)

    def head(self) -> tuple[Tensor, Tensor, Tensor]:
        """Hidden states, the weight that makes logits of them, and labels."""
        return self.rows(self.hidden), self(self.vocabulary, self.hidden, scale=self.hidden**-0.5), self.labels()

    def angles(self, *shape: int) -> Tensor:
        """One for each pair of a head's channels, in fp32 on the CPU."""
        return torch.rand(*shape, self.head_size // 2) * math.tau

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype)

    def __str__(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in vars(self).items() if isinstance(size, int))


#: A layer of Llama 3 8B.
MODEL = Inputs(
    batch=2, tokens=2048, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_size=128, vocabulary=128256
)
#: Nothing is a multiple of a tile, and on Ascend the rows need column tiles.
ODD = Inputs(batch=2, tokens=101, hidden=5001, intermediate=2999, heads=71, kv_heads=3, head_size=88, vocabulary=9001)
#: The same at sizes that an interpreter can run.
SMALL = Inputs(batch=2, tokens=3, hidden=333, intermediate=150, heads=5, kv_heads=3, head_size=24, vocabulary=777)
