"""The forward of a backbone: its own code, on a view whose layers and masks only note their calls."""

import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _runtime as rt
from ..._recognize.layer_stack import LayerStack, layer_stack
from ..._recognize.premises import premises_of_copy
from ..._recognize.probe import Function, ModuleClass
from ..._recognize.token_mixing import CACHES, MASK
from ..own_code import OwnCode
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, View
from ..switches import Switches
from ..wrappers import alias_for, can_redecorate, redecorated, with_aliases
from .calls import Hidden, LayerStandIn, pending_filter, pending_interlude
from .layouts import Layout
from .masks import PendingMask
from .obstacles import RECORDED_ROWS, Request
from .run import Reasons, Run, note_reasons
from .scoring import scoring_of


def _with_pending_masks(source: Function, stack: LayerStack) -> Function:
    namespace, aliases = source.__globals__, {name: alias_for(name) for name in stack.mask_makers}
    for name, alias in aliases.items():
        namespace.setdefault(alias, partial(PendingMask, namespace, name))
    return with_aliases(source, aliases)


class _LastNorm:
    """Stands for the norm after the layers, which is where all their calls have come together."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.layout: Layout | None = None
        self.shared_states: Sequence[object] = ()

    def __call__(self, pending: Hidden) -> Tensor:
        if isinstance(pending, Tensor):  # there are no layers
            return self.request.norm()(pending)
        hidden, self.layout, self.shared_states = Run(self.request, pending).through_layers()
        normed = self.request.norm()(hidden)
        return normed if self.layout is None else self.layout.spread(normed)


def _view(last_norm: _LastNorm) -> View:
    backbone, stack = last_norm.request.backbone, last_norm.request.stack
    layers = [LayerStandIn(layer, stack.n_results) for layer in getattr(backbone, stack.layers)]
    interludes = {name: partial(pending_interlude, getattr(backbone, name)) for name in stack.interludes}
    filters = {name: partial(pending_filter, getattr(backbone, name), count) for name, count in stack.filters}
    return View(backbone, {stack.layers: layers, stack.norm: last_norm, **interludes, **filters})


def _with_padded_states(output: Any, last_norm: _LastNorm) -> Any:
    """The keys and values that the layers have shared, if it holds them. A checkpoint still needs those in one row."""
    if last_norm.shared_states and last_norm.layout is not None and isinstance(output, MutableMapping):
        for name, states in list(output.items()):
            if any(states is each for each in last_norm.shared_states):
                spread = last_norm.layout.spread_heads
                output[name] = type(states)({key: tuple(map(spread, each)) for key, each in states.items()})
    return output


def _with_padded_records(output: Any, layout: Layout) -> Any:
    """The hidden states and router logits that hooks have collected from the layers."""

    def padded(rows: Tensor | None) -> Tensor | None:
        return rows if rows is None or rows is output.last_hidden_state else layout.spread_record(rows)

    for name in RECORDED_ROWS:
        if getattr(output, name, None) is not None:
            output[name] = tuple(map(padded, output[name]))
    return output


def _drops_default_cache(named: Mapping[str, object]) -> bool:
    """A graph fills none. But without one, transformers reads `position_ids` as packed rows unless there is a mask."""
    is_same_without = named.get("position_ids") is None or named.get(MASK) is not None
    return torch.is_grad_enabled() and named.get("use_cache") is None and is_same_without


def forward_with_stack(base: ModuleClass, own: OwnCode, switches: Switches) -> Function | None:
    """None for a model that is no decoder's backbone."""
    plain, source = base.forward, inspect.unwrap(base.forward)
    stack = layer_stack(source)
    if stack is None:
        return None
    _, *parameters = inspect.signature(source).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    why_never = stack if isinstance(stack, str) else None if can_redecorate(plain) else HIDDEN_BY_DECORATOR
    pending = source if isinstance(stack, str) else _with_pending_masks(own.source(), stack)

    def on_view(_: nn.Module, *, _liger_norm: _LastNorm, **named: object) -> Any:
        return _with_padded_states(pending(_view(_liger_norm), **named), _liger_norm)

    viewing = plain if why_never else redecorated(plain, on_view)

    premises = premises_of_copy(base)

    def obstacle_in(model: nn.Module, named: Mapping[str, object]) -> str | None:
        if why_never or not premises.hold_for(model):
            return why_never or OTHER_CALL
        if any(named.get(name) is not None for name in CACHES):
            return "the call continues from a cache"
        if rt.private.in_checkpoint():  # its second forward would not know of the labels, nor what the first found
            return "a checkpoint is around the backbone"
        tokens = named.get("inputs_embeds") if named.get("input_ids") is None else named["input_ids"]
        return None if isinstance(tokens, Tensor) and rt.may_wait(tokens.device) else "the host cannot read the batch"

    def forward(self: nn.Module, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return base.forward(self, *inputs, **keywords)
        scoring, is_training = scoring_of(self), self.training and torch.is_grad_enabled()
        named = dict(zip(positional, inputs, strict=False)) | keywords
        if not (scoring or is_training or switches.skip_padding) or len(named) != len(inputs) + len(keywords):
            return own.method()(self, *inputs, **keywords)
        if obstacle := obstacle_in(self, named):
            note_reasons(self, named, switches, Reasons(padded=obstacle, no_replay=obstacle))
            return own.method()(self, *inputs, **keywords)
        assert isinstance(stack, LayerStack)
        if switches.replay and _drops_default_cache(named):
            named["use_cache"] = False
        last_norm = _LastNorm(Request(self, stack, switches, scoring, named))
        output = viewing(self, **named, _liger_norm=last_norm)
        return output if last_norm.layout is None else _with_padded_records(output, last_norm.layout)

    return forward
