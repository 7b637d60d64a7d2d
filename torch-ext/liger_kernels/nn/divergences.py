"""The divergences under Liger-Kernel's names. Their functions describe the arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from ..losses.divergences import liger_fused_linear_jsd, liger_fused_linear_kl_div, liger_jsd, liger_kl_div, liger_tvd
from ..ops.lm_head.chunks import MAX_BYTES
from .functional import refuse_backends
from .losses import Configured

__all__ = [
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDFunction",
    "LigerFusedLinearKLDivFunction",
    "LigerFusedLinearKLDivLoss",
    "LigerJSD",
    "LigerJSDFunction",
    "LigerKLDIVLoss",
    "LigerKLDivLossFunction",
    "LigerTVDLoss",
    "LigerTVDLossFunction",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_jsd",
    "liger_kl_div",
    "liger_tvd",
]


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return liger_kl_div(y_pred, y_true, reduction=self.reduction, log_target=self.log_target, eps=self.eps)


class LigerJSD(Configured):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__(locals())

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, **self._options())


class LigerTVDLoss(Configured):
    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__(locals())

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_tvd(p, q, shift_labels, **self._options())


class LigerFusedLinearJSD(Configured):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        return liger_fused_linear_jsd(
            student_input, student_weight, teacher_input, teacher_weight, shift_labels, **self._options()
        )


class LigerFusedLinearKLDivLoss(Configured):
    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        super().__init__(locals())

    def forward(
        self, student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None
    ) -> Tensor:
        return liger_fused_linear_kl_div(student_input, student_weight, target, shift_labels, **self._options())


class LigerKLDivLossFunction:
    @staticmethod
    def apply(
        y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
    ) -> Tensor:
        return liger_kl_div(y_pred, y_true, reduction=reduction, log_target=log_target, eps=eps)


class LigerJSDFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
        beta: float = 0.5,
        ignore_index: int = -100,
        jsd_impl: None = None,
        jsd_mode: None = None,
    ) -> Tensor:
        refuse_backends(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        return liger_jsd(_input, target, shift_labels, beta, ignore_index)


class LigerTVDLossFunction:
    @staticmethod
    def apply(
        p: Tensor, q: Tensor, shift_labels: Tensor | None = None, reduction: str = "batchmean", ignore_index: int = -100
    ) -> Tensor:
        return liger_tvd(p, q, shift_labels, reduction, ignore_index)


class LigerFusedLinearJSDFunction:
    @staticmethod
    def apply(
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        jsd_impl: None = None,
        jsd_mode: None = None,
    ) -> Tensor:
        refuse_backends(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        return liger_fused_linear_jsd(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            shift_labels,
            jsd_beta,
            ignore_index,
            temperature,
            accum_dtype,
        )


class LigerFusedLinearKLDivFunction:
    apply = staticmethod(liger_fused_linear_kl_div)
