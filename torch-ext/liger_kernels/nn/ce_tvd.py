"""Cross entropy with total variation, under Liger-Kernel's names. `fused_ce_tvd` describes it."""

from torch import Tensor

from ..losses.ce_tvd import fused_ce_tvd
from .losses import Configured

__all__ = ["LigerFusedCETVDFunction", "LigerFusedCETVDLoss"]


class LigerFusedCETVDLoss(Configured):
    def __init__(self, ignore_index: int = -100) -> None:
        super().__init__(locals())

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return fused_ce_tvd(student_logits, teacher_logits, target, **self._options())


class LigerFusedCETVDFunction:
    apply = staticmethod(fused_ce_tvd)
