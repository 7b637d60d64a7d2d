"""The distillation losses of Liger-Kernel's `chunked_loss`. `distillation_loss` describes the arguments.

Two of these names mean something else in divergences.py, as they do in Liger.
"""

from functools import partial

from torch import Tensor

from ..losses.divergences import distillation_loss
from ..ops.lm_head.chunks import MAX_BYTES
from .losses import Configured

__all__ = [
    "LigerFusedLinearCosineSimilarityFunction",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearJSDFunction",
    "LigerFusedLinearJSDLoss",
    "liger_fused_linear_cosine",
    "liger_fused_linear_jsd",
]

liger_fused_linear_jsd = partial(distillation_loss, False)
liger_fused_linear_cosine = partial(distillation_loss, True)


class _Distillation(Configured):
    _cosine: bool

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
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
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        return distillation_loss(
            self._cosine,
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            true_labels,
            student_bias,
            teacher_bias,
            **self._options(),
        )


class LigerFusedLinearJSDLoss(_Distillation):
    _cosine = False


class LigerFusedLinearCosineSimilarityLoss(_Distillation):
    _cosine = True


class LigerFusedLinearJSDFunction:
    apply = staticmethod(liger_fused_linear_jsd)


class LigerFusedLinearCosineSimilarityFunction:
    apply = staticmethod(liger_fused_linear_cosine)
