"""Why the layers of one call keep their padding, or are not replayed. None of it needs the batch's values."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._recognize.handing_on import hands_on
from ..._recognize.layer_stack import LayerStack
from ..._recognize.token_mixing import CACHES, MASK, Needs, is_for_shared_states, is_wrapper
from ..._runtime.private import submodules_of
from ..head.weight import head_owner
from ..subclass import plain_class
from ..switches import Switches
from .attention import Kind, kind_of, may_span_ranks
from .calls import LayerCall, masks_in
from .masks import MASK_TYPES, PendingMask, ReadyMask, ReadyMasks
from .replay import replayer_of, why_not_replayed
from .scoring import Scoring, modules_down_to
from .survey import Survey, described, sees_tensors, survey

#: The extra outputs that have a row for each token, and so can be padded again.
RECORDED_ROWS = ("hidden_states", "router_logits")


class Request(NamedTuple):
    """One call of a backbone."""

    backbone: Any
    stack: LayerStack
    switches: Switches
    scoring: Scoring | None
    named: Mapping[str, Any]

    def norm(self) -> nn.Module:
        return getattr(self.backbone, self.stack.norm)

    def recorded(self) -> list[str]:
        """The extra outputs that it asks for."""
        config = self.backbone.config
        flags = vars(config) | {"output_attentions": getattr(config, "output_attentions", False)}
        flags |= {name: value for name, value in self.named.items() if value is not None}
        asked = (name for name, value in flags.items() if name.startswith("output_") and _is_on(value))
        return [name.removeprefix("output_") for name in asked]


def _is_on(flag: object) -> bool:
    """Hidden states may also be asked for by their layers' numbers."""
    return isinstance(flag, (bool, list, tuple)) and bool(flag)


def _hands_on(outer: nn.Module, inner: nn.Module) -> bool:
    """For a module between the model that has the loss and its backbone. The head's owner is verified with the loss."""
    if is_wrapper(outer) or type(outer).__module__.startswith("peft.") or head_owner(outer) is outer:
        return True
    name = next(name for name, part in submodules_of(outer).items() if part is inner)
    return hands_on(plain_class(outer).forward, name)


def _ready_made(mask: object) -> object:
    return mask.ready_made() if type(mask) is PendingMask else mask


def _with_ready_masks(x: Tensor, calls: Sequence[LayerCall], config: object, kind: Kind | None) -> Sequence[LayerCall]:
    """For a backbone that is given its masks, as by a model that shows an image's tokens to each other."""
    if _ready_made(calls[0].named.get(MASK)) is None:
        return calls
    tensors: dict[int, Any] = {id(call.named.get(MASK)): _ready_made(call.named.get(MASK)) for call in calls}
    if not all(ReadyMasks.can_read(mask, x, kind) for mask in tensors.values()):
        return calls
    has_cache = any(calls[0].named.get(name) is not None for name in CACHES)
    group = ReadyMasks(list(tensors.values()), getattr(config, "sliding_window", None), has_cache=has_cache)
    masks = dict(zip(tensors, group.masks, strict=True))
    return [call._replace(named=call.named | {MASK: masks[id(call.named[MASK])]}) for call in calls]


class Obstacles:
    def __init__(self, request: Request, x: Tensor, calls: Sequence[LayerCall]) -> None:
        config = request.backbone.config
        self.request, self.x, self.kind = request, x, kind_of(config._attn_implementation)
        self.calls = _with_ready_masks(x, calls, config, self.kind)
        self.masks = masks_in(self.calls)

    @cached_property
    def _survey(self) -> Survey:
        return survey(self.request.backbone.config, self.request.norm(), self.x, self.calls, self.masks)

    @property
    def needs(self) -> Needs:
        return self._survey.needs

    def shared_states(self) -> list[object]:
        """The dicts in which the layers will leave keys and values."""
        calls = self.calls if self.needs.shares_states else ()
        return [value for call in calls for value in call.named.values() if is_for_shared_states(value)]

    def blind_tokens_see_all(self) -> bool:
        """Where a mask is added to the scores, a token that may see nothing gets the mean of its whole row."""
        is_added = (type(mask) is ReadyMask and mask.tensor.is_floating_point() for mask in self.masks)
        return self.kind == "eager" or any(is_added)

    def why_as_usual(self) -> str | None:
        if may_span_ranks():
            return "torch's attention has been replaced, and may exchange tokens between ranks"
        given = {type(call.named.get(MASK)) for call in self.calls}.difference((*MASK_TYPES, type(None)))
        if given or not self.masks or not all(mask.is_known() for mask in self.masks):
            return "a layer's mask is not transformers' causal one, made from attention_mask"
        if type(self.x) is not Tensor or self.x.dim() != 3 or not self.x.numel():
            return "the hidden states are no plain (rows, length, width) tensor"
        if all(type(mask) is ReadyMask for mask in self.masks):
            return self.why_padded()  # reading them would then be work for nothing
        rows, length, _ = self.x.shape
        mask, positions = self.masks[0].padding, self.masks[0].positions
        if any(each.padding is not mask or each.positions is not positions for each in self.masks):
            return "its masks are made from different tensors"
        if mask is not None and not _has_shape(mask, (rows, length)):
            return "attention_mask does not have the shape of the tokens"
        if positions is not None and not _has_shape(positions, (rows, length), (1, length)):
            return "position_ids does not have the shape of the tokens"
        return None if self.kind else "its attention function is not one of transformers' own"

    def _why_visible(self) -> str | None:
        scoring = self.request.scoring
        if scoring is None:
            return "the call has no labels"
        if recorded := self.request.recorded():
            return f"the call asks for the {recorded[0]}"
        between = modules_down_to(self.request.backbone, scoring.model)
        if (watched := next(filter(sees_tensors, between), None)) is not None:
            return described(watched)
        for outer, inner in pairwise(between):
            if not _hands_on(outer, inner):
                return f"{plain_class(outer).__name__} does more than hand on its backbone's output"
        return scoring.why_visible

    def why_padded(self) -> str | None:
        scoring = self.request.scoring
        if self.request.switches.skip_padding is None and (how := self._why_visible()):
            return f"{how}, so a caller can see the padding's outputs"
        if scoring is not None and (scoring.labels is None or not scoring.labels.fit(self.x.shape[:2])):
            return "the labels do not tell which positions are scored"
        return self.why_not_one_row()

    def why_not_one_row(self) -> str | None:
        request = self.request
        if request.switches.skip_padding is False:
            return "skip_padding is off"
        if recorded := request.recorded():
            returns_dict = request.named.get("return_dict", request.backbone.config.return_dict) is not False
            if not returns_dict or not set(recorded).issubset(RECORDED_ROWS):
                return f"the call asks for the {' and the '.join(recorded)}"
        if any(states is value for states in self.shared_states() for value in request.named.values()):
            return "the call brings a dict for the keys and values that the layers share"
        return self._survey.why_padded

    def why_no_replay(self) -> str | None:
        if not self.request.switches.replay:
            return "replay is off"
        if self.masks[0].has_cache or self.request.recorded():
            return "the call asks for a cache or for the layers' outputs"
        reason = why_not_replayed(self.x, self.calls) or self._survey.why_no_graph
        return reason or replayer_of(self.request.backbone).check(self._survey)


def _has_shape(tensor: object, *shapes: tuple[int, int]) -> bool:
    return type(tensor) is Tensor and tensor.shape in shapes
