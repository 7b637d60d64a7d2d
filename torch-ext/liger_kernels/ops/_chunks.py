"""A head's logits, a chunk of tokens at a time in one buffer, and the gradients that these carry back.

The matmuls are torch's. A kernel turns a chunk's logits into their own gradient in place, which two more matmuls take
to the hidden states and the weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import add_product, ceil_div
from ._tiles import Maybe

MAX_BYTES = 2**30
_ROW_ALIGNMENT = 64  # elements. Matmuls and the kernels' wide loads both want each row of logits aligned.
_CHUNK_ALIGNMENT = 128  # tokens: a matmul's tile

#: (tokens, width) hidden states in the dtype of the matmuls, then the head's weight and bias
Linear = tuple[Tensor, Tensor, Maybe]
NOTHING = [False, False, False]


def wanted_of(*tensors: Maybe) -> list[bool]:
    return [t is not None and t.requires_grad for t in tensors]


def fake_gradients(tensors: Sequence[Maybe], wanted: Sequence[bool]) -> list[Maybe]:
    return [t.new_empty(t.shape) if t is not None and w else None for t, w in zip(tensors, wanted, strict=True)]


def with_own_head(hidden: Tensor, weight: Maybe, bias: Maybe) -> list[Any]:
    """For a backward that reads the head, which a sharded model may gather for the forward call alone."""
    return [hidden, *(None if t is None else t.to(hidden.dtype, copy=True) for t in (weight, bias))]


def chunk_length(n_tokens: int, token_bytes: int, max_bytes: int) -> int:
    """The fewest chunks that fit, of even length. A chunk has one token at least."""
    most = max(1, max_bytes // token_bytes)
    step = _CHUNK_ALIGNMENT if most >= 4 * _CHUNK_ALIGNMENT and n_tokens > most else 1
    chunks = max(1, ceil_div(n_tokens, most - most % step))
    return max(1, ceil_div(ceil_div(n_tokens, chunks), step) * step)


def _padded(columns: int) -> int:
    return ceil_div(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def bytes_a_token(hidden: Tensor, columns: int, gathered: bool) -> int:
    """What a chunk holds for each token: its logits, and its hidden state if that is not read in place."""
    return (_padded(columns) + gathered * hidden.shape[1]) * hidden.dtype.itemsize


class Chunks:
    """A `part` is a slice of at most `length` of the `kept` tokens. Zeros extend the logits to `columns`."""

    def __init__(
        self, linear: Linear, kept: Maybe, length: int, columns: int, wanted: Sequence[bool] = NOTHING,
        accum_dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        hidden, weight, bias = self.linear = linear
        self.kept, self.wanted, self.accum_dtype = kept, wanted, accum_dtype
        self.matrix, self.offsets = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        self.buffer = hidden.new_empty_strided((length, columns), (_padded(columns), 1))
        self.gathered: Any = None if kept is None else hidden.new_empty((length, hidden.shape[1]))
        self.sums: list[Maybe] = []

    def _allocate(self) -> list[Maybe]:
        """Late, because the device idles until the first matmul is queued."""
        (hidden, weight, _), kept, wanted = self.linear, self.kept, self.wanted
        n_tokens, d_hidden, d_weight = len(hidden if kept is None else kept), None, None
        if wanted[0]:
            d_hidden = hidden.new_empty(hidden.shape) if kept is None else hidden.new_zeros(hidden.shape)
        if wanted[1]:  # one chunk sums nothing, so it gains nothing from a wider dtype
            dtype = self.accum_dtype if self.accum_dtype and n_tokens > len(self.buffer) else weight.dtype
            d_weight = (weight.new_empty if n_tokens else weight.new_zeros)(weight.shape, dtype=dtype)
        return [d_hidden, d_weight, weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None]

    def _rows(self, part: slice) -> tuple[Tensor, Tensor]:
        """The chunk's hidden states, and the head's own columns of its logits."""
        size = part.stop - part.start
        x = self.linear[0][part] if self.kept is None else self.gathered[:size]
        return x, self.buffer[:size, : self.matrix.shape[0]]

    def logits(self, part: slice) -> Tensor:
        x, own = self._rows(part)
        if self.kept is not None:
            torch.index_select(self.linear[0], 0, self.kept[part], out=x)
        if self.offsets is None:
            torch.mm(x, self.matrix.T, out=own)
        else:
            torch.addmm(self.offsets, x, self.matrix.T, out=own)
        if own.shape[1] < self.buffer.shape[1]:
            self.buffer[: len(x), own.shape[1] :] = 0
        return self.buffer[: len(x)]

    def carry(self, part: slice) -> None:
        """To be called once the logits have become their gradient."""
        (x, gradient), first = self._rows(part), not self.sums
        d_hidden, d_weight, d_bias = self.sums = self.sums or self._allocate()
        if d_bias is not None:
            d_bias += gradient.sum(0, dtype=torch.float32)
        if d_weight is not None:
            add_product(d_weight, gradient.T, x, overwrite=first)
        if d_hidden is None:
            return
        if self.kept is None:
            torch.mm(gradient, self.matrix, out=d_hidden[part])
        else:
            d_hidden.index_copy_(0, self.kept[part], torch.mm(gradient, self.matrix, out=x))

    def gradients(self) -> list[Maybe]:
        pairs = zip(self.sums or self._allocate(), self.linear, strict=True)
        del self.buffer, self.matrix  # before a cast allocates
        return [None if d is None or like is None else d.to(like.dtype) for d, like in pairs]
