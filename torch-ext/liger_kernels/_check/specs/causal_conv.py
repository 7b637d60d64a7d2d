"""The depthwise causal convolution, and its update."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.causal_conv.op import causal_conv1d, causal_conv1d_update
from ..inputs import MODEL, Inputs
from ..op_spec import Benchmark, OpSpec, Sweep

#: The q, k and v of a linear-attention layer of Qwen3.5.
_QWEN3_5 = MODEL.but(batch=4, tokens=2048, hidden=8192)


def _inputs(new: Inputs) -> tuple[Tensor, ...]:
    return new.rows(new.hidden).detach().transpose(1, 2).requires_grad_(), new(new.hidden, 4, scale=0.5)


def _three_sequences(x: Tensor) -> Tensor:
    batch, _, tokens = x.shape
    return (torch.arange(tokens) * 3 // (tokens + 1)).int().repeat(batch, 1).to(x.device)


def _packed_inputs(new: Inputs) -> tuple[Tensor, ...]:
    x, weight = _inputs(new)
    return x, weight, new(new.hidden), _three_sequences(x)


def _channels_first_inputs(new: Inputs) -> tuple[Tensor, ...]:
    """Its kernel tiles the tokens, so there are `hidden` of those."""
    channels = new.heads + 1
    x = new(new.batch, channels, new.hidden)
    return x, new(channels, 5, scale=0.5), new(channels), _three_sequences(x)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As transformers computes it."""
    padded = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=weight.shape[0])
    return F.silu(padded[:, :, : x.shape[2]])


def _packed(x: Tensor, weight: Tensor, bias: Tensor, seq_idx: Tensor) -> Tensor:
    width = weight.shape[1]
    windows = F.pad(x, (width - 1, 0)).unfold(2, width, 1)
    same = F.pad(seq_idx, (width - 1, 0)).unfold(1, width, 1) == seq_idx[:, :, None]
    return F.silu((windows * same[:, None] * weight[:, None]).sum(3) + bias[:, None])


def _update_inputs(new: Inputs) -> tuple[Tensor, ...]:
    tensors = new(new.batch, new.hidden, 1), new(new.batch, new.hidden, 4), new(new.hidden, 4), new(new.hidden)
    return tuple(tensor.detach() for tensor in tensors)


def _our_update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    state = state.clone(memory_format=torch.contiguous_format)
    return causal_conv1d_update(x, state, weight, bias, "silu"), state


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    state = torch.cat([state[:, :, 1:], x], dim=2)
    return _convolved(state, weight, bias)[:, :, -1:], state


SPECS = [
    OpSpec(
        "causal_conv1d",
        inputs=_inputs,
        ours=partial(causal_conv1d, activation="silu"),
        eager=_convolved,
        sweep=Sweep("hidden", (8192, 577, 5376)),
        benchmarks=(Benchmark("causal_conv1d 4 x 2048 x 8192", _QWEN3_5),),
    ),
    OpSpec(
        "causal_conv1d[packed]",
        inputs=_packed_inputs,
        ours=lambda x, weight, bias, seq_idx: causal_conv1d(x, weight, bias, "silu", seq_idx=seq_idx),
        eager=_packed,
        sweep=Sweep("hidden", (8192, 577)),
        benchmarks=(Benchmark("causal_conv1d, packed, with a bias", _QWEN3_5),),
    ),
    OpSpec(
        "causal_conv1d[channels first]",
        inputs=_channels_first_inputs,
        ours=lambda x, weight, bias, seq_idx: causal_conv1d(x, weight, bias, "silu", seq_idx=seq_idx),
        eager=_packed,
        sweep=Sweep("hidden", (2048, 5)),
        benchmarks=(),
    ),
    OpSpec(
        "causal_conv1d_update",
        inputs=_update_inputs,
        ours=_our_update,
        eager=_update,
        sweep=Sweep("hidden", (8192, 577)),
        benchmarks=(),
    ),
]
