"""The masks in the layers' calls: those whose making is put off, and those that a backbone was given ready-made."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._recognize.probe import Function, module_of_code
from ..._recognize.token_mixing import CACHES, MASK
from .attention import Kind

_MASKING = "transformers.masking_utils"
_CAUSAL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_CHUNKED, _RECURRENT = "create_chunked_causal_mask", "create_recurrent_attention_mask"
_PLAIN_ARGUMENTS = frozenset(("config", "inputs_embeds", MASK, "position_ids", *CACHES))


@cache
def _name_in_transformers(maker: Function) -> str | None:
    """None if another tool has replaced or wrapped it."""
    homes = [module_of_code(maker) if inspect.isfunction(maker) else ""]
    while hasattr(maker, "__wrapped__"):
        maker = maker.__wrapped__
        homes.append(module_of_code(maker))
    return maker.__name__ if homes[-1] == _MASKING and all(home.startswith("transformers.") for home in homes) else None


@cache
def _can_skip_its_check(maker: Function) -> bool:
    return "allow_is_causal_skip" in inspect.signature(maker).parameters


class PendingMask:
    """A call of one of the functions that make a mask."""

    def __init__(self, namespace: Mapping[str, Function], name: str, /, *inputs: object, **named: Any) -> None:
        self.maker, self.inputs, self.named = namespace[name], inputs, named
        self.name = _name_in_transformers(self.maker)
        self.is_for_mixers = self.name == _RECURRENT
        self.padding: Any = named.get(MASK)
        self.positions: Any = named.get("position_ids")
        self.has_cache = any(named.get(each) is not None for each in CACHES)

    def is_known(self) -> bool:
        """Whether it hides the padding, and shows a token no later one."""
        others = [value for name, value in self.named.items() if name not in _PLAIN_ARGUMENTS]
        if self.inputs or any(value is not None for value in others):
            return False
        if self.is_for_mixers:  # for rows of one token, there is none
            return self.named["inputs_embeds"].shape[1] > 1
        return self.name in (_CAUSAL, _SLIDING, _CHUNKED) and bool(getattr(self.named["config"], "is_causal", True))

    def is_plain(self, length: int) -> bool:
        """For rows of this length: whether a token sees all real ones before it, or those within its `window`."""
        return self.name != _CHUNKED or (self.named["config"].attention_chunk_size or 0) >= length

    def window(self) -> int | None:
        """For a plain mask: how many tokens one sees, itself included."""
        return self.named["config"].sliding_window if self.name == _SLIDING else None

    def made(self) -> object:
        return self.maker(*self.inputs, **self.named)

    def ready_made(self) -> object:
        """What transformers would hand on as it is, or else None."""
        is_ready = type(self.padding) is Tensor and self.padding.dim() == 4 and not self.is_for_mixers
        return self.made() if is_ready and self.is_known() else None

    def made_for_whole_rows(self) -> object:
        """For a known mask without padding or packing. transformers would wait for the device to find that out."""
        return self.maker(**self.named | {MASK: None, "position_ids": None})

    def made_for_padding(self) -> object:
        """For a known mask that has padding or packing, again without that wait.

        It may be asked for after a layer has filled the cache, which was empty.
        """
        if self.is_for_mixers:
            return None if self.padding is None else self.padding.contiguous()
        changes: dict[str, object] = dict.fromkeys(self.named.keys() & set(CACHES))
        if _can_skip_its_check(self.maker):
            changes["allow_is_causal_skip"] = False
        return self.maker(**self.named | changes)


def _sees(mask: Tensor) -> Tensor:
    """By row, query and key."""
    return mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] > torch.finfo(mask.dtype).min


class ReadyMask:
    """A (rows, 1, length, length) mask that the backbone was given. What it shows is worked out on the device."""

    is_for_mixers = False
    positions = None

    def __init__(self, tensor: Tensor, group: "ReadyMasks") -> None:
        self.tensor, self.group, self.has_cache = tensor, group, group.has_cache
        self._wait_for_match: Callable[[], Tensor] | None = None

    @property
    def padding(self) -> Tensor:
        return self.group.padding

    def compare_with_plain_ones(self) -> None:
        """Starts to find out whether it is the causal mask, with one of the group's windows."""
        if self.tensor.dtype == torch.bool:  # one of floats may hold a bias too
            sees = _sees(self.tensor)
            causal = sees.diagonal(dim1=1, dim2=2)[:, None].expand_as(sees).tril()
            plain = (causal if window is None else causal.triu(1 - window) for window in self.group.windows)
            self._wait_for_match = rt.copy_to_host(torch.stack([(sees == each).all() for each in plain]))

    @cached_property
    def _windows(self) -> list[int | None]:
        matches = [] if self._wait_for_match is None else self._wait_for_match().tolist()
        return [window for window, is_match in zip(self.group.windows, matches, strict=False) if is_match]

    def is_known(self) -> bool:
        return True

    def is_plain(self, length: int) -> bool:
        return bool(self._windows)

    def window(self) -> int | None:
        return self._windows[0] if self._windows else None

    def made(self) -> Tensor:
        return self.tensor

    made_for_whole_rows = made_for_padding = made


class ReadyMasks:
    """Those of one call."""

    def __init__(self, tensors: Sequence[Tensor], window: object, *, has_cache: bool) -> None:
        self.windows = (None, window) if isinstance(window, int) else (None,)
        self.has_cache = has_cache
        self.masks = [ReadyMask(tensor, self) for tensor in tensors]

    @staticmethod
    def can_read(mask: object, x: Tensor, kind: Kind | None) -> bool:
        """Eager attention adds its mask, so one of booleans would hide nothing."""
        if type(mask) is not Tensor or mask.requires_grad:
            return False
        hides = kind in ("sdpa", "eager") if mask.is_floating_point() else kind == "sdpa" and mask.dtype == torch.bool
        return hides and x.dim() == 3 and mask.shape == (x.shape[0], 1, x.shape[1], x.shape[1])

    @cached_property
    def padding(self) -> Tensor:
        """1 for a token that sees itself in every mask, 0 for one that no token sees in any, and else in between."""
        votes = []
        for mask in self.masks:
            sees = _sees(mask.tensor)
            votes += [sees.diagonal(dim1=1, dim2=2), sees.any(1)]
            mask.compare_with_plain_ones()
        votes_for = torch.stack(votes)
        return (votes_for.any(0).float() + votes_for.all(0)) / 2


Mask = PendingMask | ReadyMask
#: For `type(value) in MASK_TYPES`, which is asked of every argument of every layer.
MASK_TYPES = (PendingMask, ReadyMask)
