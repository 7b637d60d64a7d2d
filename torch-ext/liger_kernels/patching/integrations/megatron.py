"""Puts our norm, cross entropy and SwiGLU where megatron-core looks for its own, for models that are built later."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...nn.megatron import LigerMegatronCrossEntropy, LigerMegatronRMSNorm
from ...ops.glu.op import swiglu

_MARK = "__liger_patched__"  # Liger's, so that neither library wraps the other's replacement
_CORE = "megatron.core."


def _find(name: str, *paths: str) -> Any:
    """From the first of these modules that has it. The later ones are where older releases keep it."""
    cause = None
    for path in paths:
        try:
            return getattr(importlib.import_module(_CORE + path), name)
        except (ImportError, AttributeError) as error:
            cause = cause or error
    raise ImportError(
        f"apply_liger_kernel_to_megatron requires megatron-core, with {_CORE}{paths[0]}.{name}. "
        "If it is installed, that symbol path may have changed in its release."
    ) from cause


def _marked(replacement: Any, original: object) -> Any:
    setattr(replacement, _MARK, True)
    replacement.__wrapped__ = original
    return replacement


def _replace_everywhere(original: Any, make: Callable[[Any], object]) -> None:
    """Megatron's modules import these by name, so each has a binding of its own. Those yet to be imported get ours."""
    if getattr(original, _MARK, False):
        return
    replacement = _marked(make(original), original)
    for path, module in list(sys.modules.items()):
        if path.startswith("megatron.") and module is not None:
            vars(module).update({name: replacement for name, value in vars(module).items() if value is original})
            left = vars(module).get(original.__name__, replacement)
            home = getattr(left, "__module__", None) or path
            if left is not replacement and not home.startswith("megatron."):
                warnings.warn(f"{path}.{original.__name__} is another library's, and stays as it is.", stacklevel=4)


def _cross_entropy_for(original: Any) -> Callable[..., Any]:
    """A call that asks for more than a loss, or for Megatron's batch-invariant sums, stays Megatron's."""
    signature = inspect.signature(original)
    is_batch_invariant = original.__globals__.get("is_batch_invariant_mode_enabled", bool)
    default_group = original.__globals__.get("get_tensor_model_parallel_group", lambda: None)

    @functools.wraps(original)
    def cross_entropy(*arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named).arguments
        logits, target = (given.pop(name) for name in list(given)[:2])
        smoothing, group = given.pop("label_smoothing", 0.0), given.pop("tp_group", None)
        if any(given.values()) or is_batch_invariant():
            return original(*arguments, **named)
        loss = LigerMegatronCrossEntropy(label_smoothing=smoothing)
        return loss(logits, target, default_group() if group is None else group)

    return cross_entropy


def _swiglu_for(original: Any) -> type:
    class SwiGLUFunction:
        @staticmethod
        def apply(input: Tensor, *options: object) -> Tensor:
            """The options clamp the input, or store it in fp8 or on the host."""
            return original.apply(input, *options) if any(options) else swiglu(input)

    return SwiGLUFunction


def _patch_norms() -> None:
    """Transformer Engine's norms stay, since it fuses them into its linear layers."""
    provider = _find("LocalSpecProvider", "models.backends")
    choose = provider.layer_norm

    def layer_norm(self: object, rms_norm: bool = False, *arguments: Any, **named: Any) -> Any:
        return LigerMegatronRMSNorm if rms_norm else choose(self, rms_norm, *arguments, **named)

    if not getattr(choose, _MARK, False):
        provider.layer_norm = _marked(layer_norm, choose)

    of_torch = _find("WrappedTorchNorm", "ops.norm.torch_norm", "transformer.torch_norm")

    class LastNorm:
        def __new__(cls, config: Any, *arguments: Any, **named: Any) -> nn.Module:  # type: ignore[misc]
            build = LigerMegatronRMSNorm if config.normalization == "RMSNorm" else of_torch
            return build(config, *arguments, **named)

    block: Any = importlib.import_module(_CORE + "transformer.transformer_block")
    if block.LayerNormImpl is of_torch:
        block.LayerNormImpl = _marked(LastNorm, of_torch)


def _patch_cross_entropies() -> None:
    fused = _find("fused_vocab_parallel_cross_entropy", "ops.loss.fused_cross_entropy", "fusions.fused_cross_entropy")
    unfused = _find("vocab_parallel_cross_entropy", "ops.loss.cross_entropy", "tensor_parallel.cross_entropy")
    for original in (fused, unfused):
        _replace_everywhere(original, _cross_entropy_for)


def _patch_swiglu() -> None:
    _replace_everywhere(_find("SwiGLUFunction", "fusions.fused_bias_swiglu"), _swiglu_for)
    try:
        on_gpus = _find("TritonSwiGLUFunction", "fusions.fused_swiglu_triton")
    except ImportError:  # an older release
        return
    _replace_everywhere(on_gpus, _swiglu_for)


def apply_liger_kernel_to_megatron(rms_norm: bool = True, cross_entropy: bool = False, swiglu: bool = False) -> None:
    """To be called before the model and its spec are built. A second call changes nothing.

    `rms_norm` serves the local spec's norms and the block's last one, `cross_entropy` both of Megatron's own losses,
    and `swiglu` an MLP that has `bias_activation_fusion` and no bias.
    """
    if rms_norm:
        _patch_norms()
    if cross_entropy:
        _patch_cross_entropies()
    if swiglu:
        _patch_swiglu()
