"""Our rotation in place of a model's rotary function, for the forms that a probe recognises."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .._bodies import BF16, FP32, original_function, probe_rotary, rotary_arguments
from .._probe import in_isolation, noise, run, same
from ..ops.norm import norm
from ..ops.norm_rope import norm_and_rotate
from ..ops.rope import formula, liger_llama4_text_rotary_pos_emb, promoted, rotate
from ..ops.sublayers import Norm
from .record import CALLER, ran, skipped
from .swap import Forward

NORMED_ROPE = "q and k norms + rope"


class Unnormed:
    """What a fused q_norm or k_norm returns: its input, for the rotation to normalise. `flow` knows all its uses."""

    def __init__(self, x: Tensor, rms: Norm) -> None:
        self.x, self.rms, self.shape, self.dtype = x, rms, x.shape, rms[1][5] or x.dtype

    def transpose(self, first: int, second: int) -> Any:
        if self.x.dim() - 1 in (first, second):
            return _normed(self).transpose(first, second)
        self.x = self.x.transpose(first, second)
        self.shape = self.x.shape
        return self


def _normed(x: Any) -> Any:
    return norm(x.x, None, None, x.rms[0], None, x.rms[1]) if isinstance(x, Unnormed) else x


def _note(kernel: str, q: Tensor | Unnormed, table: Tensor) -> None:
    if table.requires_grad and torch.is_grad_enabled():
        skipped(CALLER, kernel, "a table that needs a gradient takes PyTorch's formula")
    else:
        ran(CALLER, kernel, q.x if isinstance(q, Unnormed) else q)


def _with_tables(body: tuple[Any, ...], q: Any, k: Any, cos: Tensor, sin: Tensor, unsqueeze_dim: Any) -> Any:
    axis = body[-1] if unsqueeze_dim is None else unsqueeze_dim
    if cos.dim() == 2 and len(q.shape) == 4 and axis in (0, -2):  # some vision towers leave the batch to broadcasting
        cos, sin, axis = cos[None], sin[None], axis or 1
    arguments = rotary_arguments(body, q, k, cos, sin, axis)
    if isinstance(q, Unnormed) and isinstance(k, Unnormed):
        if q.rms[1][:2] == k.rms[1][:2]:
            _note(NORMED_ROPE, q, cos)
            return norm_and_rotate(q.x, k.x, *arguments, q.rms[0], k.rms[0], *q.rms[1][:2])  # type: ignore[call-arg]
        skipped(CALLER, NORMED_ROPE, "the two norms differ in their eps or their weight's offset")
    return rotate(_normed(q), _normed(k), *arguments)


def _with_sections(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Any) -> Any:
    if len(sections) != 3 or 2 * sum(sections) != q.shape[-1]:
        raise ValueError(f"mrope_section must be three counts that add up to half of q's size, not {sections}")
    options = (1, q.shape[-1], False, False, False, sections[0], sections[1])
    return rotate(q, k, cos, sin, promoted(q, cos, sin), promoted(k, cos, sin), options)


def _with_complex(heads_first: bool, q: Tensor, k: Tensor, frequencies: Tensor) -> Any:
    if not heads_first:
        return liger_llama4_text_rotary_pos_emb(q, k, frequencies.to(q.device))
    q, k = liger_llama4_text_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), frequencies.to(q.device))
    return q.transpose(1, 2), k.transpose(1, 2)


def _agrees(function: Any, tables: Any, axis: int, style: Any, arguments: Any, narrow_gives: torch.dtype) -> bool:
    """Whether `function(q, k, *arguments)` is the formula for `tables`, and which dtype it makes of bf16."""
    pair = [noise(2, 5, heads, 12, seed=heads).transpose(2, axis) for heads in (4, 3)]
    try:
        got, narrow = run(function, *pair, *arguments), run(function, *(x.to(BF16) for x in pair), *arguments)
    except RuntimeError:  # other shapes
        return False
    options: Any = (axis, 12, *style)
    want = [formula(x, tables[0], tables[1], FP32, options) for x in pair]
    return all(same(a, b, x) and c.dtype == narrow_gives for a, b, c, x in zip(got, want, narrow, pair, strict=True))


def _probe(function: Any) -> tuple[str, Any] | None:
    names = list(inspect.signature(function).parameters)
    if names[4:5] == ["mrope_section"]:
        tables = noise(3, 2, 5, 12, seed=1), noise(3, 2, 5, 12, seed=2)
        agrees = _agrees(function, tables, 1, (False, False, False, 1, 2), (*tables, [1, 2, 3]), FP32)
        return ("sections", None) if agrees else None
    if len(names) == 3:
        for axis, lead in ((2, (2, 5)), (1, (2, 5)), (2, (5, 1))):
            table = noise(*lead, 6, 2)
            real = table.view(-1, 5, 12), None
            if _agrees(function, real, axis, (True, True, False, -1, -1), [torch.view_as_complex(table)], BF16):
                return "complex", axis == 1
        return None
    return "tables", probe_rotary(function)


@functools.cache
def form_of(function: Any) -> tuple[str, Any] | None:
    if isinstance(function, nn.Module):  # a hook of the kernels package
        function = original_function(type(function))
    return in_isolation(_probe, function)


def takes_norms(form: tuple[str, Any] | None) -> bool:
    """Whether one kernel has this rotation together with the heads' norms: not the interleaved or the reversed one."""
    return form is not None and form[0] == "tables" and not any(form[1][3:5])


def replacement(namespace: dict[str, Any], name: str) -> Forward:
    """Ours for the calls that were probed. The rest go to whatever has that name by then."""
    plain = namespace[name]
    kind, body = form_of(plain)  # type: ignore[misc]

    def rotary(*inputs: Any, **named: Any) -> Any:
        if namespace[name] is plain:
            try:
                if kind == "tables" and len(inputs) == 4 and len(named) == ("unsqueeze_dim" in named):
                    _note("rope", inputs[0], inputs[2])
                    return _with_tables(body, inputs[0], inputs[1], inputs[2], inputs[3], named.get("unsqueeze_dim"))
                if kind == "sections" and len(inputs) == 5 and not named:
                    _note("rope", inputs[0], inputs[2])
                    return _with_sections(*inputs)
                if kind == "complex" and len(inputs) >= 2 and len(inputs) + len(named) == 3:
                    q, k, frequencies = (*inputs, *named.values())
                    _note("rope", q, frequencies)
                    return _with_complex(body, q, k, frequencies)
            except ValueError:  # shapes that only PyTorch broadcasts
                pass
        skipped(CALLER, "rope", f"{name} has been replaced, or was called in a way that we did not probe")
        return namespace[name](*[_normed(x) for x in inputs], **named)

    return rotary
