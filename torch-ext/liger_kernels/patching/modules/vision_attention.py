"""A vision tower's attention for all its images or windows in one call, where transformers makes a call for each.

Its own code runs as if there were one sequence. The real ones travel in its `**kwargs` to the attention function.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ... import _runtime as rt
from ..._recognize.probe import Function
from ..._recognize.token_mixing import ATTENTION_FUNCTIONS
from ..._recognize.vision import BOUNDS
from ...vendor import attention as vendor
from ..record import ran_without_op, skipped
from ..stack.attention import AttentionFunctions, has_varlen_kernel, is_attention_option, kind_of
from ..wrappers import alias_for, with_aliases

JOINED = "images in one attention"
#: From this mean length on, a call for each sequence fills the card, and SDPA may have a faster kernel for it.
_LONG = 2048


class _Sequences(NamedTuple):
    lengths: list[int]
    starts: Tensor  #: from 0 to their sum, as the kernel takes them
    version: int | None  #: of the bounds when they were read


#: By the tensor of bounds, which all of a tower's blocks share.
_read: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def _sequences_in(bounds: Tensor) -> _Sequences:
    """Inference mode's tensors do not tell of a change, and no later backward may keep its `starts`."""
    is_inference = bounds.is_inference() or torch.is_inference_mode_enabled()
    version = None if is_inference else rt.private.version_of(bounds)
    known: _Sequences | None = _read.get(bounds)
    if known is None or version is None or known.version != version:
        lengths = [end - start for start, end in itertools.pairwise(rt.copy_to_host(bounds)().tolist())]
        known = _read[bounds] = _Sequences(lengths, (bounds - bounds[0]).int(), version)
    return known


def _why_one_by_one(q: Tensor, lengths: list[int], named: Mapping[str, Any]) -> str | None:
    if not has_varlen_kernel("sdpa", q.device, rt.autocast_dtype(q.device) or q.dtype):
        return "the device has no variable-length kernel for this dtype"
    has_option = any(value is not None and is_attention_option(name) for name, value in named.items())
    if has_option or named.get("attention_mask") is not None or named.get("is_causal") is not False:
        return "attention has a mask or an option that the variable-length kernel lacks"
    if min(lengths) <= 0 or sum(lengths) != q.shape[2] or len(q) != 1:
        return f"{BOUNDS} does not divide one row of tokens"
    return "the images are large enough for a call each" if q.shape[2] >= _LONG * len(lengths) else None


def _in_one_call(q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences, named: Mapping[str, Any]) -> Tensor | None:
    options = rt.AttentionOptions(named.get("scaling"), named.get("dropout", 0.0), causal=False)
    lengths, starts, _ = sequences
    if vendor.is_chosen(q.device, rt.autocast_dtype(q.device) or q.dtype):
        return vendor.varlen_attention(q, k, v, list(itertools.accumulate(lengths)), options)
    return rt.varlen_attention(q, k, v, starts.to(q.device), max(lengths), options)


def _attend(
    function: Function,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *rest: Any,
    _liger_sequences: _Sequences | None = None,
    **named: Any,
) -> Any:
    if _liger_sequences is None:
        return function(module, q, k, v, *rest, **named)
    lengths = _liger_sequences.lengths
    reason = _why_one_by_one(q, lengths, named)
    if reason is None and (output := _in_one_call(q, k, v, _liger_sequences, named)) is not None:
        ran_without_op(module, JOINED)
        return output, None
    skipped(module, JOINED, reason or "the variable-length kernel does not take these heads")
    sequences = zip(*(heads.split(lengths, dim=2) for heads in (q, k, v)), strict=True)
    return torch.cat([function(module, *heads, **named)[0] for heads in sequences], dim=1), None


def with_joined_sequences(source: Function, aliases: Mapping[str, str]) -> Function:
    """As `with_aliases`, for a forward that `attends_by_sequence`."""
    table = alias_for(f"vision_{ATTENTION_FUNCTIONS}")
    source.__globals__.setdefault(table, AttentionFunctions(source.__globals__, _attend))
    aliased = with_aliases(source, {**aliases, ATTENTION_FUNCTIONS: table})

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        bounds = named.get(BOUNDS)
        if torch.compiler.is_compiling() or not isinstance(bounds, Tensor) or not rt.may_wait(bounds.device):
            return aliased(self, *inputs, **named)
        if kind_of(self.config._attn_implementation) != "sdpa":
            skipped(self, JOINED, "its attention is not torch's SDPA")
            return aliased(self, *inputs, **named)
        sequences = _sequences_in(bounds)
        as_one = torch.tensor([0, sum(sequences.lengths)], device="cpu")
        return aliased(self, *inputs, **named | {BOUNDS: as_one}, _liger_sequences=sequences)

    return forward
