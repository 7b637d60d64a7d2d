"""Cross entropy and total variation in PyTorch. A token whose int32 label is negative gets zeros."""

import torch
from torch import Tensor

from .._shared.outputs import at_least_fp32


def reference(student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    wide, live = at_least_fp32(torch.promote_types(student.dtype, teacher.dtype)), labels >= 0
    log_p, log_q = (logits.to(wide).where(live[:, None], 0).log_softmax(-1) for logits in (student, teacher))
    cross_entropy = -log_p.gather(1, labels.clamp(min=0).long()[:, None])[:, 0]
    return cross_entropy.where(live, 0), (log_p.exp() - log_q.exp()).abs().sum(-1) / 2
