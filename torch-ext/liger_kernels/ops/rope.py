"""Rotary position embedding of q and k: half-split or interleaved, whole or partial, complex or multimodal."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _runtime as rt
from ._heads import Options, check, dense, empty, readable, strides_of, without
from ._rope_kernels import rope_kernel

Pair = tuple[Tensor, Tensor]


def formula(x: Tensor, cos: Tensor, sin: Tensor | None, dtype: torch.dtype, options: Options) -> Tensor:
    head_axis, rotary_dim, per_pair, interleaved, reverse, first, second = options
    half, wide = rotary_dim // 2, torch.promote_types(torch.promote_types(x.dtype, cos.dtype), torch.float32)

    def halves(t: Tensor) -> Pair:
        return (
            (t[..., 0:rotary_dim:2], t[..., 1:rotary_dim:2])
            if interleaved
            else (t[..., :half], t[..., half:rotary_dim])
        )

    def angles(table: Tensor) -> list[Tensor]:
        both = (table, table) if per_pair else halves(table)
        if first >= 0:
            split = first + second
            return [torch.cat((t[0, ..., :first], t[1, ..., first:split], t[2, ..., split:]), -1) for t in both]
        return list(both)

    if sin is None:
        cos, sin = halves(cos)
    cos1, cos2, sin1, sin2 = (t.to(wide).unsqueeze(head_axis) for t in angles(cos) + angles(-sin if reverse else sin))
    x1, x2 = halves(x.to(wide))
    turned = (x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)
    y = torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)
    return torch.cat((y.to(dtype), x[..., rotary_dim:].to(dtype)), -1)  # the only rounding


@rt.planned
def _plan(q: Any, k: Any, cos: Any, sin: Any, form: tuple[Any, ...]) -> tuple[rt.Launch, Sequence[int], Sequence[int]]:
    inputs = [t and rt.Spec(*t) for t in (q, k, cos, sin)]
    q_dtype, k_dtype, transposed, backward = form[:4]
    check(inputs[0], inputs[1], inputs[2], inputs[3], form[4:])
    head_axis, rotary_dim, per_pair, interleaved, reverse, first, second = form[4:]
    (q, k, cos, sin), copy = readable(*inputs)
    head_axis %= len(q.shape)
    arguments = strides_of(q, k, cos, sin or cos, head_axis, transposed, first >= 0)

    batch, steps, size = (1, *without(q.shape, head_axis))[-3:]
    streamed = max(q.dtype.itemsize + q_dtype.itemsize, k.dtype.itemsize + k_dtype.itemsize)
    tiles = rt.plan_tiles(
        rt.chip(q.device), rt.Pattern.HEADS, rotary_dim, 2 * streamed, 6 if interleaved or first >= 0 else 4
    )
    q_rows, k_rows = (min(tiles.rows, rt.ceil_pow2(x.shape[head_axis])) for x in (q, k))
    tiles = tiles._replace(warps=max(1, tiles.warps * max(q_rows, k_rows) // tiles.rows))
    half = rotary_dim // 2
    launch = rt.Launch(
        rope_kernel, q.device, tiles, tiles.grid(batch * steps), copy,
        n_tokens=batch * steps, n_steps=steps, **arguments,
        Q_HEADS=q.shape[head_axis], K_HEADS=k.shape[head_axis], SIZE=size, HALF=half,
        SECOND=half if first < 0 else first, THIRD=half if first < 0 else first + second, INTERLEAVED=interleaved,
        PER_PAIR=per_pair, REVERSE=reverse, BACKWARD=backward, Q_ROWS=q_rows, K_ROWS=k_rows, COLS=tiles.cols,
        STAGES=tiles.stages,
    )  # fmt: skip
    return launch, dense(q.shape, transposed), dense(k.shape, transposed)


def _fake(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, *form: Any) -> Any:
    return tuple(x.new_empty_strided(x.shape, dense(x.shape, form[2]), dtype=form[i]) for i, x in enumerate((q, k)))


@rt.opaque(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor? sin, ScalarType q_dtype, ScalarType k_dtype, bool transposed,"
    " bool backward, int head_axis, SymInt rotary_dim, bool per_pair, bool interleaved, bool reverse, int first,"
    " int second) -> (Tensor, Tensor)",
    _fake,
)
def _launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, *form: Any) -> Pair:
    launch, q_strides, k_strides = _plan(rt.spec(q), rt.spec(k), rt.spec(cos), rt.spec(sin), form)
    q_out, k_out = empty(q, q_strides, form[0]), empty(k, k_strides, form[1])
    launch(q, k, cos, sin, q_out, k_out)
    return q_out, k_out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, form: tuple[Any, ...]) -> Pair:
        ctx.save_for_backward(cos, sin)
        ctx.form = (q.dtype, k.dtype, form[2], True, *form[4:])
        return _launch(q, k, cos, sin, *form)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        rt.first_order_only("rope")
        return *_launch(dq, dk, *ctx.saved_tensors, *ctx.form), None, None, None


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, q_dtype: torch.dtype, k_dtype: torch.dtype, options: Options
) -> Pair:
    """What every form of RoPE calls, with nothing left to infer."""
    way = rt.route(q, k, cos, sin)
    if way == rt.AUTOGRAD and (cos.requires_grad or (sin is not None and sin.requires_grad)):
        way = rt.FORMULA  # learned frequencies: the kernel gives no gradient for the table
    if way == rt.FORMULA or is_compiling() or q.dim() < 3:
        check(q, k, cos, sin, options)
    if way == rt.FORMULA:
        return formula(q, cos, sin, q_dtype, options), formula(k, cos, sin, k_dtype, options)
    strides = q.stride()
    transposed = bool(strides[-3] < strides[-2])
    if way == rt.AUTOGRAD:
        return rt.apply(_Rope, q, k, cos, sin, (q_dtype, k_dtype, transposed, False, *options))
    return _launch(q, k, cos, sin, q_dtype, k_dtype, transposed, False, *options)


def promoted(x: Tensor, cos: Tensor, sin: Tensor) -> torch.dtype:
    """The dtype of `x * cos + x * sin`."""
    dtype = x.dtype
    return (
        dtype
        if dtype == cos.dtype == sin.dtype
        else torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))
    )


def _require_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            raise TypeError(f"{name} must be a tensor with at least one axis, not {value!r}")


def described(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, rotary_dim: int | None, interleaved: bool
) -> tuple[Tensor, Tensor, Options]:
    """The tables and the options that `rope`'s arguments stand for."""
    if not (
        isinstance(q, Tensor)
        and isinstance(k, Tensor)
        and isinstance(sin, Tensor)
        and isinstance(cos, Tensor)
        and cos.dim()
    ):
        _require_tensors(q=q, k=k, cos=cos, sin=sin)
    if cos.dim() == 2 and q.dim() == 4:
        cos, sin = cos[None], sin[None]
    width = cos.shape[-1]
    if rotary_dim is None:
        rotary_dim = width
    return cos, sin, (unsqueeze_dim, rotary_dim, rotary_dim == 2 * width, interleaved, False, -1, -1)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    promote: bool = False,
) -> Pair:
    """Turns pairs of channels of q and k by the angles in cos and sin, and returns new tensors.

    q and k are (batch, heads, tokens, size) with `unsqueeze_dim=1`, and (batch, tokens, heads, size) with 2. Without
    the batch axis, `unsqueeze_dim` is again the axis of the heads. cos and sin are (batch, tokens, width), where
    the batch may be 1 or left out.

    The first `rotary_dim` channels turn, by default `width` of them. The tables hold a value for each of these, or
    one for each pair if `rotary_dim` is twice their width. Channel i pairs with i + rotary_dim / 2, or with its
    neighbour if `interleaved`. The results keep their dtypes; with `promote` they take those of `q * cos`.
    """
    cos, sin, options = described(q, k, cos, sin, unsqueeze_dim, rotary_dim, interleaved)
    q_dtype, k_dtype = (promoted(q, cos, sin), promoted(k, cos, sin)) if promote else (q.dtype, k.dtype)
    return rotate(q, k, cos, sin, q_dtype, k_dtype, options)


def liger_multimodal_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> Pair:
    """Qwen2-VL's RoPE. cos and sin are (3, batch, tokens, size): time, height and width.

    `mrope_section` says how many pairs follow each of the three.
    """
    _require_tensors(q=q, k=k, cos=cos, sin=sin)
    if not isinstance(mrope_section, (list, tuple)):
        raise TypeError(f"mrope_section must be a list of three counts, not {mrope_section!r}")
    if len(mrope_section) != 3 or min(mrope_section) < 0 or 2 * sum(mrope_section) != cos.shape[-1]:
        raise ValueError(f"mrope_section must be three counts that add up to half of cos's width, not {mrope_section}")
    options = (unsqueeze_dim, cos.shape[-1], False, False, False, mrope_section[0], mrope_section[1])
    return rotate(q, k, cos, sin, q.dtype, k.dtype, options)


def _complex(q: Tensor, k: Tensor, frequencies: Tensor, names: tuple[str, str, str]) -> Pair:
    _require_tensors(**dict(zip(names, (q, k, frequencies), strict=True)))
    rt.check_floats(**{names[0]: q, names[1]: k})
    if q.dim() != 4 or q.shape[-1] % 2:
        raise ValueError(f"{names[0]} must be (batch, tokens, heads, an even size), not {tuple(q.shape)}")
    batch, tokens, _, size = q.shape
    if frequencies.is_complex():
        table = torch.view_as_real(frequencies.resolve_conj())
    elif frequencies.is_floating_point() and frequencies.dim() > 2 and frequencies.shape[-1] == 2:
        table = frequencies
    else:
        raise TypeError(f"{names[2]} must be complex, or the view_as_real of that, not {frequencies.dtype}")
    lead = tuple(table.shape[:-2])
    if lead not in ((tokens,), (tokens, 1), (1, tokens), (batch, tokens), (1, tokens, 1), (batch, tokens, 1)) or (
        2 * table.shape[-2] != size or table.device != q.device
    ):
        raise ValueError(
            f"{names[2]} must be ({batch} or 1, {tokens}, {size // 2}) on {q.device}, "
            f"not {tuple(frequencies.shape)} on {frequencies.device}"
        )
    table = table.reshape(batch if lead[:2] == (batch, tokens) else 1, tokens, size)
    return rotate(q, k, table, None, q.dtype, k.dtype, (2, size, True, True, False, -1, -1))


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """Llama 4's RoPE: neighbouring channels of (batch, tokens, heads, size), as complex numbers, times `freqs_cis`.

    `freqs_cis` is (batch, tokens, size / 2), where the batch may be 1 or left out.
    """
    return _complex(xq, xk, freqs_cis, ("xq", "xk", "freqs_cis"))


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> Pair:
    """The same for Llama 4's vision tower, whose `freqs_ci` is (tokens, 1, size / 2)."""
    return _complex(query, key, freqs_ci, ("query", "key", "freqs_ci"))
