"""A label's cross entropy and the total variation from a teacher, for each token."""

from torch import Tensor

from .._runtime import check_floats, check_shape, require
from ..ops.ce_tvd.op import ce_tvd
from .arguments import refuse_sharded, renamed
from .labels import PendingLabels, pending_labels


def checked_pair(student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int) -> PendingLabels:
    require(teacher_logits=teacher_logits)
    check_floats(student_logits=student_logits, teacher_logits=teacher_logits)
    refuse_sharded(student_logits=student_logits, teacher_logits=teacher_logits)
    if student_logits.dim() != 2:
        raise ValueError(f"student_logits must have shape (tokens, vocabulary), not {tuple(student_logits.shape)}")
    check_shape(student_logits.shape, teacher_logits=teacher_logits)
    return renamed(
        {"input": "student_logits"},
        pending_labels,
        target,
        student_logits,
        vocabulary=student_logits.shape[1],
        ignore_index=ignore_index,
        skip_ignored=False,
    )


def fused_ce_tvd(
    student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    """Each token's cross entropy, and half the L1 distance between the softmaxes of (tokens, vocabulary) logits.

    Both are fp32, and 0 for an ignored token. The teacher gets no gradient, and neither softmax is ever stored.
    """
    labels, wait = checked_pair(student_logits, teacher_logits, target, ignore_index)
    losses = ce_tvd(student_logits, teacher_logits, labels)
    wait()  # where the host checks the labels, the device has work meanwhile
    return losses
