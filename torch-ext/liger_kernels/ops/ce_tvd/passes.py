"""The forward and the backward of cross entropy with total variation, on the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from ..token_stats.passes import fill_stats
from ..token_stats.reference import LOG_PROB, StatsOptions, zero_stats
from .kernels import ce_tvd_backward_kernel, ce_tvd_forward_kernel


class Comparison(NamedTuple):
    """A few fp32 numbers for each token, which are all that the backward needs beside the logits."""

    student_stats: Tensor
    teacher_stats: Tensor
    distances: Tensor
    mean_signs: Tensor


@rt.planned
def _plan(student: Layout, teacher: Layout, *, is_backward: bool) -> rt.Launch:
    streamed = student.dtype.itemsize * (1 + is_backward) + teacher.dtype.itemsize
    tiles = rt.plan_tiles(rt.chip(student.device), rt.Pattern.STREAM, student.width, streamed=streamed, fp32_values=10)
    return rt.Launch(
        ce_tvd_backward_kernel if is_backward else ce_tvd_forward_kernel,
        student.device,
        tiles,
        programs=tiles.grid(student.n_rows),
        copy=rt.uneven_rows(student, teacher),
        n_rows=student.n_rows,
        x_stride=rt.row_stride(student),
        y_stride=rt.row_stride(teacher),
        WIDTH=student.width,
        COLS=tiles.cols,
        STAGES=tiles.stages,
    )


def _zeros(labels: Tensor, **_: object) -> Comparison:
    distances = torch.zeros_like(labels, dtype=torch.float32)
    return Comparison(zero_stats(labels), zero_stats(labels), distances, mean_signs=torch.zeros_like(distances))


@rt.op_pass("ce_tvd_forward", outputs=_zeros)
def forward(student: Tensor, teacher: Tensor, labels: Tensor) -> Comparison:
    labels = labels.contiguous()
    found = _zeros(labels)
    fill_stats(found.student_stats, student, labels, None, StatsOptions())
    fill_stats(found.teacher_stats, teacher, labels, None, StatsOptions())
    _plan(layout(student), layout(teacher), is_backward=False)(student, teacher, labels, *found)
    return found


@rt.op_pass("ce_tvd_backward", outputs=lambda student, **_: empty_like(student))
def backward(
    student: Tensor, teacher: Tensor, labels: Tensor, found: Comparison, ce_grad: Tensor, tvd_grad: Tensor
) -> Tensor:
    """The gradient of the student's logits."""
    grad, label_slopes = empty_like(student), found.student_stats[:, LOG_PROB].expm1()
    per_token = labels, found.student_stats, found.teacher_stats, found.mean_signs, label_slopes, ce_grad, tvd_grad
    launch = _plan(layout(student), layout(teacher), is_backward=True)
    launch(student, teacher, *[values.contiguous() for values in per_token], grad)
    return grad
