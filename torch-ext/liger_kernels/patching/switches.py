"""What a model is patched with."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn


class Switches(NamedTuple):
    """The arguments of `patch`, and who asked for them."""

    rope: bool = True
    rms_norm: bool = True
    layer_norm: bool = True
    glu: bool = True
    relu_squared: bool = True
    cross_entropy: bool = False
    fused_linear_cross_entropy: bool = True
    fuse_layers: bool = True
    log_probs: bool = True
    skip_padding: bool | None = None
    replay: bool = False
    #: Such a model's program may read the logits in training, and `use_kernels = False` undoes the patch.
    by_use_kernels: bool = False
    hyper_connections: bool = True
    causal_conv: bool = True


def check_switches(switches: Mapping[str, object]) -> None:
    for name, value in switches.items():
        if name == "skip_padding" and not isinstance(value, bool | None):
            raise TypeError(f"skip_padding must be True, False or None, not {value!r}")
        if name != "skip_padding" and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if switches.get("cross_entropy") and switches.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy and fused_linear_cross_entropy cannot both be True")


def is_model(module: nn.Module) -> bool:
    """Whether it is a transformers model, such as a causal language model, its backbone or its vision tower."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def model_in(wrapper: nn.Module) -> nn.Module | None:
    """The outermost transformers model under whatever PEFT, DDP or a compiler has put around it."""
    return next(filter(is_model, wrapper.modules()), None)


def switches_of(model: nn.Module | None) -> Switches | None:
    """Those of a transformers model that any copy of this package has patched."""
    return getattr(model, "_liger_switches", None)
