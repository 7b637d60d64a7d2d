"""Points the layer hooks of `kernels` and transformers at this copy of the package."""

import inspect
from dataclasses import dataclass

from torch import nn

from . import layers, saving
from ._recognize.convolutions import written_function
from .patching.integrations.use_kernels import patch_on_use_kernels
from .patching.switches import Switches, check_switches

DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")

LAYER_OF_HOOK: dict[str, type[nn.Module]] = {
    "RMSNorm": layers.LigerRMSNorm,
    "RMSNormZeroCentered": layers.LigerRMSNormZeroCentered,
    "RMSNormGated": layers.LigerRMSNormGated,
    "rotary_pos_emb": layers.liger_rotary_pos_emb_layer,
    "causal_conv1d_fn": layers.LigerCausalConv1d,
    "causal_conv1d_update": layers.LigerCausalConv1dUpdate,
    "SwiGLUMLP": layers.LigerSwiGLUMLP,
    "GeGLUMLP": layers.LigerGEGLUMLP,
    "Linear": layers.LigerLinear,
    "ForCausalLMLoss": layers.LigerForCausalLMLossLayer,
    "SiLU": layers.LigerSiLU,
    "GeLU": layers.LigerGELU,
    "GeluTanh": layers.LigerGELUTanh,
    "NewGELU": layers.LigerGELUTanh,
    "FastGELU": layers.LigerGELUTanh,
    "QuickGELU": layers.LigerQuickGELU,
}


@dataclass(frozen=True)
class ImportedLayer:
    """A repository, in the sense of `kernels`, for a layer that is already imported. It never asks the Hub."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.load().__name__

    def load(self) -> type[nn.Module]:
        return self.layer

    def __reduce__(self) -> saving.Reduction:
        """`kernels` leaves it on each module that it has given the layer."""
        is_ours = getattr(layers, self.layer_name, None) is self.load()
        return saving.reduction("imported layer", self.layer_name if is_ours else self.load())


class _ImportedConvolution(ImportedLayer):
    """`kernels` wants the hook's own signature, which depends on the release of transformers."""

    def load(self) -> type[nn.Module]:
        return layers.LigerCausalConv1dUndilated if _convolution_lacks_dilation() else self.layer


def repository_of(hook: str) -> ImportedLayer:
    return (_ImportedConvolution if hook == "causal_conv1d_fn" else ImportedLayer)(LAYER_OF_HOOK[hook])


saving.register(
    "imported layer", lambda layer: ImportedLayer(getattr(layers, layer) if isinstance(layer, str) else layer)
)


def register_layers(*, hooks_only: bool = False, skip_padding: bool | None = None, replay: bool = False) -> None:
    """Map every hook that this package has a layer for to that layer, on every device and in every mode.

    Call it before `kernels.kernelize(...)` or `from_pretrained(..., use_kernels=True)`. It holds for the process.
    A transformers model that uses kernels also gets all that `patch` gives, unless `hooks_only` is set.
    `skip_padding` and `replay` are `patch`'s.
    """
    check_switches({"hooks_only": hooks_only, "skip_padding": skip_padding, "replay": replay})
    if hooks_only and (skip_padding or replay):
        raise ValueError(f"{'replay' if replay else 'skip_padding'} needs the patch, which hooks_only leaves out")
    try:
        from kernels import register_kernel_mapping
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("register_layers() needs the kernels package: pip install kernels") from error

    stock = _transformers_mapping()
    if stock:
        patch_on_use_kernels(
            None if hooks_only else Switches(skip_padding=skip_padding, replay=replay, by_use_kernels=True)
        )
    for hook in LAYER_OF_HOOK:
        # The narrowest capability range wins in `kernels`, so the stock table's ranges are taken over one by one.
        entry = stock.setdefault(hook, {})
        ranges = [device for device in entry if getattr(device, "type", None) in DEVICES]
        ours = dict.fromkeys([*DEVICES, *ranges], repository_of(hook))
        register_kernel_mapping({hook: ours})
        entry.update(ours)


def _convolution_lacks_dilation() -> bool:
    """Whether that of the installed transformers does. All its models have copies of one function."""
    try:
        from transformers.models.lfm2.modeling_lfm2 import causal_conv1d_fn
    except ImportError:
        return False
    return (
        callable(causal_conv1d_fn)
        and "dilation" not in inspect.signature(written_function(causal_conv1d_fn)).parameters
    )


def _transformers_mapping() -> dict[str, dict[object, object]]:
    """The table that transformers registers anew, over any other, on each load and each change of mode."""
    try:
        from transformers.integrations.hub_kernels import get_kernel_mapping_transformers
    except ImportError:  # No transformers, or one that does not accept the installed `kernels`.
        return {}
    return get_kernel_mapping_transformers()
