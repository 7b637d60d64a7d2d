"""The cross entropies as modules. Their functions describe the arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from .._runtime import check_choice
from ..losses.cross_entropy import (
    CrossEntropyOptions,
    CrossEntropyOutput,
    Loss,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
)
from ..losses.shards import Shards
from ..ops.lm_head.chunks import MAX_BYTES

__all__ = [
    "CrossEntropyOutput",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
]


class Configured(nn.Module):
    """Keeps the constructor's arguments as attributes, which the forward hands to the function by name."""

    def __init__(self, arguments: dict[str, Any], buffer: str = "") -> None:
        super().__init__()
        if buffer:  # follows .to(), and stays out of the state_dict
            self.register_buffer(buffer, None, persistent=False)
        self._names = [name for name in arguments if name not in ("self", "__class__")]
        for name in self._names:
            setattr(self, name, arguments[name])

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}


class _Loss(Configured):
    def __init__(self, class_weight: str, arguments: dict[str, Any]) -> None:
        super().__init__(arguments, class_weight)
        known = [name for name in self._names if name in CrossEntropyOptions._fields]
        CrossEntropyOptions(**{name: arguments[name] for name in known}).check()


class LigerCrossEntropyLoss(_Loss):
    """`liger_cross_entropy` as a module."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
        *,
        shards: Shards = None,
    ) -> None:
        super().__init__("weight", locals())
        check_choice((None, torch.float32), loss_dtype=loss_dtype)

    def forward(self, _input: Tensor, target: Tensor) -> Loss:
        return liger_cross_entropy(_input, target, **self._options())


class LigerFusedLinearCrossEntropyLoss(_Loss):
    """`liger_fused_linear_cross_entropy` as a module. As in Liger, its forward takes the weight first."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *,
        max_bytes: int = MAX_BYTES,
        skip_ignored: bool = True,
        shards: Shards = None,
    ) -> None:
        super().__init__("ce_weight", locals())

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Loss:
        return liger_fused_linear_cross_entropy(_input, lin_weight, target, bias, **self._options())
