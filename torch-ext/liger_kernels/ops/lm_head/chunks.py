"""A head's logits, a chunk of tokens at a time in one buffer, and the gradients that these carry back.

A kernel turns a chunk's logits into their own gradient in place, which two more matmuls take to the hidden states and
the weight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import add_product, ceil_div, row_alignment, wants_grad, wide_product, wide_sum
from .._shared.outputs import empty_grad

MAX_BYTES = 2**30
_CHUNK_ALIGNMENT = 128  # tokens: a matmul's tile


class Linear(NamedTuple):
    """The arguments of `F.linear`."""

    hidden: Tensor  #: (tokens, width), in the dtype of the matmuls
    weight: Tensor
    bias: Tensor | None


class LinearWanted(NamedTuple):
    """Which of them want their gradients."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False


NOTHING_WANTED = LinearWanted()


class LinearGrads(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Memory(NamedTuple):
    max_bytes: int = MAX_BYTES  #: for a chunk
    accum_dtype: torch.dtype | None = None  #: in which the chunks add up the weight's gradient; by default its own


def wanted_of(linear: Linear) -> LinearWanted:
    return LinearWanted(linear.hidden.requires_grad, linear.weight.requires_grad, wants_grad(linear.bias))


def empty_grads(linear: Linear, wanted: LinearWanted) -> LinearGrads:
    return LinearGrads(*map(empty_grad, linear, wanted))


def own_copy(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """For a backward that reads the head, which a sharded model may gather for the forward call alone."""
    return None if parameter is None else parameter.to(dtype, copy=True)


def with_own_head(linear: Linear) -> Linear:
    dtype = linear.hidden.dtype
    return Linear(linear.hidden, linear.weight.to(dtype, copy=True), own_copy(linear.bias, dtype))


def chunk_length(n_tokens: int, token_bytes: int, max_bytes: int) -> int:
    """The fewest chunks that fit, of even length. A chunk has one token at least."""
    most = max(1, max_bytes // token_bytes)
    step = _CHUNK_ALIGNMENT if most >= 4 * _CHUNK_ALIGNMENT and n_tokens > most else 1
    chunks = max(1, ceil_div(n_tokens, most - most % step))
    return max(1, ceil_div(ceil_div(n_tokens, chunks), step) * step)


def parts(n_tokens: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, n_tokens)) for start in range(0, n_tokens, length))


def _padded(columns: int, device: torch.device) -> int:
    """A GPU's matmuls and the kernels' wide loads both want each row of logits aligned."""
    return ceil_div(columns, row_alignment(device)) * row_alignment(device)


def bytes_a_token(hidden: Tensor, columns: int, *, gathered: bool, wide: bool = False) -> int:
    """What a chunk holds for each token: its logits, and its hidden state if that is not read in place."""
    itemsize = hidden.dtype.itemsize
    return _padded(columns, hidden.device) * (4 if wide else itemsize) + gathered * hidden.shape[1] * itemsize


class Chunks:
    """A `part` is a slice of at most `length` of the `kept` tokens. Zeros extend the logits to `columns`.

    `wide` logits of a 16-bit head are in fp32. Their gradient then has a buffer of its own, in the head's dtype.
    """

    def __init__(
        self,
        linear: Linear,
        length: int,
        *,
        kept: Tensor | None = None,
        columns: int | None = None,
        wanted: LinearWanted = NOTHING_WANTED,
        accum_dtype: torch.dtype | None = None,
        wide: bool = False,
    ) -> None:
        hidden, weight, bias = self.linear = linear
        columns = len(weight) if columns is None else columns
        self.kept, self.wanted, self.accum_dtype = kept, wanted, accum_dtype
        self.matrix, self.offsets = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        # The last row has its padding too, since cuBLAS reads whole aligned words.
        shape = length, _padded(columns, hidden.device)
        self.buffer = hidden.new_empty(shape, dtype=torch.float32 if wide else None)[:, :columns]
        self.gradient = hidden.new_empty(shape)[:, :columns] if wide and any(wanted) else self.buffer
        self.gathered = None if kept is None else hidden.new_empty((length, hidden.shape[1]))
        self.sums: LinearGrads | None = None

    def _allocate_sums(self) -> LinearGrads:
        """Late, because the device idles until the first matmul is queued."""
        hidden, weight = self.linear.hidden, self.linear.weight
        n_tokens, d_hidden, d_weight, d_bias = len(hidden if self.kept is None else self.kept), None, None, None
        if self.wanted.hidden:
            d_hidden = hidden.new_empty(hidden.shape) if self.kept is None else hidden.new_zeros(hidden.shape)
        if self.wanted.weight:  # one chunk sums nothing, so it gains nothing from a wider dtype
            dtype = self.accum_dtype if self.accum_dtype and n_tokens > len(self.buffer) else weight.dtype
            d_weight = (weight.new_empty if n_tokens else weight.new_zeros)(weight.shape, dtype=dtype)
        if self.wanted.bias:
            d_bias = weight.new_zeros(len(weight), dtype=torch.float32)
        return LinearGrads(d_hidden, d_weight, d_bias)

    def _hidden(self, part: slice) -> Tensor:
        return self.linear.hidden[part] if self.gathered is None else self.gathered[: part.stop - part.start]

    def logits(self, part: slice) -> Tensor:
        x, classes = self._hidden(part), len(self.matrix)
        logits = self.buffer[: len(x)]
        if self.kept is not None:
            torch.index_select(self.linear.hidden, 0, self.kept[part], out=x)
        if logits.dtype != x.dtype:
            wide_product(x, self.matrix.T, out=logits[:, :classes])
            if self.offsets is not None:
                logits[:, :classes].add_(self.offsets)
        elif self.offsets is None:
            torch.mm(x, self.matrix.T, out=logits[:, :classes])
        else:
            torch.addmm(self.offsets, x, self.matrix.T, out=logits[:, :classes])
        if classes < logits.shape[1]:
            logits[:, classes:] = 0
        return logits

    def carry_back(self, part: slice) -> None:
        """To be called once the logits' `gradient` is written, which is in their place unless they are wide."""
        x, is_first = self._hidden(part), self.sums is None
        gradient = self.gradient[: len(x), : len(self.matrix)]
        sums = self.sums = self.sums or self._allocate_sums()
        if sums.bias is not None:
            sums.bias.add_(wide_sum(gradient, 0, torch.float32))
        if sums.weight is not None:
            add_product(sums.weight, gradient.T, x, overwrite=is_first)
        if sums.hidden is None:
            return
        if self.kept is None:
            torch.mm(gradient, self.matrix, out=sums.hidden[part])
        else:
            sums.hidden.index_copy_(0, self.kept[part], torch.mm(gradient, self.matrix, out=x))

    def grads(self) -> LinearGrads:
        pairs = zip(self.sums or self._allocate_sums(), self.linear, strict=True)
        del self.buffer, self.gradient, self.matrix  # before a cast allocates
        return LinearGrads(*(None if grad is None or like is None else grad.to(like.dtype) for grad, like in pairs))
