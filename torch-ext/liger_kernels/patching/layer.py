"""A pre-norm transformer layer. Each call fuses the parts that nothing watches, and calls the others as they are."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.norm import norm
from ..ops.sublayers import normed_linears, residual_mlp
from .attention import Projected, projections_of
from .blocks import for_compiler, is_gated_mlp, mlp_of, rms_of
from .flow import Layout, layer_layout
from .record import ran, skipped
from .swap import OTHER_CALL, Forward, Left, Swap, View, redecorated

NORM_PROJECTIONS, RESIDUAL_NORM, RESIDUAL_NORM_MLP = "norm + projections", "residual + norm", "residual + norm + MLP"


def _first_norm(layer: nn.Module, layout: Layout, x: Tensor) -> tuple[Tensor, Tensor | Projected]:
    """The residual, and attention's input."""
    parts: Any = layer._modules
    projections = projections_of(parts[layout.attention])
    if isinstance(projections, str):
        skipped(layer, NORM_PROJECTIONS, projections)
        return x, parts[layout.norm](x)
    rms = rms_of(parts[layout.norm], x.dtype, x.shape[-1])
    if isinstance(rms, str):
        skipped(layer, NORM_PROJECTIONS, f"{layout.norm} {rms}")
        return x, parts[layout.norm](x)
    names, linears = projections
    ran(layer, NORM_PROJECTIONS, x, rms[0], *linears)
    ran(parts[layout.norm], "rms_norm", x, rms[0])
    x, *outputs = normed_linears(x, rms, linears)
    return x, Projected(x.shape, dict(zip(names, outputs, strict=True)))


def _attend(layer: nn.Module, layout: Layout, x: Tensor, named: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The residual, and what attention adds to it."""
    parts: Any = layer._modules
    attention = parts[layout.attention]
    x, hidden = _first_norm(layer, layout, x)
    mixed = attention(hidden, **named) if layout.keyword is None else attention(**{layout.keyword: hidden}, **named)
    mixed = mixed[0] if layout.paired else mixed
    return x, parts[layout.after_attention](mixed) if layout.after_attention else mixed


def _feed(layer: nn.Module, layout: Layout, x: Tensor, mixed: Tensor) -> Tensor:
    parts: Any = layer._modules
    mlp_norm, mlp = parts[layout.mlp_norm], parts[layout.mlp]
    dtype = x.dtype if x.dtype == mixed.dtype else torch.promote_types(x.dtype, mixed.dtype)
    rms = rms_of(mlp_norm, dtype, x.shape[-1]) if x.shape == mixed.shape else "follows a sum that broadcasts"
    if isinstance(rms, str):
        skipped(layer, RESIDUAL_NORM_MLP if is_gated_mlp(mlp) else RESIDUAL_NORM, f"{layout.mlp_norm} {rms}")
        h = x + mixed
        y = mlp(mlp_norm(h))
    elif isinstance(fusable := mlp_of(mlp), str):
        if is_gated_mlp(mlp):
            skipped(layer, RESIDUAL_NORM_MLP, fusable)
        ran(layer, RESIDUAL_NORM, mixed, x, rms[0])
        ran(mlp_norm, "rms_norm", mixed, x, rms[0])
        y, h = norm(mixed, x, None, rms[0], None, rms[1])
        y = mlp(y)
    else:
        linears, activation = fusable
        ran(layer, RESIDUAL_NORM_MLP, mixed, x, rms[0], *linears)
        ran(mlp_norm, "rms_norm", mixed, x, rms[0])
        ran(mlp, "glu", mixed)
        if not layout.after_mlp:
            return residual_mlp(mixed, x, rms, linears, activation, add=True)
        y, h = residual_mlp(mixed, x, rms, linears, activation, add=False)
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
        x, mixed = _attend(self, layout, x, dict(**passed, **rest) if layout.passes_rest else passed)
        return _feed(self, layout, x, mixed)

    decorated = redecorated(plain, layer)

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if base.forward is not plain:
            skipped(self, "fuse_layers", OTHER_CALL)
            return base.forward(self, *inputs, **named)
        return decorated(self, *inputs, **named)

    return forward


def layer_swap(module: nn.Module) -> Swap | Left | None:
    """To be asked after the module's parts have been swapped."""
    parts: Any = module._modules
    first_norm = parts.get("input_layernorm", parts.get("norm1"))
    if first_norm is None or isinstance(first_norm, nn.LayerNorm):
        return None
    forward = type(module).forward
    source = inspect.unwrap(forward)
    layout = layer_layout(source)
    if layout is None or any(name and name not in parts for name in layout[:6]):
        return Left("its forward is not a known pre-norm layer")
    if redecorated(forward, source) is None:
        return Left("a decorator hides its forward")
    first, second = (rms_of(parts[name], torch.float32) for name in (layout.norm, layout.mlp_norm))
    fusions = []
    if not isinstance(first, str) and not isinstance(projections_of(parts[layout.attention]), str):
        fusions.append(NORM_PROJECTIONS)
    if not isinstance(second, str):
        fusions.append(RESIDUAL_NORM if isinstance(mlp_of(parts[layout.mlp]), str) else RESIDUAL_NORM_MLP)
    if not fusions:
        return Left("its norms have hooks, or are not our RMSNorm")
    return Swap("fuse_layers", _layer_forward, (layout,), ", ".join(fusions))
