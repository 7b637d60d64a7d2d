"""A pre-norm transformer layer. Each call fuses the parts that nothing watches, and calls the others as they are."""

import inspect
from typing import Any

import torch
from torch import nn

from ..ops.norm import norm
from ..ops.sublayers import normed_linears, residual_mlp
from .attention import Projected, projections_of
from .blocks import for_compiler, mlp_of, rms_of
from .flow import Layout, layer_layout
from .swap import Forward, Left, Swap, View, redecorated


def _attend(parts: Any, layout: Layout, x: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    """The residual, and what attention adds to it."""
    attention = parts[layout.attention]
    projections = projections_of(attention)
    if projections and (rms := rms_of(parts[layout.norm], x.dtype, x.shape[-1])):
        x, *outputs = normed_linears(x, rms, projections[1])
        hidden = Projected(x.shape, dict(zip(projections[0], outputs, strict=True)))
        del outputs
    else:
        hidden = parts[layout.norm](x)
    mixed = attention(hidden, **named) if layout.keyword is None else attention(**{layout.keyword: hidden}, **named)
    mixed = mixed[0] if layout.paired else mixed
    return x, parts[layout.after_attention](mixed) if layout.after_attention else mixed


def _feed(parts: Any, layout: Layout, x: Any, mixed: Any) -> Any:
    dtype = x.dtype if x.dtype == mixed.dtype else torch.promote_types(x.dtype, mixed.dtype)
    rms = rms_of(parts[layout.mlp_norm], dtype, x.shape[-1]) if x.shape == mixed.shape else None
    if rms and (mlp := mlp_of(parts[layout.mlp])):
        if not layout.after_mlp:
            return residual_mlp(mixed, x, rms, *mlp, True)
        y, h = residual_mlp(mixed, x, rms, *mlp, False)
    elif rms:
        y, h = norm(mixed, x, None, rms[0], None, rms[1])
        y = parts[layout.mlp](y)
    else:
        h = x + mixed
        y = parts[layout.mlp](parts[layout.mlp_norm](h))
    return h + (parts[layout.after_mlp](y) if layout.after_mlp else y)


def _layer_forward(base: Any, layout: Layout) -> Forward:
    plain = base.forward
    source = inspect.unwrap(plain)
    parameters = list(inspect.signature(source).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    takes_rest, known = len(names) < len(parameters), set(names)
    compiled = [name for name in layout[:6] if name and name != layout.attention]

    def layer(self: Any, *inputs: Any, **named: Any) -> Any:
        parts = self._modules
        if torch.compiler.is_compiling():  # a compiler joins norms, activations and additions, but not across our ops
            return source(View(self, {name: for_compiler(parts[name]) for name in compiled}), *inputs, **named)
        given = dict(zip(names, inputs, strict=False)) | named
        rest = defaults | given
        if (
            len(given) < len(inputs) + len(named)
            or not rest.keys() >= known
            or not (takes_rest or rest.keys() == known)
        ):
            return source(self, *inputs, **named)  # which says what is wrong with the call
        passed = {keyword: rest[name] for keyword, name in layout.passed}
        x, *_ = map(rest.pop, names)
        x, mixed = _attend(parts, layout, x, dict(**passed, **rest) if layout.passes_rest else passed)
        return _feed(parts, layout, x, mixed)

    decorated = redecorated(plain, layer)

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        return (decorated if base.forward is plain else base.forward)(self, *inputs, **named)

    return forward


def layer_swap(module: nn.Module) -> Swap | Left | None:
    """To be asked after the module's parts have been swapped."""
    parts: Any = module._modules
    first = parts.get("input_layernorm", parts.get("norm1"))
    if first is None or isinstance(first, nn.LayerNorm):
        return None
    forward = type(module).forward
    source = inspect.unwrap(forward)
    layout = layer_layout(source)
    if layout is None or any(name and name not in parts for name in layout[:6]):
        return Left("its forward is not a known pre-norm layer")
    if redecorated(forward, source) is None:
        return Left("a decorator hides its forward")
    first, second = (rms_of(parts[name], torch.float32) for name in (layout.norm, layout.mlp_norm))
    fusions = {
        "norm + projections": first and projections_of(parts[layout.attention]),
        "residual + norm + MLP" if mlp_of(parts[layout.mlp]) else "residual + norm": second,
    }
    if not any(fusions.values()):
        return Left("its norms have hooks, or are not our RMSNorm")
    return Swap("fuse_layers", _layer_forward, (layout,), ", ".join(name for name, fused in fusions.items() if fused))
