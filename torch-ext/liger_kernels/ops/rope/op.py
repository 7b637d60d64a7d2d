"""RoPE's forms as differentiable functions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _runtime as rt
from .heads import HeadFormat, is_transposed, without_heads
from .passes import backward, forward
from .reference import Pair, RopeOptions, check, reference


class _State(NamedTuple):
    options: RopeOptions
    inputs: HeadFormat


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: rt.Context[_State],
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor | None,
        options: RopeOptions,
        transposed: bool,
    ) -> Pair:
        ctx.save_for_backward(cos, sin)
        ctx.state = _State(options, HeadFormat(q.dtype, k.dtype, transposed))
        rt.keep_absent_grads(ctx)
        return forward(q, k, cos, sin, options, transposed)

    @staticmethod
    def backward(ctx: rt.Context[_State], dq: Tensor | None, dk: Tensor | None) -> tuple[Tensor | None, ...]:
        rt.first_order_only("rope")
        (cos, sin), (options, inputs) = ctx.saved_tensors, ctx.state
        if dq is not None and dk is not None:
            dq, dk = backward(dq, dk, cos, sin, options, inputs)
        elif dq is not None:
            dq, _ = backward(dq, without_heads(dq, options.head_axis), cos, sin, options, inputs)
        elif dk is not None:
            _, dk = backward(dk, dk, cos, sin, options, inputs)
        return dq, dk, None, None, None, None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions) -> Pair:
    """What every form of RoPE calls, with nothing left to infer."""
    route = rt.route(q, k, cos, sin)
    if route == rt.DIRECT and not is_dynamo_compiling():
        return forward(q, k, cos, sin, options, None)
    if route == rt.AUTOGRAD and (cos.requires_grad or rt.wants_grad(sin)):
        route = rt.REFERENCE  # learned frequencies: the kernel gives no gradient for the table
    if route == rt.REFERENCE or is_dynamo_compiling():
        check(q, k, cos, sin, options)
    if route == rt.REFERENCE:
        return reference(q, k, cos, sin, options)
    if route == rt.AUTOGRAD:
        return rt.apply(_Rope, q, k, cos, sin, options, is_transposed(q))
    return forward(q, k, cos, sin, options, is_transposed(q))


def rotate_one(x: Tensor, cos: Tensor, sin: Tensor | None, options: RopeOptions) -> Tensor:
    """`rotate` of a q alone."""
    turned, _ = rotate(x, without_heads(x, options.head_axis), cos, sin, options)
    return turned


def promoted(dtype: torch.dtype, cos: Tensor, sin: Tensor) -> torch.dtype:
    """The dtype of `x * cos + x * sin`, for an x of this one."""
    if dtype == cos.dtype == sin.dtype:
        return dtype
    return torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))


def _require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise rt.not_a_tensor(name, value)
        if value.dim() == 0:
            raise TypeError(f"{name} must be a tensor with at least one axis, not {value!r}")


def batched_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """cos and sin, with a batch axis if q has one."""
    all_tensors = (
        isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)
    )
    rank = cos.dim() if all_tensors else 0
    if not rank:
        _require_tensors(q=q, k=k, cos=cos, sin=sin)
    return (cos[None], sin[None]) if rank == 2 and q.dim() == 4 else (cos, sin)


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
    cos, sin = batched_tables(q, k, cos, sin)
    q_dtype, k_dtype = (promoted(q.dtype, cos, sin), promoted(k.dtype, cos, sin)) if promote else (q.dtype, k.dtype)
    width = cos.shape[-1]
    rotary_dim = width if rotary_dim is None else rotary_dim
    per_pair = rotary_dim == 2 * width
    return rotate(q, k, cos, sin, RopeOptions(q_dtype, k_dtype, unsqueeze_dim, rotary_dim, per_pair, interleaved))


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
    time, height, _ = mrope_section
    options = RopeOptions(q.dtype, k.dtype, unsqueeze_dim, cos.shape[-1], time_pairs=time, height_pairs=height)
    return rotate(q, k, cos, sin, options)


def _complex(q: Tensor, k: Tensor, frequencies: Tensor, *, q_name: str, k_name: str, table_name: str) -> Pair:
    """The names are the caller's for these arguments."""
    _require_tensors(**{q_name: q, k_name: k, table_name: frequencies})
    rt.check_floats(**{q_name: q, k_name: k})
    if q.dim() != 4 or q.shape[-1] % 2:
        raise ValueError(f"{q_name} must be (batch, tokens, heads, an even size), not {tuple(q.shape)}")
    batch, tokens, _, size = q.shape
    if frequencies.is_complex():
        table = torch.view_as_real(frequencies.resolve_conj())
    elif frequencies.is_floating_point() and frequencies.dim() > 2 and frequencies.shape[-1] == 2:
        table = frequencies
    else:
        raise TypeError(f"{table_name} must be complex, or the view_as_real of that, not {frequencies.dtype}")
    lead = tuple(table.shape[:-2])
    if lead not in ((tokens,), (tokens, 1), (1, tokens), (batch, tokens), (1, tokens, 1), (batch, tokens, 1)) or (
        2 * table.shape[-2] != size or table.device != q.device
    ):
        raise ValueError(
            f"{table_name} must be ({batch} or 1, {tokens}, {size // 2}) on {q.device}, "
            f"not {tuple(frequencies.shape)} on {frequencies.device}"
        )
    table = table.reshape(batch if lead[:2] == (batch, tokens) else 1, tokens, size)
    options = RopeOptions(q.dtype, k.dtype, head_axis=2, rotary_dim=size, per_pair=True, interleaved=True)
    return rotate(q, k, table, None, options)


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Pair:
    """Llama 4's RoPE: neighbouring channels of (batch, tokens, heads, size), as complex numbers, times `freqs_cis`.

    `freqs_cis` is (batch, tokens, size / 2), where the batch may be 1 or left out.
    """
    return _complex(xq, xk, freqs_cis, q_name="xq", k_name="xk", table_name="freqs_cis")


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> Pair:
    """The same for Llama 4's vision tower, whose `freqs_ci` is (tokens, 1, size / 2)."""
    return _complex(query, key, freqs_ci, q_name="query", k_name="key", table_name="freqs_ci")
