"""Cross entropy with total variation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses.ce_tvd import fused_ce_tvd
from ..inputs import Inputs
from ..op_spec import VOCABULARY, OpSpec, wide


def _inputs(new: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The teacher is above the student and below it by turns. Where the two are level, the gradient jumps."""
    labels = new.labels().flatten()[: max(6, new.batch * new.tokens // 8)]
    student = new(len(labels), new.vocabulary)
    return student, student.detach() + new.constant(torch.arange(new.vocabulary) % 2 * 2.0), labels


def _eager(student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    distances = (wide(student).softmax(-1) - wide(teacher).softmax(-1)).abs().sum(-1) / 2
    return F.cross_entropy(wide(student), labels, reduction="none"), distances * (labels >= 0)


SPECS = [OpSpec("LigerFusedCETVDLoss", _inputs, fused_ce_tvd, _eager, sweep=VOCABULARY, benchmarks=())]
