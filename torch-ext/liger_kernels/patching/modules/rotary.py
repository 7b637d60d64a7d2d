"""Our rotation in place of a model's rotary function, for the forms that a probe recognises."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._recognize.probe import Function
from ..._recognize.rotary import ComplexFormula, RotaryFormula, SectionFormula, TableFormula
from ...ops.norm.op import norm
from ...ops.norm.reference import NormOptions
from ...ops.norm_rope.op import norm_and_rotate
from ...ops.norm_rope.reference import NormRopeInputs, NormRopeOptions
from ...ops.rope.op import liger_llama4_text_rotary_pos_emb, promoted, rotate
from ...ops.rope.reference import Pair, RopeOptions
from ..record import CALLER, open_step, ran, skipped

NORMED_ROPE = "q and k norms + rope"


class PendingNorm:
    """What a fused q_norm or k_norm returns: its input, for the rotation to normalise.

    `attention_flow.head_norms` has seen that it has no other use.
    """

    def __init__(self, x: Tensor, weight: Tensor, options: NormOptions) -> None:
        self.x, self.weight, self.options = x, weight, options
        self.shape, self.dtype = x.shape, options.out_dtype or x.dtype

    def transpose(self, first: int, second: int) -> "Tensor | PendingNorm":
        if self.x.dim() - 1 in (first, second):
            return _normed(self).transpose(first, second)
        self.x = self.x.transpose(first, second)
        self.shape = self.x.shape
        return self


Heads = Tensor | PendingNorm


def _normed(x: Heads) -> Tensor:
    return norm(x.x, x.weight, x.options) if isinstance(x, PendingNorm) else x


def _note(kernel: str, q: Heads, table: Tensor) -> None:
    if not open_step():
        return
    if table.requires_grad and torch.is_grad_enabled():
        skipped(CALLER, kernel, "a table that needs a gradient takes PyTorch's formula")
    else:
        ran(CALLER, kernel, q.x if isinstance(q, PendingNorm) else q)


def _with_tables(
    formula: TableFormula, q: Heads, k: Heads, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None
) -> Pair:
    _note("rope", q, cos)
    axis = formula.default_axis if unsqueeze_dim is None else unsqueeze_dim
    if cos.dim() == 2 and len(q.shape) == 4 and axis in (0, -2):  # some vision towers leave the batch to broadcasting
        cos, sin, axis = cos[None], sin[None], axis or 1
    cos, sin = tables = formula.tables(cos, sin)
    options = formula.options(q.dtype, k.dtype, q.shape[-1], tables, axis)
    if isinstance(q, PendingNorm) and isinstance(k, PendingNorm):
        eps, offset = q.options.eps, q.options.weight_offset
        if eps == k.options.eps and offset == k.options.weight_offset:
            _note(NORMED_ROPE, q, cos)
            inputs = NormRopeInputs(q.x, k.x, cos, sin, q.weight, k.weight)
            return norm_and_rotate(inputs, NormRopeOptions(options, eps, offset))
        skipped(CALLER, NORMED_ROPE, "the two norms differ in their eps or their weight's offset")
    return rotate(_normed(q), _normed(k), cos, sin, options)


def _with_sections(
    formula: SectionFormula, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Sequence[int]
) -> Pair:
    _note("rope", q, cos)
    if len(sections) != 3 or 2 * sum(sections) != q.shape[-1]:
        raise ValueError(f"mrope_section must be three counts that add up to half of q's size, not {sections}")
    time, height, _ = sections
    q_dtype, k_dtype = promoted(q.dtype, cos, sin), promoted(k.dtype, cos, sin)
    options = RopeOptions(q_dtype, k_dtype, formula.head_axis, q.shape[-1], time_pairs=time, height_pairs=height)
    return rotate(q, k, cos, sin, options)


def _with_complex(formula: ComplexFormula, q: Tensor, k: Tensor, frequencies: Tensor) -> Pair:
    _note("rope", q, frequencies)
    if not formula.heads_first:
        return liger_llama4_text_rotary_pos_emb(q, k, frequencies.to(q.device))
    q, k = liger_llama4_text_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), frequencies.to(q.device))
    return q.transpose(1, 2), k.transpose(1, 2)


def takes_norms(formula: RotaryFormula) -> bool:
    """Whether one kernel has this rotation together with the heads' norms."""
    return isinstance(formula, TableFormula) and not (formula.interleaved or formula.reverse)


def _ours(formula: RotaryFormula, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> Pair | None:
    """None for a call that was not probed."""
    if isinstance(formula, TableFormula):
        is_probed = len(inputs) == 4 and len(named) == ("unsqueeze_dim" in named)
        return _with_tables(formula, *inputs, **named) if is_probed else None
    if isinstance(formula, SectionFormula):
        return _with_sections(formula, *inputs) if len(inputs) == 5 and not named else None
    is_probed = len(inputs) >= 2 and len(inputs) + len(named) == 3
    return _with_complex(formula, *inputs, *named.values()) if is_probed else None


def replacement(namespace: Mapping[str, Function], name: str, formula: RotaryFormula) -> Function:
    """Ours for the calls that were probed. The rest go to whatever has that name by then."""
    plain = namespace[name]

    def rotary(*inputs: Any, **named: Any) -> Pair:
        try:
            turned = _ours(formula, inputs, named) if namespace[name] is plain else None
        except ValueError:  # shapes that only PyTorch broadcasts
            turned = None
        if turned is not None:
            return turned
        skipped(CALLER, "rope", f"{name} has been replaced, or was called in a way that we did not probe")
        return namespace[name](*[_normed(x) for x in inputs], **named)

    return rotary
