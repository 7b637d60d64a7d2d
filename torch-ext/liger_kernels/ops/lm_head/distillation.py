"""A divergence of a head's logits from a teacher, and the labels' cross entropy beside it: the soft and the hard loss.

`upstream` has a factor for each of these.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime as rt
from .._shared.outputs import at_least_fp32
from .._shared.precomputed import with_precomputed_grads
from ..divergence.op import route_with_fixed_teacher
from ..divergence.passes import RowStats, fill_sums_of_logits
from ..divergence.reference import DivergenceOptions, terms
from ..token_stats import passes as token_stats
from ..token_stats.reference import LOG_PROB, StatsOptions
from ..token_stats.shards import WHOLE
from .chunks import (
    Chunks,
    Linear,
    LinearGrads,
    LinearWanted,
    Memory,
    bytes_a_token,
    chunk_length,
    empty_grads,
    own_copy,
    parts,
    wanted_of,
    with_own_head,
)
from .op import may_precompute_grads
from .reference import Head, for_each_chunk, logits_function, n_kept

SOFT, HARD = 0, 1


class Teacher(NamedTuple):
    """Hidden states with their head, or without a head the probabilities themselves."""

    rows: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None


class SumsAndGrads(NamedTuple):
    sums: Tensor  #: of the soft loss over the tokens, then of the hard loss if there is one
    grads: LinearGrads


class LossAndSums(NamedTuple):
    loss: Tensor
    sums: Tensor  #: without a gradient


def _needs_wide_logits(teacher: Teacher, options: DivergenceOptions) -> bool:
    """Between two heads the gradient rests on the logits' difference, which 16 bits lose as the student learns."""
    return teacher.weight is not None and options.kind != "cosine"


def _reference(head: Head, teacher: Teacher, options: DivergenceOptions, memory: Memory) -> Tensor:
    student = head.linear
    wide = at_least_fp32(torch.promote_types(student.hidden.dtype, teacher.rows.dtype))
    student_logits = logits_function(student.weight, student.bias, memory.accum_dtype)
    teacher_logits = None if teacher.weight is None else logits_function(teacher.weight, teacher.bias, None)

    def chunk(hidden: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        live = labels[:, None] >= 0
        if _needs_wide_logits(teacher, options):
            hidden, rows = hidden.to(wide), rows.to(wide)
        logits = student_logits(hidden).to(wide).where(live, 0)
        y = (rows if teacher_logits is None else teacher_logits(rows)).to(wide).where(live, 0)
        x = F.pad(logits, (0, y.shape[1] - logits.shape[1]))
        if options.kind != "cosine":
            x = (x * options.scale).log_softmax(1)
            y = y if options.kind == "kl" else (y * options.scale).log_softmax(1)
        sums = [terms(x, y, options).where(live, 0).sum()]
        if options.hard_loss:
            sums.append(F.cross_entropy(logits, labels.long(), ignore_index=-1, reduction="sum"))
        return torch.stack(sums)

    per_token = student.hidden, teacher.rows, head.labels
    token_bytes = 16 * 4 * len(student.weight)  # PyTorch holds about sixteen fp32 copies
    return torch.stack(for_each_chunk(chunk, per_token, token_bytes=token_bytes, max_bytes=memory.max_bytes)).sum(0)


def _empty_results(head: Head, options: DivergenceOptions, wanted: LinearWanted, **_: object) -> SumsAndGrads:
    sums = head.labels.new_empty(1 + options.hard_loss, dtype=torch.float32)
    return SumsAndGrads(sums, empty_grads(head.linear, wanted))


@rt.op_pass("linear_divergence", outputs=_empty_results)
def both_passes(
    head: Head,
    teacher: Teacher,
    upstream: Tensor | None,
    options: DivergenceOptions,
    memory: Memory,
    wanted: LinearWanted,
) -> SumsAndGrads:
    """The forward; with an `upstream`, the backward too."""
    hidden, kept, n_tokens = head.linear.hidden, head.kept, n_kept(head.labels, head.kept)
    classes = len(head.linear.weight)
    columns = classes if teacher.weight is None else len(teacher.weight)
    may_widen = _needs_wide_logits(teacher, options) and rt.has_wide_product(hidden.device)
    wide, wide_teacher = (may_widen and rows.dtype != torch.float32 for rows in (hidden, teacher.rows))
    token_bytes = bytes_a_token(hidden, columns, gathered=kept is not None or hidden.stride(1) != 1, wide=wide)
    if wide and any(wanted):
        token_bytes += bytes_a_token(hidden, columns, gathered=False)
    teacher_columns = 0 if teacher.weight is None else columns
    token_bytes += bytes_a_token(
        teacher.rows, teacher_columns, gathered=kept is not None or teacher.rows.stride(1) != 1, wide=wide_teacher
    )
    length = chunk_length(n_tokens, token_bytes, memory.max_bytes)

    losses = hidden.new_zeros((1 + options.hard_loss, n_tokens), dtype=torch.float32)
    student = Chunks(
        head.linear, length, kept=kept, columns=columns, wanted=wanted, accum_dtype=memory.accum_dtype, wide=wide
    )
    teacher_chunks = None
    if teacher.weight is not None:
        teacher_chunks = Chunks(
            Linear(teacher.rows, teacher.weight, teacher.bias), length, kept=kept, wide=wide_teacher
        )

    def visit(part: slice) -> None:
        tokens = part if kept is None else kept[part]
        logits, labels = student.logits(part), head.labels[tokens].contiguous()
        y = teacher.rows[tokens] if teacher_chunks is None else teacher_chunks.logits(part)
        scaled = StatsOptions(scale=options.scale)
        stats = RowStats(
            x=None if options.kind == "cosine" else token_stats.forward(logits, labels, None, scaled),
            y=None if options.kind in ("cosine", "kl") else token_stats.forward(y, labels, None, scaled),
            hard_loss=token_stats.forward(logits[:, :classes], labels, None, StatsOptions())
            if options.hard_loss
            else None,
        )
        if stats.hard_loss is not None:
            losses[HARD, part] = -stats.hard_loss[:, LOG_PROB]
        gradient = student.gradient[: len(logits)]
        fill_sums_of_logits(losses[SOFT, part], logits, y, labels, stats, upstream, gradient, options)
        student.carry_back(part)

    for part in parts(n_tokens, length):
        visit(part)
    teacher_chunks = None  # before the gradients' casts allocate
    return SumsAndGrads(losses.sum(1), student.grads())


class _State(NamedTuple):
    options: DivergenceOptions
    memory: Memory
    wanted: LinearWanted


def _unflattened(tensors: tuple[Tensor, ...]) -> tuple[Head, Teacher]:
    hidden, weight, bias, labels, kept, *teacher = tensors
    return Head(Linear(hidden, weight, bias), labels, WHOLE, kept), Teacher(*teacher)


class _LinearDivergence(torch.autograd.Function):
    """For any upstream gradient: the backward starts again from the inputs."""

    @staticmethod
    def forward(ctx: rt.Context[_State], state: _State, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.state = state
        head, teacher = _unflattened(tensors)
        return both_passes(head, teacher, None, state.options, state.memory, LinearWanted()).sums

    @staticmethod
    def backward(ctx: rt.Context[_State], upstream: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("a divergence")
        tensors, state = ctx.saved_tensors, ctx.state
        head, teacher = _unflattened(tensors)
        grads = both_passes(head, teacher, upstream, state.options, state.memory, state.wanted).grads
        return None, *grads, *[None] * (len(tensors) - len(grads))


def linear_divergence(
    head: Head, teacher: Teacher, factors: Tensor, options: DivergenceOptions, memory: Memory
) -> LossAndSums:
    """The sum of each loss over the tokens times its factor, added up."""
    head, teacher = rt.waited((head, teacher))
    student, wanted = head.linear, wanted_of(head.linear)
    route = route_with_fixed_teacher(*teacher, *student)
    if may_precompute_grads(student, route):
        with torch.no_grad():
            sums, grads = both_passes(head, teacher, factors, options, memory, wanted)
        return LossAndSums(with_precomputed_grads((sums * factors).sum(), student, grads), sums)
    if route == rt.REFERENCE:
        sums = _reference(head, teacher, options, memory)
    elif route == rt.DIRECT:
        sums = both_passes(head, teacher, None, options, memory, LinearWanted()).sums
    else:
        state = _State(options, Memory(memory.max_bytes, memory.accum_dtype or student.weight.dtype), wanted)
        dtype = teacher.rows.dtype
        own_teacher = Teacher(teacher.rows, own_copy(teacher.weight, dtype), own_copy(teacher.bias, dtype))
        sums = rt.apply(_LinearDivergence, state, *with_own_head(student), head.labels, head.kept, *own_teacher)
    return LossAndSums((sums * factors).sum(), sums.detach())
