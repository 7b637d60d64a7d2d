"""The preference losses as modules and Functions. Their functions describe the arguments."""

from torch import Tensor

from ..losses.preference import (
    dpo_formula,
    liger_fused_linear_cpo,
    liger_fused_linear_dpo,
    liger_fused_linear_kto,
    liger_fused_linear_orpo,
    liger_fused_linear_simpo,
)
from ..losses.shards import Shards
from ..ops.lm_head.objective import MAX_BYTES, LossAndMetrics
from .losses import Configured

__all__ = [
    "LigerFusedLinearCPOFunction",
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearDPOFunction",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearKTOFunction",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOFunction",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOFunction",
    "LigerFusedLinearSimPOLoss",
    "liger_fused_linear_cpo",
    "liger_fused_linear_dpo",
    "liger_fused_linear_kto",
    "liger_fused_linear_orpo",
    "liger_fused_linear_simpo",
]


class LigerFusedLinearDPOLoss(Configured):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())
        dpo_formula(loss_type, beta, label_smoothing, discopop_tau)  # refuses bad options before training starts

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> LossAndMetrics:
        return liger_fused_linear_dpo(
            _input, lin_weight, target, bias, ref_input, ref_weight, ref_bias, **self._options()
        )


class LigerFusedLinearCPOLoss(Configured):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> LossAndMetrics:
        return liger_fused_linear_cpo(_input, lin_weight, target, bias, **self._options())


class LigerFusedLinearSimPOLoss(Configured):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> LossAndMetrics:
        return liger_fused_linear_simpo(_input, lin_weight, target, bias, **self._options())


class LigerFusedLinearORPOLoss(Configured):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> LossAndMetrics:
        return liger_fused_linear_orpo(_input, lin_weight, target, bias, nll_target=nll_target, **self._options())


class LigerFusedLinearKTOLoss(Configured):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        *,
        max_bytes: int = MAX_BYTES,
        shards: Shards = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> LossAndMetrics:
        return liger_fused_linear_kto(
            _input, lin_weight, target, preference_labels, bias, ref_input, ref_weight, ref_bias, kl, **self._options()
        )


class LigerFusedLinearDPOFunction:
    apply = staticmethod(liger_fused_linear_dpo)


class LigerFusedLinearCPOFunction:
    apply = staticmethod(liger_fused_linear_cpo)


class LigerFusedLinearSimPOFunction:
    apply = staticmethod(liger_fused_linear_simpo)


class LigerFusedLinearORPOFunction:
    apply = staticmethod(liger_fused_linear_orpo)


class LigerFusedLinearKTOFunction:
    apply = staticmethod(liger_fused_linear_kto)
