"""RoPE, which attention calls as a global function: its forward runs with that one name pointing elsewhere."""

import dis
import functools
import inspect
import re
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._bodies import BF16, FP32, original_function, probe_rotary
from .._probe import in_isolation, noise, run, same
from ..layers import _rotary
from ..ops.rope import formula, liger_llama4_text_rotary_pos_emb, promoted, rotate
from .swap import Forward, Left, Swap, copied, redecorated

_ROTARY_NAME = re.compile(r"apply_\w*(rotary|rope)")


def _with_tables(body: tuple[Any, ...], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: Any) -> Any:
    axis = body[-1] if unsqueeze_dim is None else unsqueeze_dim
    if cos.dim() == 2 and q.dim() == 4 and axis in (0, -2):  # some vision towers leave the batch to broadcasting
        return _rotary(body, q, k, cos[None], sin[None], axis or 1)
    return _rotary(body, q, k, cos, sin, axis)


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
def _form(function: Any) -> tuple[str, Any] | None:
    if isinstance(function, nn.Module):  # a hook of the kernels package
        function = original_function(type(function))
    return in_isolation(_probe, function)


def _replacement(namespace: dict[str, Any], name: str) -> Forward:
    """Ours for the calls that were probed. The rest go to whatever has that name by then."""
    plain = namespace[name]
    kind, body = _form(plain)  # type: ignore[misc]

    def rotary(*inputs: Any, **named: Any) -> Any:
        if namespace[name] is plain:
            try:
                if kind == "tables" and len(inputs) == 4 and len(named) == ("unsqueeze_dim" in named):
                    return _with_tables(body, inputs[0], inputs[1], inputs[2], inputs[3], named.get("unsqueeze_dim"))
                if kind == "sections" and len(inputs) == 5 and not named:
                    return _with_sections(*inputs)
                if kind == "complex" and len(inputs) >= 2 and len(inputs) + len(named) == 3:
                    return _with_complex(body, *inputs, *named.values())
            except ValueError:  # shapes that only PyTorch broadcasts
                pass
        return namespace[name](*inputs, **named)

    return rotary


def _attention_forward(base: Any, names: tuple[str, ...]) -> Forward:
    """The aliases join the model's own globals, so that the forward still sees what others change there."""
    plain = base.forward
    source = inspect.unwrap(plain)
    aliases = {name: f"_liger_{name}_{id(source.__globals__[name]):x}" for name in names}
    for name, alias in aliases.items():
        source.__globals__.setdefault(alias, _replacement(source.__globals__, name))
    renamed = tuple(aliases.get(name, name) for name in source.__code__.co_names)
    redirected = redecorated(plain, copied(source, source.__code__.replace(co_names=renamed), source.__closure__))

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        return (redirected if base.forward is plain else base.forward)(self, *inputs, **named)

    return forward


@functools.cache
def _rotary_names(code: Any) -> list[str]:
    """Those that the code uses as globals and in no other way."""
    uses = [(each.argval, each.opname) for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    names = filter(_ROTARY_NAME.search, code.co_names)
    return [name for name in names if {use for used, use in uses if used == name} == {"LOAD_GLOBAL"}]


def rotary_swap(module: nn.Module) -> Swap | Left | None:
    forward = type(module).forward
    source = inspect.unwrap(forward)
    names = _rotary_names(source.__code__) if isinstance(source, FunctionType) else []
    if not names:
        return None
    known = tuple(name for name in names if _form(source.__globals__.get(name)))
    unknown = " and ".join(name for name in names if name not in known)
    if not known:
        return Left(f"{unknown} is not a known rotation")
    if redecorated(forward, source) is None:
        return Left("a decorator hides its forward")
    return Swap("rope", _attention_forward, (known,), unknown and f"but not {unknown}, which is not a known rotation")
