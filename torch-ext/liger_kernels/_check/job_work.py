"""For each job that torch_npu can do too, a call as a training step makes it. It goes to the chosen backend."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _runtime as rt
from ..ops.glu.op import swiglu
from ..ops.grouped_matmul.op import grouped_matmul
from ..ops.norm import passes as norm
from ..ops.norm.reference import NormOptions
from ..ops.rope.op import rope
from ..ops.routing import op as routing
from ..vendor import attention
from ..vendor.choices import Job
from .inputs import Inputs

#: It gives the results, and the gradients if the job has a backward.
Work = Callable[[], Sequence[Tensor | None]]
_NORM = NormOptions(eps=1e-6)
_EXPERTS, _CHOICES = 32, 4


def _with_backward(forward: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> Work:
    """Each output serves as its own upstream gradient."""

    def work() -> list[Tensor]:
        result = forward(*inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        upstream = [output.detach() for output in outputs]
        return [*upstream, *torch.autograd.grad(outputs, inputs, upstream)]

    return work


def _rms_norm_forward(new: Inputs) -> Work:
    x, residual, weight = new.rows(new.hidden).detach(), new.rows(new.hidden).detach(), new(new.hidden).detach()
    return lambda: (
        *norm.forward(x, weight, _NORM),
        *norm.forward(x, weight, _NORM, residual=residual, keep_stats=True),
    )


def _rms_norm_backward(new: Inputs) -> Work:
    """As in a fused layer, which also adds the residual's gradient and wants the output again."""
    x, dy, summed_grad = (new.rows(new.hidden).detach() for _ in range(3))
    stats = torch.rsqrt(x.float().square().mean(-1) + _NORM.eps).unsqueeze(0)
    saved, wanted = (
        norm.NormSaved(x, new(new.hidden).detach(), stats),
        norm.NormWanted(weight_grad=True, recomputed=True),
    )
    return lambda: norm.backward(saved, dy, _NORM, wanted, summed_grad=summed_grad)


def _swiglu(new: Inputs) -> Work:
    return _with_backward(swiglu, new.rows(new.intermediate), new.rows(new.intermediate))


def _packed_swiglu(new: Inputs) -> Work:
    return _with_backward(swiglu, new.rows(2 * new.intermediate))


def _rope(new: Inputs) -> Work:
    angles = new.angles(1, new.tokens).repeat(1, 1, 2)
    cos, sin = new.constant(angles.cos()), new.constant(angles.sin())
    return _with_backward(lambda q, k: rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin), *new.q_and_k())


def _choices(new: Inputs) -> Tensor:
    """On the CPU. No token chooses the first expert."""
    return 1 + torch.rand(new.batch * new.tokens, _EXPERTS - 1).topk(_CHOICES).indices


def _grouped_matmul(new: Inputs, *, is_transposed: bool = False) -> Work:
    choices = _choices(new)
    ends = choices.flatten().bincount(minlength=_EXPERTS).cumsum(0).int().to(new.device)

    def product(rows: Tensor, weight: Tensor) -> Tensor:
        return grouped_matmul(rows, weight if is_transposed else weight.mT, ends, all_rows=True)

    sides = new.hidden, new.intermediate // 8
    weight = new(_EXPERTS, *(sides if is_transposed else reversed(sides)), scale=new.hidden**-0.5)
    return _with_backward(product, new(choices.numel(), new.hidden), weight)


def _token_permutation(new: Inputs) -> Work:
    x = new(new.batch * new.tokens, new.hidden)
    places = routing.sort(_choices(new).to(new.device), _EXPERTS, like=x).places

    def there_and_back(x: Tensor) -> tuple[Tensor, Tensor]:
        rows = routing.spread(x, places, all_placed=True)
        return rows, routing.combine(rows, places, all_placed=True)

    return _with_backward(there_and_back, x)


def _varlen_attention(new: Inputs, *, window: int | None = None) -> Work:
    """Four rows, of which three eighths are padding."""
    lengths = [rt.ceil_div(new.tokens * quarters, 4) for quarters in (4, 3, 2, 1)]
    ends, padded_shape = list(accumulate(lengths)), (len(lengths), new.tokens)
    places = torch.cat([row * new.tokens + torch.arange(length) for row, length in enumerate(lengths)]).to(new.device)
    group, mask = new.heads // new.kv_heads, None
    if window is not None:
        mask = torch.ones(new.tokens, new.tokens, dtype=torch.bool).tril().triu(1 - window).to(new.device)

    def padded(tokens: Tensor) -> Tensor:
        rows = tokens.new_zeros(len(lengths) * new.tokens, *tokens.shape[1:]).index_copy(0, places, tokens)
        return rows.unflatten(0, padded_shape).transpose(1, 2)

    def attend(*qkv: Tensor) -> Tensor:
        if attention.is_chosen(places.device, new.dtype):
            q, k, v = (tokens.transpose(0, 1).unsqueeze(0) for tokens in qkv)
            output = attention.varlen_attention(q, k, v, ends, rt.AttentionOptions(window=window))
            assert output is not None
            return output.squeeze(0)
        q, k, v = map(padded, qkv)
        k, v = (heads.repeat_interleave(group, 1) for heads in (k, v))  # as transformers does on an NPU
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, places)

    return _with_backward(attend, *(new(ends[-1], n * new.kv_heads, new.head_size) for n in (group, 1, 1)))


WORK: dict[Job, Callable[[Inputs], Work]] = {
    "rms_norm_forward": _rms_norm_forward,
    "rms_norm_backward": _rms_norm_backward,
    "swiglu": _swiglu,
    "packed_swiglu": _packed_swiglu,
    "rope": _rope,
    "grouped_matmul": _grouped_matmul,
    "token_permutation": _token_permutation,
    "varlen_attention": _varlen_attention,
}
#: Other forms of a job, in which the backends must agree too. These are not timed.
OTHER_FORMS: dict[Job, tuple[Callable[[Inputs], Work], ...]] = {
    "grouped_matmul": (partial(_grouped_matmul, is_transposed=True),),
    "varlen_attention": (partial(_varlen_attention, window=2),),  # so short that one token more or fewer shows
}
