"""Our rotation in place of a model's rotary function, for the forms that a probe recognises."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._recognize.premises import Premises
from ..._recognize.probe import Function
from ..._recognize.rotary import ComplexFormula, OneTensorFormula, RotaryFormula, SectionFormula, TableFormula
from ...ops.norm_rope.op import norm_and_rotate, norm_and_rotate_one
from ...ops.norm_rope.reference import NormRopeInputs, NormRopeOptions
from ...ops.rope.op import liger_llama4_text_rotary_pos_emb, promoted, rotate, rotate_one
from ...ops.rope.reference import Pair, RopeOptions
from ..record import CALLER, open_step, ran, skipped
from .pending import Pending, PendingNorm, Piece, TurnedTail, settled

NORMED_ROPE = "q and k norms + rope"
Heads = Tensor | PendingNorm


class _Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor | None
    options: RopeOptions


def _heads(x: Tensor | Pending) -> Heads:
    """A norm is the only pending value that a rotation computes."""
    return x if isinstance(x, PendingNorm) and x.value is None else settled(x)


def _note_rotation(q: Heads, table: Tensor) -> None:
    if not open_step():
        return
    if table.requires_grad and torch.is_grad_enabled():
        skipped(CALLER, "rope", "a table that needs a gradient takes PyTorch's formula")
    else:
        ran(CALLER, "rope", q.x if isinstance(q, PendingNorm) else q)


def _note_norms() -> None:
    """They are in the kernel if the rotation is."""
    if step := open_step():
        step.note(CALLER, NORMED_ROPE, step.notes[step.caller, "rope"])


def _by_tables(
    formula: TableFormula, q: Heads, k: Heads, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None
) -> tuple[Tensor, Tensor, RopeOptions]:
    _note_rotation(q, cos)
    axis = formula.default_axis if unsqueeze_dim is None else unsqueeze_dim
    if cos.dim() == 2 and len(q.shape) == 4 and axis in (0, -2):  # some vision towers leave the batch to broadcasting
        cos, sin, axis = cos[None], sin[None], axis or 1
    cos, sin = tables = formula.tables(cos, sin)
    return cos, sin, formula.options(q.dtype, k.dtype, q.shape[-1], tables, axis)


def _with_tables(
    formula: TableFormula, q: Heads, k: Heads, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None
) -> Pair:
    q, k = _heads(q), _heads(k)
    cos, sin, options = _by_tables(formula, q, k, cos, sin, unsqueeze_dim)
    if isinstance(q, PendingNorm) and isinstance(k, PendingNorm):
        eps, offset = q.rms.options.eps, q.rms.options.weight_offset
        if eps == k.rms.options.eps and offset == k.rms.options.weight_offset:
            _note_norms()
            inputs = NormRopeInputs(q.x, k.x, cos, sin, q.rms.weight, k.rms.weight)
            return norm_and_rotate(inputs, NormRopeOptions(options, eps, offset))
        skipped(CALLER, NORMED_ROPE, "the two norms differ in their eps or their weight's offset")
    return rotate(settled(q), settled(k), cos, sin, options)


def _one_tensor(formula: TableFormula, x: Heads, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None) -> Tensor:
    x = _heads(x)
    cos, sin, options = _by_tables(formula, x, x, cos, sin, unsqueeze_dim)
    if isinstance(x, PendingNorm):
        _note_norms()
        return norm_and_rotate_one(x.x, x.rms, cos, sin, options)
    return rotate_one(x, cos, sin, options)


def _with_sections(
    formula: SectionFormula, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Sequence[int]
) -> Pair:
    _note_rotation(q, cos)
    if len(sections) != 3 or 2 * sum(sections) != q.shape[-1]:
        raise ValueError(f"mrope_section must be three counts that add up to half of q's size, not {sections}")
    time, height, _ = sections
    q_dtype, k_dtype = promoted(q.dtype, cos, sin), promoted(k.dtype, cos, sin)
    options = RopeOptions(q_dtype, k_dtype, formula.head_axis, q.shape[-1], time_pairs=time, height_pairs=height)
    return rotate(q, k, cos, sin, options)


def _with_complex(formula: ComplexFormula, q: Tensor, k: Tensor, frequencies: Tensor) -> Pair:
    _note_rotation(q, frequencies)
    if not formula.heads_first:
        return liger_llama4_text_rotary_pos_emb(q, k, frequencies.to(q.device))
    q, k = liger_llama4_text_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), frequencies.to(q.device))
    return q.transpose(1, 2), k.transpose(1, 2)


def takes_norms(formula: RotaryFormula) -> bool:
    """Whether one kernel has this rotation together with the heads' norms."""
    rotation = formula.rotation if isinstance(formula, OneTensorFormula) else formula
    return isinstance(rotation, TableFormula) and not (rotation.regroups or rotation.reverse)


def _is_probed_for_tables(inputs: tuple[Any, ...], named: Mapping[str, Any]) -> bool:
    return len(inputs) == 4 and inputs[1] is not None and len(named) == ("unsqueeze_dim" in named)


def _ours(formula: RotaryFormula, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> Pair | Tensor | None:
    """None for a call that was not probed."""
    if isinstance(formula, TableFormula):
        return _with_tables(formula, *inputs, **named) if _is_probed_for_tables(inputs, named) else None
    if isinstance(formula, OneTensorFormula):
        by_name = formula.parameters[len(inputs) :]
        if len(inputs) > 3 or set(named) - {"unsqueeze_dim"} != set(by_name):
            return None
        x, cos, sin = *inputs, *[named[name] for name in by_name]
        return _one_tensor(formula.rotation, x, cos, sin, named.get("unsqueeze_dim"))
    if len(inputs) < 2 or inputs[1] is None:
        return None
    if isinstance(formula, SectionFormula):
        return _with_sections(formula, *inputs) if len(inputs) == 5 and not named else None
    return _with_complex(formula, *inputs, *named.values()) if len(inputs) + len(named) == 3 else None


def _of_whole_heads(formula: RotaryFormula, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> _Rotation | None:
    """What the call does, if it turns every channel of q."""
    if isinstance(formula, TableFormula) and _is_probed_for_tables(inputs, named):
        rotation = _Rotation(*_by_tables(formula, *inputs, **named))
        return rotation if rotation.options.rotary_dim == inputs[0].shape[-1] else None
    if isinstance(formula, ComplexFormula) and formula.heads_first and len(inputs) == 3 and not named:
        q, k, frequencies = inputs
        if k is not None and frequencies.is_complex():
            _note_rotation(q, frequencies)
            table = torch.view_as_real(frequencies.to(q.device).resolve_conj()).flatten(-2)
            return _Rotation(
                table, None, RopeOptions(q.dtype, k.dtype, 1, q.shape[-1], per_pair=True, interleaved=True)
            )
    return None


def _turn_tail(q: Piece, k: Tensor, rotation: _Rotation) -> tuple[TurnedTail, Tensor]:
    cos, sin, options = rotation
    whole = rotate_one(q.source, cos, sin, options._replace(trailing=True))
    k = rotate_one(k, cos, sin, options._replace(q_dtype=options.k_dtype))
    return TurnedTail(q.source, whole, options.rotary_dim), k


def replacement(namespace: Mapping[str, Function], name: str, formula: RotaryFormula, premises: Premises) -> Function:
    """Ours for the calls that were probed. The rest go to whatever has that name by then."""
    plain = namespace[name]

    def rotary(*inputs: Any, **named: Any) -> Pair | Tensor:
        try:
            turned = _ours(formula, inputs, named) if namespace[name] is plain and premises.hold_for() else None
        except ValueError:  # shapes that only PyTorch broadcasts
            turned = None
        if turned is not None:
            return turned
        skipped(CALLER, "rope", f"{name} has been replaced, or was called in a way that we did not probe")
        return namespace[name](*[settled(x) for x in inputs], **named)

    return rotary


def tail_replacement(
    namespace: Mapping[str, Function], name: str, formula: RotaryFormula, premises: Premises
) -> Function:
    """The same where q may be the last channels of a tensor, and will be joined to the others again."""
    plain, rotary = namespace[name], replacement(namespace, name, formula, premises)

    def rotary_of_tail(q: Any, *others: Any, **named: Any) -> object:
        inputs = tuple([settled(x) for x in (q, *others)])
        if (
            isinstance(q, Piece)
            and q.is_tail
            and q.piece.shape[-1]
            and namespace[name] is plain
            and premises.hold_for()
        ):
            try:
                if rotation := _of_whole_heads(formula, inputs, named):
                    return _turn_tail(q, inputs[1], rotation)
            except ValueError:  # shapes that only PyTorch broadcasts
                pass
        return rotary(*inputs, **named)

    return rotary_of_tail
