"""Attention for tokens in one row: by a variable-length kernel, or with the padding put back around the call."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _runtime as rt
from ..._recognize.probe import Function, module_of_code
from ..._recognize.token_mixing import ATTENTION_FUNCTIONS, MASK
from ...vendor import attention as vendor

#: "flash" is any of transformers' flash attention functions. "masked" ones are left to go by their mask.
Kind = Literal["sdpa", "flash", "eager", "masked"]
_PASSED_TO_KERNEL = ("module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal")


def _has_its_own_helpers(function: Function) -> bool:
    """Trainers replace those to exchange tokens between ranks."""
    helpers = filter(callable, map(function.__globals__.get, function.__code__.co_names))
    return all(module_of_code(helper).startswith("transformers.") for helper in helpers)


def _is_torchs_attention() -> bool:
    return rt.private.is_builtin_attention(F.scaled_dot_product_attention) and rt.why_intercepted() is None


def may_span_ranks() -> bool:
    """As under context parallelism. Other ranks then see this one's padding, and no mask here tells what is hidden."""
    return rt.has_other_ranks() and not _is_torchs_attention()


def kind_of(implementation: str) -> Kind | None:
    """None for a function of somebody's own."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function: Any = ALL_ATTENTION_FUNCTIONS.get(implementation)
    match module_of_code(function):
        case "transformers.integrations.sdpa_attention":
            return "sdpa" if _is_torchs_attention() else "masked"
        case "transformers.integrations.flash_attention":
            return "flash" if _has_its_own_helpers(function) else None
        case "transformers.integrations.flex_attention":
            return "masked"
    return "eager" if implementation == "eager" and function is None else None


@cache
def _beyond_the_kernel(sdpa: Function) -> frozenset[str]:
    """The keywords that transformers' function reads and the variable-length kernel has no place for."""
    return frozenset((*inspect.signature(sdpa).parameters, "softcap")).difference(_PASSED_TO_KERNEL)


def is_attention_option(name: str) -> bool:
    """Whether attention reads a keyword that the layers pass on, as it does a `position_bias`."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return name in _beyond_the_kernel(sdpa_attention_forward)


def has_varlen_kernel(kind: Kind | None, device: torch.device, dtype: torch.dtype) -> bool:
    if kind != "sdpa":
        return kind == "flash"
    return rt.has_varlen_attention(device, dtype) or vendor.is_chosen(device, dtype)


class Bounds(NamedTuple):
    """A `Sequences` on the device."""

    bounds: Tensor
    ends: list[int]  #: the same without their 0, on the host
    longest: int
    is_blind: Tensor | None


class Padding(NamedTuple):
    """The way back to the padded batch."""

    spread: Callable[[Tensor], Tensor]  #: from (1, heads, tokens, size) to (rows, heads, length, size)
    gather: Callable[[Tensor], Tensor]  #: from (rows, length, heads, size) to (1, tokens, heads, size)
    mask: Callable[[], object]
    position_ids: Tensor | None


class FlatMask:
    """Takes a mask's place in a layer's call. It is no record, which FSDP and accelerate would take apart and cast."""

    def __init__(self, kind: Kind, sequences: Bounds | None, window: int | None, padding: Padding | None) -> None:
        self.kind, self.sequences, self.window, self.padding = kind, sequences, window, padding

    def attend(self, function: Function, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Any:
        if self.sequences is not None:
            by_kernel = self._by_flash if self.kind == "flash" else self._by_torch
            output, is_blind = by_kernel(function, module, q, k, v, self.sequences, named), self.sequences.is_blind
            if output is not None:
                return output if is_blind is None else output.masked_fill(is_blind.to(q.device)[:, None, None], 0), None
        if self.padding is None:
            raise RuntimeError("the variable-length kernel does not take this attention")
        if "position_ids" in named:
            named["position_ids"] = self.padding.position_ids
        output, _ = function(module, *map(self.padding.spread, (q, k, v)), self.padding.mask(), **named)
        return self.padding.gather(output), None

    def _by_flash(
        self, flash: Function, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sequences: Bounds, named: Any
    ) -> Tensor:
        bounds, longest = sequences.bounds.to(q.device), sequences.longest
        lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
        output, _ = flash(module, q, k, v, None, **named | lengths)
        return output

    def _by_torch(
        self, sdpa: Function, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, sequences: Bounds, named: Any
    ) -> Tensor | None:
        if any(named[name] is not None for name in _beyond_the_kernel(sdpa).intersection(named)):
            return None
        options = rt.AttentionOptions(named.get("scaling"), named.get("dropout", 0.0), self.window)
        size, n_missing = v.shape[-1], q.shape[-1] - v.shape[-1]
        if n_missing > 0:  # as in latent attention. The kernels take one size of head
            v = F.pad(v, (0, n_missing))
        if vendor.is_chosen(q.device, rt.autocast_dtype(q.device) or q.dtype):
            output = vendor.varlen_attention(q, k, v, sequences.ends, options)
        else:
            output = rt.varlen_attention(q, k, v, sequences.bounds.to(q.device), sequences.longest, options)
        if output is None:
            return None
        return (output[..., :size] if n_missing > 0 else output).contiguous()  # as transformers' function returns it


def _attend(function: Function, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    if len(rest) == 1 and type(rest[0]) is FlatMask:
        return rest[0].attend(function, module, q, k, v, **named)
    if not rest and type(named.get(MASK)) is FlatMask:
        return named.pop(MASK).attend(function, module, q, k, v, **named)
    return function(module, q, k, v, *rest, **named)


class AttentionFunctions:
    """Stands for transformers' table of them in a patched attention's code. `attend` gets each one, then its call."""

    def __init__(self, namespace: Mapping[str, Any], attend: Function = _attend) -> None:
        self.namespace, self.attend = namespace, attend

    def get_interface(self, *inputs: object, **named: object) -> Function:
        return partial(self.attend, self.namespace[ATTENTION_FUNCTIONS].get_interface(*inputs, **named))
