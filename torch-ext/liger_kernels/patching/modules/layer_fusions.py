"""What each of a layer's fusions does in a call. A part that something watches is called as it is."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..._recognize import layer_flow as flow
from ..._recognize.mlps import activation_in
from ..._recognize.probe import Function
from ..._runtime import is_dtensor, why_reference, why_reference_on_rows
from ..._runtime.private import submodules_of
from ...fused.gated_mlp import MLP, mlp_of_sum, norm_mlp, residual_mlp
from ...fused.norm_qkv import norm_qkv
from ...fused.projection import Dense, Projection
from ...ops.glu.op import glu
from ...ops.norm.op import add_norm, norm_add, norm_of_residual
from ...ops.norm.reference import Norm
from ..record import Step, open_step
from .attention import Projected, fusable_qkv
from .mlps import as_fusable_mlp
from .norms import RowNorm, fusable_norm, fusable_row_norm, switch_of

NORM_PROJECTIONS, NORM_MLP, NORM_OF_RESIDUAL = "norm + projections", "norm + MLP", "norm + residual's gradient"
RESIDUAL_NORM, RESIDUAL_NORM_MLP = "residual + norm", "residual + norm + MLP"
NORM_RESIDUAL, NORM_RESIDUAL_SCALE = "norm + residual", "norm + residual + scale"
SCALE_RESIDUAL, ACTIVATION_PRODUCT = "scale + residual", "activation + product"
_UNALIKE = "the operands are not two floating-point tensors of one shape"


def _note(layer: nn.Module, name: str, why_not: str | None) -> None:
    if step := open_step():
        _note_in(step, layer, name, why_not)


def _note_in(step: Step, layer: nn.Module, name: str, why_not: str | None) -> None:
    """A layer may have two fusions of one name. A reason stands, whichever of them gave it."""
    key = id(layer), name
    if why_not or key not in step.notes:
        step.notes[key] = why_not


def _note_with_norm(layer: nn.Module, name: str, part: nn.Module, norm: Norm | RowNorm, *rows: Tensor) -> None:
    """Where a fusion runs, so does its part."""
    if step := open_step():
        why_not = why_reference_on_rows(rows, (norm.weight,))
        _note_in(step, layer, name, why_not)
        step.note(part, switch_of(norm.options), why_not)


def _why_no_node(projection: Projection, x: Tensor) -> str | None:
    if not is_dtensor(x):
        return projection.why_reference()
    return why_reference_on_rows((x,), projection.parameters()) if isinstance(projection, Dense) else why_reference(x)


def _common_dtype(a: object, b: object) -> torch.dtype | None:
    """That of their sum, if a kernel can take them together."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape and a.dim()):
        return None
    if not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        return None
    return a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)


def _norm_for(layer: nn.Module, name: str, x: Tensor, dtype: torch.dtype | None) -> Norm | str:
    """The part as the nodes take it, for an input of x's shape and of that dtype."""
    if dtype is None:
        return _UNALIKE
    rms = fusable_norm(submodules_of(layer)[name], dtype, x.shape[-1], may_center=True)
    return f"{name} {rms}" if isinstance(rms, str) else rms


def _norm_of_residual(
    fusion: flow.NormOfResidual | flow.NormProjections, layer: nn.Module, x: Tensor, residual: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    part = submodules_of(layer)[fusion.norm]
    if residual is None:
        return None, part(x)
    found = fusable_row_norm(part, x, x.dtype) if residual is x else "gets a cast of the residual"
    if isinstance(found, str):
        _note(layer, NORM_OF_RESIDUAL, f"{fusion.norm} {found}")
        return residual, part(x)
    _note_with_norm(layer, NORM_OF_RESIDUAL, part, found, x)
    normed, residual = norm_of_residual(x, *found)
    return residual, normed


def _norm_projections(
    fusion: flow.NormProjections, layer: nn.Module, x: Tensor, residual: Tensor | None
) -> tuple[Tensor | None, Tensor | Projected]:
    parts = submodules_of(layer)
    qkv = fusable_qkv(parts[fusion.mixer])
    if isinstance(qkv, str):
        _note(layer, NORM_PROJECTIONS, qkv)
        return _norm_of_residual(fusion, layer, x, residual)
    rms = _norm_for(layer, fusion.norm, x, x.dtype)
    if isinstance(rms, str):
        _note(layer, NORM_PROJECTIONS, rms)
        return residual, parts[fusion.norm](x)
    if step := open_step():
        why_no_norm = why_reference_on_rows((x,), (rms.weight,))
        _note_in(step, layer, NORM_PROJECTIONS, why_no_norm or _why_no_node(qkv.projection, x))
        step.note(parts[fusion.norm], switch_of(rms.options), why_no_norm)
    passed_on, *outputs = norm_qkv(x, rms, qkv.projection, as_residual=residual is x)
    return passed_on if residual is x else residual, Projected(x.shape, dict(zip(qkv.names, outputs, strict=True)))


def _sum_norm(
    fusion: flow.SumNorm | flow.NormMlp, layer: nn.Module, x: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    part, dtype = submodules_of(layer)[fusion.norm], _common_dtype(x, residual)
    found = _UNALIKE if dtype is None else fusable_row_norm(part, x, dtype)
    if isinstance(found, str):
        _note(layer, RESIDUAL_NORM, found if dtype is None else f"{fusion.norm} {found}")
        summed = residual + x
        return summed, part(summed)
    _note_with_norm(layer, RESIDUAL_NORM, part, found, x, residual)
    normed, summed = add_norm(x, residual, *found)
    return summed, normed


def _norm_and_mlp(
    fusion: flow.NormMlp, layer: nn.Module, x: Tensor, residual: Tensor | None
) -> tuple[Norm, MLP] | None:
    """The two parts as the node takes them, if it can."""
    parts, name = submodules_of(layer), RESIDUAL_NORM_MLP if fusion.of_sum else NORM_MLP
    rms = _norm_for(layer, fusion.norm, x, _common_dtype(x, residual) if fusion.of_sum else x.dtype)
    if isinstance(rms, str):
        _note(layer, name, rms)
        return None
    mlp = as_fusable_mlp(parts[fusion.mlp])
    if isinstance(mlp, str):
        _note(layer, name, mlp)
        return None
    if step := open_step():
        why_no_norm = why_reference_on_rows((x, residual), (rms.weight,))
        why_not = why_no_norm or _why_no_node(mlp.gate_up, x) or _why_no_node(mlp.down, x)
        _note_in(step, layer, name, why_not)
        step.note(parts[fusion.norm], switch_of(rms.options), why_no_norm)
        step.note(parts[fusion.mlp], "glu", why_not and why_reference_on_rows((x,)))
    return rms, mlp


def _norm_mlp(
    fusion: flow.NormMlp, is_unread: Callable[[nn.Module], bool], layer: nn.Module, x: Tensor, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    if found := _norm_and_mlp(fusion, layer, x, residual):
        if fusion.gives == "s + y":
            return residual_mlp(x, residual, *found, unread=fusion.ends_layer and is_unread(layer))
        return norm_mlp(x, *found) if fusion.gives == "y" else mlp_of_sum(x, residual, *found)
    parts = submodules_of(layer)
    summed, normed = (x, parts[fusion.norm](x)) if residual is None else _sum_norm(fusion, layer, x, residual)
    y = parts[fusion.mlp](normed)
    return summed + y if fusion.gives == "s + y" else y if fusion.gives == "y" else (y, summed)


def _mlp_beside_mixer(
    fusion: flow.NormMlp, layer: nn.Module, x: Tensor, hidden: Tensor | Projected
) -> tuple[Tensor, Tensor]:
    """Where the mixer's node has kept the norm's output to itself, computing that again costs less than sharing it."""
    parts = submodules_of(layer)
    if isinstance(hidden, Tensor):
        _note(layer, NORM_MLP, f"it shares the output of {fusion.norm} with attention")
        return parts[fusion.mlp](hidden), x
    found = _norm_and_mlp(fusion, layer, x, None)
    return mlp_of_sum(x, None, *found) if found else (parts[fusion.mlp](parts[fusion.norm](x)), x)


def _is_kernels_factor(factor: object, x: Tensor) -> bool:
    return (
        isinstance(factor, Tensor)
        and factor.shape == (1,)
        and factor.device == x.device
        and not (factor.requires_grad or why_reference(factor))
    )


def _norm_sum(fusion: flow.NormSum, layer: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
    part = submodules_of(layer)[fusion.norm]
    rms = _norm_for(layer, fusion.norm, x, _common_dtype(x, residual) and x.dtype)
    if isinstance(rms, str):
        _note(layer, NORM_RESIDUAL_SCALE if fusion.factor else NORM_RESIDUAL, rms)
        total = residual + part(x)
    elif fusion.factor and _is_kernels_factor(factor := getattr(layer, fusion.factor), x):
        _note_with_norm(layer, NORM_RESIDUAL_SCALE, part, rms, x, residual)
        return norm_add(x, residual, *rms, factor)
    else:
        if fusion.factor:
            _note(layer, NORM_RESIDUAL_SCALE, f"{fusion.factor} is not one frozen number on the layer's device")
        _note_with_norm(layer, NORM_RESIDUAL, part, rms, x, residual)
        total = norm_add(x, residual, *rms)
    if fusion.factor:
        total *= getattr(layer, fusion.factor)
    return total


def _scaled_sum(fusion: flow.ScaledSum, layer: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
    factor, dtype = getattr(layer, fusion.factor), _common_dtype(x, residual)
    why_not = None
    if type(factor) not in (float, int):
        why_not = f"{fusion.factor} is no plain number"
    elif dtype is None:
        why_not = _UNALIKE
    elif dtype.itemsize < 4 and not x.is_cuda:
        why_not = f"torch may round {fusion.factor} to 16 bits on this device"
    _note(layer, SCALE_RESIDUAL, why_not)
    return residual + x * factor if why_not else torch.add(residual, x, alpha=factor)


def _gated_product(fusion: flow.GatedProduct, layer: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    activation = activation_in(layer, fusion.activation)
    if activation is None or _common_dtype(gate, up) is None:
        _note(layer, ACTIVATION_PRODUCT, _UNALIKE if activation else f"{fusion.activation} has a hook or no kernel")
        return submodules_of(layer)[fusion.activation](gate) * up
    if step := open_step():
        why_not = why_reference_on_rows((gate, up), elementwise=True)
        _note_in(step, layer, ACTIVATION_PRODUCT, why_not)
        if activation == "relu2":  # the only one that the report lists by itself
            step.note(submodules_of(layer)[fusion.activation], "relu_squared", why_not)
    return glu(gate, up, activation=activation)


def function_for(fusion: flow.Fusion, is_unread: Callable[[nn.Module], bool]) -> Function:
    """It takes the layer and the fused step's inputs. `is_unread` tells whether nobody reads the layer's output."""
    match fusion:
        case flow.NormProjections():
            return partial(_norm_projections, fusion)
        case flow.NormOfResidual():
            return partial(_norm_of_residual, fusion)
        case flow.SumNorm():
            return partial(_sum_norm, fusion)
        case flow.NormMlp():
            return partial(_norm_mlp, fusion, is_unread)
        case flow.MlpBesideMixer(norm, mlp):
            return partial(_mlp_beside_mixer, flow.NormMlp(norm, mlp, of_sum=False, gives="y, s"))
        case flow.NormSum():
            return partial(_norm_sum, fusion)
        case flow.ScaledSum():
            return partial(_scaled_sum, fusion)
        case flow.GatedProduct():
            return partial(_gated_product, fusion)


def name_now(step: flow.FusedStep, layer: nn.Module) -> str | None:
    """For `patch`'s report: what a call would fuse of this step, with the parts as they are now."""
    parts = submodules_of(layer)

    def fits_node(name: str) -> bool:
        return not isinstance(fusable_norm(parts[name], torch.float32, may_center=True), str)

    def fits_kernel(name: str) -> bool:
        return not isinstance(fusable_row_norm(parts[name], None, torch.float32), str)

    match step.fusion:
        case flow.NormProjections(norm, mixer) if fits_node(norm) and not isinstance(fusable_qkv(parts[mixer]), str):
            return NORM_PROJECTIONS
        case flow.NormProjections(norm) | flow.NormOfResidual(norm) if fits_kernel(norm) and all(step.inputs):
            return NORM_OF_RESIDUAL
        case flow.NormMlp(norm, mlp) | flow.MlpBesideMixer(norm, mlp) if fits_node(norm) and not isinstance(
            as_fusable_mlp(parts[mlp]), str
        ):
            return RESIDUAL_NORM_MLP if isinstance(step.fusion, flow.NormMlp) and step.fusion.of_sum else NORM_MLP
        case flow.SumNorm(norm) | flow.NormMlp(norm, of_sum=True) if fits_kernel(norm):
            return RESIDUAL_NORM
        case flow.NormSum(norm, factor) if fits_node(norm):
            return NORM_RESIDUAL_SCALE if factor else NORM_RESIDUAL
        case flow.ScaledSum(factor) if type(getattr(layer, factor, None)) in (float, int):
            return SCALE_RESIDUAL
        case flow.GatedProduct():
            return ACTIVATION_PRODUCT
    return None
