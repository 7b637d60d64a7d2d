"""A pre-norm transformer layer. Each call fuses the parts that nothing watches, and calls the others as they are."""

import inspect
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._recognize.checkpoints import output_is_unread
from ..._recognize.layer_flow import AttentionCall, LayerParts, PreNormLayer, pre_norm_layer
from ..._recognize.probe import Function, ModuleClass
from ..._runtime import why_reference
from ..._runtime.private import submodules_of
from ...fused.gated_mlp import mlp_of_sum, residual_mlp
from ...fused.norm_qkv import norm_qkv
from ...ops.norm.op import add_norm
from ..record import open_step, ran, skipped
from ..subclass import HIDDEN_BY_DECORATOR, OTHER_CALL, Found, Left, Swap, View, fusable_facts, plain_class
from ..wrappers import can_redecorate, decorators_pass_through, redecorated
from .attention import Projected, fusable_qkv
from .mlps import MlpSwap, as_fusable_mlp, is_gated_mlp
from .norms import RmsNormSwap, fusable_norm

NORM_PROJECTIONS, RESIDUAL_NORM, RESIDUAL_NORM_MLP = "norm + projections", "residual + norm", "residual + norm + MLP"
_UNKNOWN = "its forward is not a known pre-norm layer"


def _first_norm(layer: nn.Module, names: LayerParts, x: Tensor) -> tuple[Tensor, Tensor | Projected]:
    """The residual, and attention's input."""
    parts = submodules_of(layer)
    first_norm, qkv = parts[names.norm], fusable_qkv(parts[names.attention])
    if isinstance(qkv, str):
        skipped(layer, NORM_PROJECTIONS, qkv)
        return x, first_norm(x)
    rms = fusable_norm(first_norm, x.dtype, x.shape[-1])
    if isinstance(rms, str):
        skipped(layer, NORM_PROJECTIONS, f"{names.norm} {rms}")
        return x, first_norm(x)
    if step := open_step():  # where a fusion runs, so do its parts
        why_no_norm = why_reference(x, rms.weight)
        step.note(layer, NORM_PROJECTIONS, why_no_norm or qkv.projection.why_reference())
        step.note(first_norm, "rms_norm", why_no_norm)
    residual, *outputs = norm_qkv(x, rms, qkv.projection)
    return residual, Projected(x.shape, dict(zip(qkv.names, outputs, strict=True)))


def _attend(layer: nn.Module, flow: PreNormLayer, x: Tensor, named: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The residual, and what attention adds to it."""
    names, call, parts = flow.parts, flow.call, submodules_of(layer)
    attention = parts[names.attention]
    residual, hidden = _first_norm(layer, names, x)
    result = (
        attention(hidden, **named) if call.input_keyword is None else attention(**{call.input_keyword: hidden}, **named)
    )
    attended = result[0] if call.returns_pair else result
    return residual, parts[names.after_attention](attended) if names.after_attention else attended


def _feed_forward(layer: nn.Module, names: LayerParts, residual: Tensor, attended: Tensor, *, unread: bool) -> Tensor:
    parts = submodules_of(layer)
    mlp_norm, mlp = parts[names.mlp_norm], parts[names.mlp]
    dtype = residual.dtype if residual.dtype == attended.dtype else torch.promote_types(residual.dtype, attended.dtype)
    broadcasts = residual.shape != attended.shape
    rms = "follows a sum that broadcasts" if broadcasts else fusable_norm(mlp_norm, dtype, residual.shape[-1])
    if isinstance(rms, str):
        skipped(layer, RESIDUAL_NORM_MLP if is_gated_mlp(mlp) else RESIDUAL_NORM, f"{names.mlp_norm} {rms}")
        summed = residual + attended
        output = mlp(mlp_norm(summed))
    elif isinstance(fusable := as_fusable_mlp(mlp), str):
        if is_gated_mlp(mlp):
            skipped(layer, RESIDUAL_NORM_MLP, fusable)
        ran(layer, RESIDUAL_NORM, attended, residual, rms.weight)
        ran(mlp_norm, "rms_norm", attended, residual, rms.weight)
        normed, summed = add_norm(attended, residual, rms.weight, rms.options)
        output = mlp(normed)
    else:
        if step := open_step():
            why_no_norm = why_reference(attended, residual, rms.weight)
            why_not = why_no_norm or fusable.gate_up.why_reference() or fusable.down.why_reference()
            step.note(layer, RESIDUAL_NORM_MLP, why_not)
            step.note(mlp_norm, "rms_norm", why_no_norm)
            step.note(mlp, "glu", why_not and why_reference(attended))
        if not names.after_mlp:
            return residual_mlp(attended, residual, rms, fusable, unread=unread)
        output, summed = mlp_of_sum(attended, residual, rms, fusable)
    return summed + (parts[names.after_mlp](output) if names.after_mlp else output)


class _Signature:
    """Binds a call of the layer's forward. `inspect.Signature.bind` is too slow for decoding."""

    def __init__(self, forward: Function, call: AttentionCall) -> None:
        _, *parameters = inspect.signature(forward).parameters.values()  # after self
        self.names = tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.takes_rest, self.call = len(self.names) < len(parameters), call
        self.passed_on = lru_cache(self._passed_on)

    def _passed_on(self, n_inputs: int, *keywords: str) -> dict[str, str] | None:
        """For a call of this form: the name of the value that each of attention's keywords gets."""
        given = [*self.names[:n_inputs], *keywords]
        rest = [name for name in keywords if name not in self.names]
        has_repeats = len(set(given)) < n_inputs + len(keywords)
        if has_repeats or set(self.names) - {*given, *self.defaults} or (rest and not self.takes_rest):
            return None
        passed = dict(self.call.passed)
        if not self.call.passes_rest:
            return passed
        return passed | {name: name for name in rest} if passed.keys().isdisjoint(rest) else None

    def bind(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Tensor, dict[str, Any]] | None:
        """The hidden states and attention's keywords, or None for a call that the forward would refuse."""
        passed = self.passed_on(len(inputs), *named)
        if passed is None:
            return None
        values = self.defaults | named
        for position, value in enumerate(inputs):
            values[self.names[position]] = value
        return values[self.names[0]], {keyword: values[name] for keyword, name in passed.items()}


def _for_compiler(module: nn.Module) -> Function:
    """The module's plain forward if it is our RMSNorm or gated MLP and may be fused, and else the module."""
    if isinstance(fusable_facts(module, RmsNormSwap), str) and isinstance(fusable_facts(module, MlpSwap), str):
        return module
    return partial(plain_class(module).forward, module)


@dataclass(frozen=True)
class LayerSwap(Swap[PreNormLayer]):
    saved_as = "fuse_layers"

    def recognize(self, base: ModuleClass) -> PreNormLayer | Left:
        flow = pre_norm_layer(inspect.unwrap(base.forward))
        if flow is None:
            return Left(_UNKNOWN)
        return flow if can_redecorate(base.forward) else Left(HIDDEN_BY_DECORATOR)

    def attributes(self, base: ModuleClass, flow: PreNormLayer) -> dict[str, Function]:
        plain, source = base.forward, inspect.unwrap(base.forward)
        signature = _Signature(source, flow.call)
        beside_attention = [name for name in flow.parts if name and name != flow.parts.attention]
        passes_output_on = decorators_pass_through(plain)

        def layer(self: nn.Module, *inputs: Any, **named: Any) -> Tensor:
            if torch.compiler.is_compiling():  # it joins norms, activations and additions, but not across our ops
                parts = submodules_of(self)
                view = View(self, {name: _for_compiler(parts[name]) for name in beside_attention})
                return source(view, *inputs, **named)
            bound = signature.bind(inputs, named)
            if bound is None:
                return source(self, *inputs, **named)  # which says what is wrong with the call
            x, for_attention = bound
            residual, attended = _attend(self, flow, x, for_attention)
            unread = passes_output_on and output_is_unread(self, forward)
            return _feed_forward(self, flow.parts, residual, attended, unread=unread)

        decorated = redecorated(plain, layer)

        def forward(self: nn.Module, *inputs: Any, **named: Any) -> Tensor:
            if base.forward is not plain:
                skipped(self, "fuse_layers", OTHER_CALL)
                return base.forward(self, *inputs, **named)
            return decorated(self, *inputs, **named)

        return {"forward": forward}


def find_layer(module: nn.Module) -> Found:
    """To be asked after the module's parts have been swapped."""
    parts = submodules_of(module)
    first_norm = parts.get("input_layernorm", parts.get("norm1"))
    if first_norm is None or isinstance(first_norm, nn.LayerNorm):
        return None
    flow = LayerSwap().recognize(type(module))
    if isinstance(flow, Left):
        return flow
    names, fusions = flow.parts, []
    if any(name and name not in parts for name in names):
        return Left(_UNKNOWN)

    def is_our_norm(name: str) -> bool:
        return not isinstance(fusable_norm(parts[name], torch.float32), str)

    if is_our_norm(names.norm) and not isinstance(fusable_qkv(parts[names.attention]), str):
        fusions.append(NORM_PROJECTIONS)
    if is_our_norm(names.mlp_norm):
        fusions.append(RESIDUAL_NORM if isinstance(as_fusable_mlp(parts[names.mlp]), str) else RESIDUAL_NORM_MLP)
    return LayerSwap(note=", ".join(fusions)) if fusions else Left("its norms have hooks, or are not our RMSNorm")
