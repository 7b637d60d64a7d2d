"""The embedding, with Liger-Kernel's names."""

import torch
from torch import Tensor, nn

from .._runtime import check_floats, leaves_checks_to_host, private
from ..ops.embedding.op import embed

__all__ = ["LigerEmbedding", "LigerEmbeddingFunction"]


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
    if indices.device.type != "cuda" or torch.compiler.is_compiling():  # CUDA's eager lookup has its own assertion
        known = ((indices >= 0) & (indices < len(embeddings))).all()
        if not leaves_checks_to_host(indices.device):
            private.assert_on_device(known, "indices must be rows of the embeddings")
        elif not known:
            raise ValueError(f"indices must be in [0, {len(embeddings)})")
    _check_padding(padding_idx, len(embeddings))
    return embed(embeddings, indices, padding_idx)


class LigerEmbedding(nn.Module):
    """As in `nn.Embedding`, the row at `padding_idx` starts at 0 and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        _check_padding(padding_idx, num_embeddings)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = nn.Embedding(num_embeddings, embedding_dim, padding_idx).weight

    def forward(self, indices: Tensor) -> Tensor:
        return _embed(self.weight, indices, self.padding_idx)


class LigerEmbeddingFunction:
    apply = staticmethod(_embed)
