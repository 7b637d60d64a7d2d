"""`liger_kernel.functional`: the Functions under short names. Each also takes `impl`, `mode` and `backend` as None."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from . import autograd_functions as functions
from . import divergences
from .functional import liger_layer_norm, liger_rms_norm, refuse_backends
from .rotary import Pair, liger_rotary_pos_emb
from .softmax import liger_softmax

__all__ = [
    "cross_entropy",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "fused_linear_jsd",
    "geglu",
    "jsd",
    "kl_div",
    "layer_norm",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]
Result = TypeVar("Result")


def _with_backends(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def call(*arguments: Any, impl: None = None, mode: None = None, backend: None = None, **named: Any) -> Result:
        refuse_backends(impl=impl, mode=mode, backend=backend)
        return function(*arguments, **named)

    signature, own = inspect.signature(function), inspect.signature(call, follow_wrapped=False).parameters
    parameters = [*signature.parameters.values(), own["impl"], own["mode"], own["backend"]]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call


@_with_backends
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = False,
    row_mode: bool | None = None,
) -> Tensor:
    return liger_rms_norm(x, weight, eps, offset, casting_mode)


@_with_backends
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return liger_layer_norm(x, weight, bias, eps)


@_with_backends
def fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = False,
) -> Pair:
    return functions.LigerFusedAddRMSNormFunction.apply(X, R, W, eps, offset, casting_mode)


@_with_backends
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None, unsqueeze_dim: int = 1
) -> Pair:
    return liger_rotary_pos_emb(q, k, cos, sin, position_ids, unsqueeze_dim)


@_with_backends
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> functions.Results:
    formula = weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap
    reports = return_z_loss, return_token_accuracy, return_predicted_tokens
    return functions.LigerCrossEntropyFunction.apply(input, target, *formula, *reports)


softmax = _with_backends(liger_softmax)
swiglu = _with_backends(functions.LigerSiLUMulFunction.apply)
geglu = _with_backends(functions.LigerGELUMulFunction.apply)
jsd = _with_backends(divergences.LigerJSDFunction.apply)
kl_div = _with_backends(divergences.LigerKLDivLossFunction.apply)
fused_linear_jsd = _with_backends(divergences.LigerFusedLinearJSDFunction.apply)
fused_linear_cross_entropy = _with_backends(functions.LigerFusedLinearCrossEntropyFunction.apply)
