"""A call of transformers' `causal_conv1d_fn` on the kernels, for the Hub layer and the patch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._recognize.convolutions import ConvFormula, refused_keyword
from ..._recognize.probe import Function
from ...ops.causal_conv.op import causal_conv1d
from ...ops.causal_conv.reference import check

_OFFSETS = ("cu_seq_lens_q", "cu_seqlens")


def _numbered(x: Tensor, offsets: Tensor, reach: int) -> Tensor:
    """The `seq_idx` of sequences that begin at these offsets into all rows' tokens. It does not wait for the device."""
    batch, _, tokens = x.shape
    offsets = offsets.to(x.device, torch.int64)
    starts = offsets[1:-1]
    if batch == 1 and tokens <= reach:  # a cache puts zeros before fewer tokens than the taps reach
        starts = starts + (tokens - offsets[-1])
    is_start = torch.zeros(batch * tokens + 1, dtype=torch.float32, device=x.device)  # an NPU is slow to add integers
    return is_start.index_fill_(0, starts.clamp(0, batch * tokens), 1.0)[:-1].cumsum(0).int().view(batch, tokens)


def is_packed(formula: ConvFormula, named: Mapping[str, object]) -> bool:
    """Whether the keywords say where sequences begin, to the convolution and to the rest of the model."""
    return any(named.get(key) is not None for key in ("seq_idx", *_OFFSETS)) and not formula.why_not_packed(named)


def why_no_kernel(formula: ConvFormula, x: Tensor, weight: Tensor, named: Mapping[str, object]) -> str | None:
    """The model's own function is the better formula in PyTorch, but for packed sequences."""
    return None if is_packed(formula, named) else rt.why_reference(x, weight)


def convolve(
    formula: ConvFormula,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    named: Mapping[str, Any],
) -> Tensor:
    """For a call to which the formula has no obstacle."""
    seq_idx = named.get("seq_idx")
    if seq_idx is None and is_packed(formula, named):
        check(x, weight, bias)
        key = _OFFSETS[0] if named.get(_OFFSETS[0]) is not None else _OFFSETS[1]
        offsets = named[key]
        if not isinstance(offsets, Tensor) or offsets.dim() != 1 or len(offsets) < 2 or offsets.is_floating_point():
            raise ValueError(f"{key} must be a tensor with a row of two or more integers")
        seq_idx = _numbered(x, offsets, weight.shape[1] * dilation)
    return causal_conv1d(x, weight, bias, formula.kind_of(activation), seq_idx=seq_idx, dilation=dilation)


def despite(obstacle: str, plain: Function, /, *inputs: object, **named: object) -> Tensor:
    """Calls the model's function. If that refuses packed sequences, it blames a package that would not help."""
    keyword = refused_keyword(named)
    if keyword is None:
        return plain(*inputs, **named)
    try:
        return plain(*inputs, **named)
    except ValueError as error:
        raise ValueError(f"{keyword} cannot be used, since {obstacle}") from error
