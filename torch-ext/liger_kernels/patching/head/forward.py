"""The forward of a model that has our loss."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ... import saving
from ..._recognize.hooks import is_watched
from ..._recognize.loss_flow import LossFlow, loss_flow
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.scored_tokens import LOSS_KEYWORDS
from ..._runtime import in_context_parallel
from ..._runtime.private import has_hooks, submodules_of
from ...losses.labels import EarlyLabels, early_causal_labels
from ..own_code import OwnCode
from ..record import skipped
from ..stack.scoring import Scoring, scored_by, unknown_loss
from ..subclass import View, runs_swap
from ..switches import switches_of
from ..wrappers import redecorated
from .call import FUSED, METRICS, OUR_KEYWORDS, UNFUSED, Call, Keywords, say_unfused
from .find import has_causal_loss_function, why_parts_need_logits
from .lazy_logits import LazyLogits

#: One of transformers' output classes, a tuple, or whatever else a forward returns.
ModelOutput: TypeAlias = Any
_NOT_FOR_HEAD = "this call's output does not go straight to the head"
_WITH_METRICS: dict[type, type] = {}
_SAVED_AS = "output with metrics"
_NEEDS_SHIFT_LABELS = (
    "under context parallelism a token's next label may be on another rank: "
    "shift the labels before they are sharded, and pass them as shift_labels"
)


@torch.compiler.assume_constant_result
def _define_with_metrics(cls: type) -> None:
    """Real fields, because DDP, FSDP and accelerate rebuild an output from its fields."""
    if cls not in _WITH_METRICS:
        fields = [(name, Any, dataclasses.field(default=None)) for name in METRICS]

        def __reduce__(self: Any) -> tuple[object, ...]:
            return *saving.reduction(_SAVED_AS, cls, state=vars(self)), None, iter(self.items())

        namespace = {"__module__": __name__, "__reduce__": __reduce__}
        made = dataclasses.make_dataclass(f"Liger{cls.__name__}", fields, bases=(cls,), namespace=namespace)
        made.__module__ = __name__
        _WITH_METRICS.setdefault(cls, made)


def _blank_with_metrics(cls: type) -> ModelOutput:
    _define_with_metrics(cls)
    made: Any = _WITH_METRICS[cls]
    return made.__new__(made)


saving.register(_SAVED_AS, _blank_with_metrics)


def _finished(output: ModelOutput, call: Call, *, skip_logits: bool) -> ModelOutput:
    """Lazy logits never leave the forward."""

    def real(value: object) -> object:
        if not isinstance(value, LazyLogits):
            return value
        return None if skip_logits else value.computed()

    if isinstance(output, tuple):
        return (*map(real, output), *call.metrics.values())
    if not isinstance(output, dict):
        return real(output)
    cls, fields = type(output), {name: real(value) for name, value in output.items()}
    if call.metrics and cls is not dict:
        _define_with_metrics(cls)
        cls = _WITH_METRICS[cls]
    return fields | call.metrics if cls is dict else cls(**fields, **call.metrics)


class _Part(View):
    """Stands in for the head or the language model, whose attributes a forward may read too."""

    def __init__(self, module: nn.Module, function: Callable[..., object]) -> None:
        super().__init__(module, {})
        self._function = function

    def __call__(self, *inputs: object, **named: object) -> object:
        return self._function(*inputs, **named)


class _WritableView(View):
    """For a forward that keeps something on the model."""

    def __init__(self, module: nn.Module, replaced: Mapping[str, object]) -> None:
        object.__setattr__(self, "_viewed", module)
        object.__setattr__(self, "_replaced", replaced)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)


class _Backbone(_WritableView):
    """Its call is the only one that the labels describe. The forward or a method may run it, or another, for more."""

    _scoring: Scoring

    def __init__(self, backbone: Any, scoring: Scoring) -> None:
        super().__init__(backbone, {})
        vars(self)["_scoring"] = scoring

    def __call__(self, *inputs: object, **named: object) -> object:
        with scored_by(self._scoring):
            return self._viewed(*inputs, **named)


def _outside_backbone(scoring: Scoring | None) -> Scoring | None:
    return scoring and scoring._replace(why_visible=scoring.why_visible or _NOT_FOR_HEAD)


def _view(model: nn.Module, flow: LossFlow, call: Call, scoring: Scoring | None) -> View:
    part = _Part(call.head, call.lm_head)
    if flow.is_language_model:
        owner = submodules_of(model)[flow.part]
        inner = View(owner, {"lm_head": part})

        def language_model(*inputs: object, shift_labels: object = None, **named: object) -> ModelOutput:
            return type(owner).forward(inner, *inputs, **named)  # the loss is the outer model's

        part = _Part(owner, language_model)
    replaced: dict[str, object] = {flow.part: part, "loss_function": call.loss_function}
    if flow.backbone and scoring and not torch.compiler.is_compiling():
        backbone = part if flow.is_language_model else getattr(model, flow.backbone, None)
        if isinstance(backbone, nn.Module | _Part):  # a method may do anything with the output
            replaced[flow.backbone] = _Backbone(backbone, scoring)
    return (_WritableView if flow.writes else View)(model, replaced)


def _head_in(model: nn.Module, flow: LossFlow) -> nn.Module | str:
    """Or why the forward must run as it is in this call."""
    # That breaks the graph. transformers' next-token losses by hand select by a mask, which does so in any case.
    if flow.makes_loss_module and not flow.is_next_token and torch.compiler.is_compiling():
        return "torch.compile cannot give a stand-in to an nn.CrossEntropyLoss"
    if flow.calls_loss_function and not has_causal_loss_function(model):
        return "the model has a loss_function of its own"
    if reason := why_parts_need_logits(model, flow):
        return reason
    part = submodules_of(model).get(flow.part)
    if part is not None and flow.is_language_model:
        if has_hooks(part) or "forward" in part.__dict__:
            return f"{flow.part} has a hook"
        if switches_of(part) is None or not runs_swap(part):
            return f"{flow.part} or its forward has been replaced"
        part = submodules_of(part).get("lm_head")
    return "the model's head has been removed" if part is None else part


class _Parameter(NamedTuple):
    """One of a forward's, which a caller may give by position or by name."""

    name: str
    position: int

    @classmethod
    def of(cls, signature: inspect.Signature, name: str) -> "_Parameter":
        names = [each.name for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return cls(name, names.index(name) - 1 if name in names else sys.maxsize)

    def value(self, inputs: Sequence[Any], named: Keywords) -> Any:
        return inputs[self.position] if len(inputs) > self.position else named.get(self.name)


def _give_way(model: nn.Module, obstacle: str, ours: Keywords, *, kernel: str, meant_to_fuse: bool) -> None:
    if ours.get("use_token_scaling"):  # nobody else's loss knows it, so another objective would be trained
        raise ValueError(f"use_token_scaling cannot take effect: {obstacle}")
    if ours or meant_to_fuse:
        say_unfused(model, f"{obstacle}, which may ignore {', '.join(ours)}" if ours else obstacle)
    skipped(model, kernel, obstacle)


def _early_labels(labels: Tensor | None, keywords: Keywords) -> EarlyLabels | None:
    if torch.compiler.is_compiling():
        return None
    return early_causal_labels(labels, keywords.get("shift_labels"), keywords.get("ignore_index", -100))


def _why_visible(head: nn.Module, named: Keywords, *, skip_logits: bool) -> str | None:
    if not skip_logits:
        return "the logits are returned"
    if is_watched(head):
        return "lm_head has a hook"
    return "the call asks for a cache" if named.get("use_cache") else None


def _with_skip_logits(signature: inspect.Signature) -> inspect.Signature:
    skip_logits = inspect.Parameter("skip_logits", inspect.Parameter.KEYWORD_ONLY, default=None)
    return signature.replace(parameters=sorted([*signature.parameters.values(), skip_logits], key=lambda p: p.kind))


def forward_with_loss(base: ModuleClass, own: OwnCode, flow: LossFlow, *, fuse: bool, keep_logits: bool) -> Function:
    """With `keep_logits`, a call that does not ask to skip them gets its logits, deferred if the loss is fused."""
    plain, signature = base.forward, inspect.signature(base.forward)
    labels_at, kept_at = _Parameter.of(signature, "labels"), _Parameter.of(signature, "logits_to_keep")
    kernel = FUSED if fuse else UNFUSED
    our_keywords = tuple(name for name in OUR_KEYWORDS if name not in flow.keywords)
    # Any other forward gives its loss what it chooses to, and only our own options are added.
    loss_keywords = LOSS_KEYWORDS if flow.is_next_token else ()

    def on_view(_: nn.Module, *inputs: object, _liger_view: View, **named: object) -> ModelOutput:
        return own.source()(_liger_view, *inputs, **named)

    viewing = redecorated(plain, on_view)  # the decorators still get the model itself

    @torch.compiler.assume_constant_result
    def has_that_flow() -> bool:
        """A helper that gets the logits may have been replaced."""
        return loss_flow(plain) == flow

    def forward(self: nn.Module, *inputs: Any, skip_logits: bool | None = None, **named: Any) -> ModelOutput:
        ours = {name: named.pop(name) for name in our_keywords if name in named}
        keywords = {name: named[name] for name in loss_keywords if named.get(name) is not None} | ours
        labels = labels_at.value(inputs, named)
        if labels is None and "shift_labels" not in keywords:
            if skip_logits:
                missing = "neither labels nor shift_labels is" if flow.is_next_token else "labels is not"
                raise ValueError(f"skip_logits is True, but {missing} given")
            skipped(self, kernel, "the call had no labels")
            return own.method()(self, *inputs, **named)
        if flow.is_next_token and "shift_labels" not in keywords and in_context_parallel():
            raise ValueError(_NEEDS_SHIFT_LABELS)
        # Under context parallelism, Trainer passes shift_labels alone when it takes its own loss of the logits.
        keeps = keep_logits or (labels is None and in_context_parallel())
        # A compiler cannot make deferred logits, so there they are computed.
        defer = keeps and skip_logits is None and fuse and self.training and not torch.compiler.is_compiling()
        may_return_logits = not skip_logits
        if skip_logits is None:
            skip_logits = fuse and self.training and not keeps
        fusing = fuse and (skip_logits or defer)
        if fuse and not fusing:
            skipped(self, FUSED, "skip_logits is False" if self.training else "evaluation keeps the logits")

        is_as_recognized = base.forward is plain and has_that_flow()
        head = _head_in(self, flow) if is_as_recognized else "the model's forward has been replaced"
        if isinstance(head, str):
            _give_way(self, head, ours, kernel=kernel, meant_to_fuse=fusing)
            with scored_by(unknown_loss(self, labels, named)):
                return own.method()(self, *inputs, **named, **ours)

        early = _early_labels(labels, keywords) if flow.is_next_token else None
        kept = kept_at.value(inputs, named)
        if not flow.is_next_token:
            scoring = unknown_loss(self, labels, named)
            scoring = scoring and scoring._replace(why_visible=flow.why_visible)
        else:
            is_sliced = kept is not None and (not isinstance(kept, int) or kept != 0)
            why_visible = _why_visible(head, named, skip_logits=skip_logits) or flow.why_visible
            scoring = Scoring(self, None if is_sliced else early, why_visible)
        if labels is None and len(inputs) > labels_at.position:
            inputs = (*inputs[: labels_at.position], named["shift_labels"], *inputs[labels_at.position + 1 :])
        elif labels is None:  # the forward computes a loss only if it has labels
            named["labels"] = named["shift_labels"]

        call = Call(self, head, keywords, early, fuse=fusing, defer=defer)
        with scored_by(_outside_backbone(scoring)):
            output = viewing(self, *inputs, **named, _liger_view=_view(self, flow, call, scoring))
        if not call.took_loss:
            _give_way(self, "the model's forward took a loss of its own", ours, kernel=kernel, meant_to_fuse=False)
        # A forward that has made use of them returns them too, as the plain model's does.
        is_as_plain = may_return_logits and flow.why_visible is not None and (call.was_read or not call.took_loss)
        return _finished(output, call, skip_logits=skip_logits and not is_as_plain)

    vars(forward)["__signature__"] = _with_skip_logits(signature)
    return forward
