"""The divergences under Liger-Kernel's names. Their functions describe the arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from ..losses.divergences import liger_fused_linear_jsd, liger_fused_linear_kl_div, liger_jsd, liger_kl_div, liger_tvd
from ..ops.linear_stats import MAX_BYTES
from .functional import refuse_backends

__all__ = [
    "LigerFusedLinearJSD", "LigerFusedLinearJSDFunction", "LigerFusedLinearKLDivFunction", "LigerFusedLinearKLDivLoss",
    "LigerJSD", "LigerJSDFunction", "LigerKLDIVLoss", "LigerKLDivLossFunction", "LigerTVDLoss", "LigerTVDLossFunction",
    "liger_fused_linear_jsd", "liger_fused_linear_kl_div", "liger_jsd", "liger_kl_div", "liger_tvd",
]  # fmt: skip


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return liger_kl_div(y_pred, y_true, True, True, self.reduction, self.log_target, self.eps)


class LigerJSD(nn.Module):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, self.beta, self.ignore_index)


class LigerTVDLoss(nn.Module):
    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        super().__init__()
        self.reduction, self.ignore_index = reduction, ignore_index

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_tvd(p, q, shift_labels, self.reduction, self.ignore_index)


class LigerFusedLinearJSD(nn.Module):
    def __init__(
        self, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None, *, max_bytes: int = MAX_BYTES,
    ) -> None:  # fmt: skip
        super().__init__()
        self.jsd_beta, self.ignore_index, self.temperature = jsd_beta, ignore_index, temperature
        self.accum_dtype, self.max_bytes = accum_dtype, max_bytes

    def forward(
        self, student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:  # fmt: skip
        return liger_fused_linear_jsd(
            student_input, student_weight, teacher_input, teacher_weight, shift_labels, self.jsd_beta,
            self.ignore_index, self.temperature, self.accum_dtype, max_bytes=self.max_bytes,
        )  # fmt: skip


class LigerFusedLinearKLDivLoss(nn.Module):
    def __init__(
        self, reduction: str = "batchmean", ignore_index: int = -100, temperature: float = 1.0, eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None, *, max_bytes: int = MAX_BYTES,
    ) -> None:  # fmt: skip
        super().__init__()
        self.reduction, self.ignore_index, self.temperature = reduction, ignore_index, temperature
        self.eps, self.accum_dtype, self.max_bytes = eps, accum_dtype, max_bytes

    def forward(
        self, student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None
    ) -> Tensor:
        options = self.reduction, self.ignore_index, self.temperature, self.eps, self.accum_dtype
        return liger_fused_linear_kl_div(
            student_input, student_weight, target, shift_labels, *options, max_bytes=self.max_bytes
        )


class LigerKLDivLossFunction:
    @staticmethod
    def apply(
        y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
    ) -> Tensor:
        return liger_kl_div(y_pred, y_true, True, True, reduction, log_target, eps)


class LigerJSDFunction:
    @staticmethod
    def apply(
        _input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100,
        jsd_impl: None = None, jsd_mode: None = None,
    ) -> Tensor:  # fmt: skip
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
        student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
        shift_labels: Tensor | None = None, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None, jsd_impl: None = None, jsd_mode: None = None,
    ) -> Tensor:  # fmt: skip
        refuse_backends(jsd_impl=jsd_impl, jsd_mode=jsd_mode)
        tensors = student_input, student_weight, teacher_input, teacher_weight, shift_labels
        return liger_fused_linear_jsd(*tensors, jsd_beta, ignore_index, temperature, accum_dtype)


class LigerFusedLinearKLDivFunction:
    apply = staticmethod(liger_fused_linear_kl_div)
