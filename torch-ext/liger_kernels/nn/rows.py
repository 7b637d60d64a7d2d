"""Softmax, sparsemax, squared ReLU and the embedding, with Liger-Kernel's names. Each result has its input's dtype."""

import torch
from torch import Tensor, nn

from .._runtime import check_floats, may_wait
from ..ops.embedding import embed
from ..ops.glu import activated
from ..ops.softmax import probabilities

__all__ = [
    "LigerEmbedding", "LigerEmbeddingFunction", "LigerReLUSquared", "LigerReLUSquaredFunction", "LigerSoftmax",
    "LigerSoftmaxFunction", "LigerSparsemax", "LigerSparsemaxFunction", "liger_relu_squared", "liger_softmax",
    "liger_sparsemax",
]  # fmt: skip


def liger_softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis."""
    check_floats(x=x)
    return probabilities(x, False)


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    """The nearest probability vector along `dim`. An entry that comes out as exactly 0 gets no gradient."""
    check_floats(input=input)
    if not isinstance(dim, int) or not -input.dim() <= dim < input.dim():
        raise ValueError(f"dim must be one of input's {input.dim()} axes, not {dim!r}")
    return probabilities(input, True) if dim == -1 else probabilities(input.transpose(dim, -1), True).transpose(dim, -1)


def liger_relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²`."""
    check_floats(x=x)  # the op would call it the gate
    return activated(x, "relu2")


def _check_padding(padding_idx: int | None, n_rows: int) -> None:
    if padding_idx is not None and not -n_rows <= padding_idx < n_rows:
        raise ValueError(f"padding_idx must be one of the {n_rows} rows, not {padding_idx}")


def _embed(embeddings: Tensor, indices: Tensor, padding_idx: int | None = None) -> Tensor:
    check_floats(embeddings=embeddings)
    if embeddings.dim() != 2:
        raise ValueError(f"embeddings must have two axes, not {embeddings.dim()}")
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"indices must be int64 or int32, not {getattr(indices, 'dtype', type(indices).__name__)}")
    if indices.device != embeddings.device:
        raise ValueError(f"indices is on {indices.device}, but embeddings is on {embeddings.device}")
    if not indices.is_cuda or torch.compiler.is_compiling():  # CUDA's eager lookup has an assertion of its own
        known = ((indices >= 0) & (indices < len(embeddings))).all()
        if not (indices.is_cpu and may_wait(indices.device)):
            torch._assert_async(known, "indices must be rows of the embeddings")
        elif not known:
            raise ValueError(f"indices must be in [0, {len(embeddings)})")
    _check_padding(padding_idx, len(embeddings))
    return embed(embeddings, indices, padding_idx)


class LigerSoftmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerSparsemax(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return liger_sparsemax(x, self.dim)


class LigerReLUSquared(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return liger_relu_squared(x)


class LigerEmbedding(nn.Module):
    """As in `nn.Embedding`, the row at `padding_idx` starts at 0 and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        _check_padding(padding_idx, num_embeddings)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = nn.Embedding(num_embeddings, embedding_dim, padding_idx).weight

    def forward(self, indices: Tensor) -> Tensor:
        return _embed(self.weight, indices, self.padding_idx)


class LigerSoftmaxFunction:
    apply = staticmethod(liger_softmax)


class LigerSparsemaxFunction:
    apply = staticmethod(liger_sparsemax)


class LigerReLUSquaredFunction:
    apply = staticmethod(liger_relu_squared)


class LigerEmbeddingFunction:
    apply = staticmethod(_embed)
