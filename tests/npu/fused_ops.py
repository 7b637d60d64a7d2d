"""STAND-INS for torch_npu's fused ops: each has its real signature, and the formula and limits of its documentation.

They show that we call an op as it is documented. They show nothing of what the real one computes, or how fast.
"""

import inspect
import re
from functools import wraps
from itertools import pairwise

import torch
import torch.nn.functional as F

from . import costs
from .tally import Tally

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_library = torch.library.Library("npu", "DEF")
_tally = Tally()
calls = _tally.counting  #: by the op's name


def _require_one_dtype(*tensors, among=_FLOATS):
    assert len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].dtype in among
    assert all(tensor.numel() for tensor in tensors)


def npu_rms_norm(self, gamma, epsilon=1e-6):
    _require_one_dtype(self, gamma)
    assert 2 <= self.dim() <= 8 and gamma.shape == self.shape[-1:]
    rstd = torch.rsqrt(self.float().square().mean(-1, keepdim=True) + epsilon)
    return (self.float() * rstd * gamma).to(self.dtype).contiguous(), rstd.contiguous()


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    _require_one_dtype(x1, x2)
    assert x1.shape == x2.shape
    summed = (x1 + x2).contiguous()
    return *npu_rms_norm(summed, gamma, epsilon), summed


def npu_rms_norm_backward(dy, self, gamma, rstd):
    _require_one_dtype(dy, self, gamma)
    assert dy.shape == self.shape and rstd.shape == (*self.shape[:-1], 1) and rstd.dtype == torch.float32
    normed, scaled = self.float() * rstd, dy.float() * gamma
    dx = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx.to(self.dtype).contiguous(), (dy * normed).flatten(0, -2).sum(0)


def npu_swiglu(self, dim=-1):
    _require_one_dtype(self)
    assert 1 <= self.dim() <= 8 and self.shape[dim] % 2 == 0
    a, b = self.float().chunk(2, dim)
    return (F.silu(a) * b).to(self.dtype).contiguous()


def npu_swiglu_backward(grad_output, self, dim=-1):
    _require_one_dtype(grad_output, self)
    a, b = self.float().chunk(2, dim)
    assert grad_output.shape == a.shape
    slope = a.sigmoid() * (1 + a * (1 - a.sigmoid()))
    return torch.cat((grad_output * b * slope, grad_output * F.silu(a)), dim).to(self.dtype).contiguous()


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    """The input is BNSD or BSND. A table is 11SD, B1SD or BNSD for the first, and 1S1D, BS1D or BSND for the second."""
    _require_one_dtype(self, r1, r2)
    batch, outer, inner, size = self.shape
    assert rotary_mode == "half" and size < 896 and size % 2 == 0 and batch < 1000 and r1.shape == r2.shape
    heads_first = r1.shape in ((1, 1, inner, size), (batch, 1, inner, size), self.shape) and outer < 1000
    tokens_first = r1.shape in ((1, outer, 1, size), (batch, outer, 1, size), self.shape) and inner < 1000
    assert heads_first or tokens_first
    x1, x2 = self.float().chunk(2, -1)
    return (r1 * self.float() + r2 * torch.cat((-x2, x1), -1)).to(self.dtype).contiguous()


def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """One input, one weight and one result, grouped by the rows or by the inner axis."""
    (a,), (b,), ends = x, weight, group_list.tolist()
    _require_one_dtype(a, b)
    assert split_item in (2, 3) and group_list_type == 0 and group_list.dtype == torch.int64 and len(ends) <= 1024
    assert a.dim() == 2 and ends == sorted(ends) and ends[0] >= 0
    for operand in a, b:  # the limit is on the axis that is last in memory
        assert operand.is_contiguous() or operand.mT.is_contiguous()
        assert operand.shape[-1 if operand.is_contiguous() else -2] < 65536
    groups = [slice(*pair) for pair in pairwise((0, *ends))]
    if group_type == 0:
        assert a.is_contiguous() and b.dim() == 3 and ends[-1] == len(a)
        return [torch.cat([a[rows] @ matrix for rows, matrix in zip(groups, b, strict=True)])]
    assert group_type == 2 and a.mT.is_contiguous() and b.is_contiguous() and b.dim() == 2 and ends[-1] == len(b)
    return [torch.stack([a[:, inner] @ b[inner] for inner in groups])]


def npu_moe_token_permute(tokens, indices):
    _require_one_dtype(tokens, among=[torch.bfloat16])
    assert tokens.dim() == indices.dim() == 2 and len(tokens) == len(indices) and indices.dtype == torch.int64
    assert indices.shape[1] <= 512 and indices.numel() < 2**24 - 1
    order = indices.flatten().float().argsort(stable=True)
    return tokens.float().index_select(0, order // indices.shape[1]).to(tokens.dtype), order.float().argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    _require_one_dtype(permuted_tokens, probs, among=[torch.bfloat16])
    assert permuted_tokens.dim() == probs.dim() == 2 and len(permuted_tokens) == len(sorted_indices) == probs.numel()
    rows = permuted_tokens.float().index_select(0, sorted_indices).unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=2**31 - 1,
    next_tockens=2**31 - 1,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    """Sequences one after another, without a mask, or with the compressed triangle in the causal or the band mode."""
    _require_one_dtype(query, key, value)
    tokens, heads, size = query.shape
    assert input_layout == "TND" and key.shape == value.shape and key.shape[::2] == (tokens, size)
    assert heads == head_num <= 256 and heads % key.shape[1] == 0 and size <= 768 and tokens <= 2**20
    assert actual_seq_qlen == actual_seq_kvlen and len(actual_seq_qlen) <= 1024 and actual_seq_qlen[-1] == tokens
    assert pse is None and padding_mask is None and prefix is None and sparse_mode in (0, 3, 4) and 0 < keep_prob <= 1
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    assert torch.equal(atten_mask.to("cpu", non_blocking=True), triangle) if sparse_mode else atten_mask is None
    behind, ahead = (tokens, 0) if sparse_mode == 3 else (pre_tockens, next_tockens)
    places = torch.arange(tokens)
    sequence, distance = torch.searchsorted(torch.tensor(actual_seq_qlen), places, right=True), places[:, None] - places
    sees = (sequence[:, None] == sequence) & (distance <= behind) & (distance >= -ahead)
    q, k, v = (x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in (query, key, value))
    with torch.autocast("npu", enabled=False):
        scores = (scale * q @ k.mT).masked_fill(~sees.pin_memory().to(query.device, non_blocking=True), -torch.inf)
        output = F.dropout(scores.softmax(-1), 1 - keep_prob) @ v
    unused = query.new_empty(0)
    return output.transpose(0, 1).to(query.dtype).contiguous(), unused, unused, unused, 0, 0, 0


#: torch_npu gives these a gradient, so here they are made of differentiable ops on the device.
_DIFFERENTIABLE = npu_moe_token_permute, npu_moe_token_unpermute, npu_fusion_attention
#: These run on the host, and a gradient through one would be a fault of ours.
_BARE = (
    *(npu_rms_norm, npu_add_rms_norm, npu_rms_norm_backward),
    *(npu_swiglu, npu_swiglu_backward, npu_rotary_mul, npu_grouped_matmul),
)


def _counted(function):
    @wraps(function)
    def kernel(*inputs, **named):
        _tally.add(function.__name__)
        return function(*inputs, **named)

    return kernel


def define():
    """With the signatures of the oldest torch_npu, whose arguments the later ones begin with. Gives the ops by name."""
    for function in (*_DIFFERENTIABLE, *_BARE):
        name = function.__name__
        schemas = [re.search(rf"func: ({name}\(.*)", text)[1] for text in costs.op_lists()]
        for schema in map(torch.parse_schema, schemas):
            assert set(inspect.signature(function).parameters) <= {argument.name for argument in schema.arguments}
        _library.define(schemas[0])
        _library.impl(name, _counted(function), "CPU" if function in _BARE else "CompositeImplicitAutograd")
    return {function.__name__: getattr(torch.ops.npu, function.__name__) for function in (*_DIFFERENTIABLE, *_BARE)}
