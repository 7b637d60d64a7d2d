"""The sizes that the check uses, and random tensors of those sizes."""

import dataclasses
import math

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Inputs:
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

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Normal noise that wants a gradient."""
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype).requires_grad_()

    def rows(self, *shape: int) -> Tensor:
        return self(self.batch, self.tokens, *shape)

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
MODEL = Inputs(2, 2048, 4096, 14336, 32, 8, 128, 128256)
#: Nothing is a multiple of a tile, and on Ascend the rows need column tiles.
ODD = Inputs(2, 101, 5001, 2999, 71, 3, 88, 9001)
#: The same at sizes that an interpreter can run.
SMALL = Inputs(2, 3, 333, 150, 5, 3, 24, 777)
