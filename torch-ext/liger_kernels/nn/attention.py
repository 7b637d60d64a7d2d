"""Multi-token attention (arXiv 2504.00927) and neighbourhood attention, with Liger-Kernel's names."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime import autocast_dtype, check_count, check_floats, check_number, check_shape, require
from ..ops.convolution.op import convolve
from ..ops.convolution.reference import Window
from ..ops.neighborhood.op import attend
from ..ops.neighborhood.reference import Neighborhood
from ..ops.softmax.op import probabilities
from ..ops.softmax.reference import SoftmaxOptions

__all__ = [
    "LigerFusedNeighborhoodAttention",
    "LigerFusedNeighborhoodAttentionConfig",
    "LigerFusedNeighborhoodAttentionFunction",
    "LigerFusedNeighborhoodAttentionLayer",
    "LigerMultiTokenAttention",
    "LigerMultiTokenAttentionFunction",
    "liger_fused_neighborhood_attention",
    "liger_multi_token_attention",
]

Size = int | tuple[int, int]


class _Pair(NamedTuple):
    down: int
    across: int


def _pair(name: str, value: object, *, least: int = 1) -> _Pair:
    down, across = value if isinstance(value, (tuple, list)) and len(value) == 2 else (value, value)
    return _Pair(check_count(name, down, least=least), check_count(name, across, least=least))


def _plain_pair(name: str, value: object, *, least: int = 1) -> tuple[int, int]:
    """For an attribute, which a pickle holds."""
    down, across = _pair(name, value, least=least)
    return down, across


def liger_multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """Causal softmax, or sparsemax, of (batch, heads, tokens, tokens) scores; `conv2d`; then 0 above the diagonal.

    A window ends at its own query: of the rows that `padding` adds, a whole window's less one go on top.
    """
    check_floats(scores=scores, weight=weight, bias=bias)
    stride, padding, dilation = _pair("stride", stride), _pair("padding", padding, least=0), _pair("dilation", dilation)
    if scores.dim() != 4 or scores.shape[2] != scores.shape[3]:
        raise ValueError(f"scores must have shape (batch, heads, tokens, tokens), not {tuple(scores.shape)}")
    share = scores.shape[1] / check_count("groups", groups)
    if weight is None or weight.dim() != 4 or 0 in weight.shape or len(weight) % groups or weight.shape[1] != share:
        raise ValueError(
            f"weight must have shape (a multiple of {groups}, {scores.shape[1]} / {groups}, queries, keys)"
        )
    check_shape(weight.shape[:1], bias=bias)
    if not autocast_dtype(scores.device) and any(t is not None and t.dtype != scores.dtype for t in (weight, bias)):
        raise TypeError(f"weight and bias must be {scores.dtype}, as scores is, outside autocast")
    tokens, (tall, wide) = scores.shape[2], weight.shape[2:]
    above, aside = dilation.down * (tall - 1), dilation.across * (wide - 1)  # the window's reach
    if tokens <= max(above - 2 * padding.down, aside - 2 * padding.across, 0):
        raise ValueError(f"scores has {tokens} tokens, too few for one window with padding {tuple(padding)}")
    if weight.shape[:2] == (groups, 1) and stride.down == stride.across == 1:
        dtype = scores.dtype if scores.dtype == torch.float64 else autocast_dtype(scores.device) or scores.dtype
        window = Window(
            top=-above,
            left=-padding.across,
            down=dilation.down,
            across=dilation.across,
            out_height=tokens + 2 * padding.down - above,
            out_width=tokens + 2 * padding.across - aside,
        )
        p = probabilities(scores, SoftmaxOptions(sparse=bool(sparse), causal=True)).to(dtype)
        return convolve(p, weight.to(dtype), None if bias is None else bias.to(dtype), window)
    p = probabilities(scores, SoftmaxOptions(sparse=bool(sparse), causal=True, rows_above=above))
    if below := 2 * padding.down - above:
        p = F.pad(p, (0, 0, 0, below))
    return F.conv2d(p, weight, bias, tuple(stride), (0, padding.across), tuple(dilation), groups).tril_()


def liger_fused_neighborhood_attention(
    query: Tensor, key: Tensor, value: Tensor, kernel_size: int = 7, dilation: int = 1, scale: float | None = None
) -> Tensor:
    """Each token of (batch, heads, tokens, size) attends to itself and `kernel_size // 2` on each side, `dilation`
    apart. The sequence's ends cut the window short. `scale` is by default 1 / sqrt(size).
    """
    check_floats(query=query, key=key, value=value)
    if query.dim() != 4:
        raise ValueError(f"query must have shape (batch, heads, tokens, size), not {tuple(query.shape)}")
    require(key=key, value=value)
    check_shape(query.shape, key=key, value=value)
    scale = max(query.shape[3], 1) ** -0.5 if scale is None else scale
    check_number("scale", scale)
    taps = check_count("kernel_size", kernel_size) // 2 * 2 + 1
    return attend(query, key, value, Neighborhood(taps, step=check_count("dilation", dilation), scale=float(scale)))


class LigerMultiTokenAttention(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        if in_channels % check_count("groups", groups) or out_channels % groups:
            raise ValueError(f"groups must divide both {in_channels} and {out_channels} channels, not be {groups}")
        self.in_channels, self.out_channels, self.groups, self.sparse = in_channels, out_channels, groups, sparse
        self.kernel_size, self.stride = _plain_pair("kernel_size", kernel_size), _plain_pair("stride", stride)
        self.padding, self.dilation = _plain_pair("padding", padding, least=0), _plain_pair("dilation", dilation)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, scores: Tensor) -> Tensor:
        return liger_multi_token_attention(
            scores, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups, sparse=self.sparse
        )


class LigerFusedNeighborhoodAttention(nn.Module):
    """Four projections around `liger_fused_neighborhood_attention`. Dropout acts on its result, not on its weights."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if check_count("hidden_size", hidden_size) % check_count("num_heads", num_heads):
            raise ValueError(f"hidden_size must be a multiple of the {num_heads} heads, not {hidden_size}")
        if check_count("kernel_size", kernel_size) % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        self.hidden_size, self.num_heads, self.head_dim = hidden_size, num_heads, hidden_size // num_heads
        self.kernel_size, self.dilation = kernel_size, check_count("dilation", dilation)
        self.scale, self.dropout_p = self.head_dim**-0.5 if scale is None else scale, dropout
        projections = (nn.Linear(hidden_size, hidden_size, bias) for _ in range(4))
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = projections
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is not None:
            raise NotImplementedError("attention_mask must be None: the window is the only mask")
        if hidden_states.dim() != 3 or hidden_states.shape[2] != self.hidden_size:
            raise ValueError(f"hidden_states must have shape (batch, tokens, {self.hidden_size})")
        projections, heads = (self.q_proj, self.k_proj, self.v_proj), (self.num_heads, self.head_dim)
        q, k, v = (project(hidden_states).unflatten(2, heads).transpose(1, 2) for project in projections)
        y = liger_fused_neighborhood_attention(q, k, v, self.kernel_size, self.dilation, self.scale)
        return self.out_proj(self.dropout(y.transpose(1, 2).flatten(2)))


class LigerFusedNeighborhoodAttentionLayer(nn.Module):
    """`x + dropout(attention(layer_norm(x)))`."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        layer_norm_eps: float = 1e-5,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.attention = LigerFusedNeighborhoodAttention(
            hidden_size, num_heads, kernel_size, dilation, bias=bias, dropout=dropout, scale=scale
        )
        self.layer_norm, self.dropout = nn.LayerNorm(hidden_size, layer_norm_eps), nn.Dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return hidden_states + self.dropout(self.attention(self.layer_norm(hidden_states), attention_mask))


@dataclasses.dataclass
class LigerFusedNeighborhoodAttentionConfig:
    """The arguments of `LigerFusedNeighborhoodAttentionLayer`."""

    hidden_size: int = 768
    num_heads: int = 12
    kernel_size: int = 7
    dilation: int = 1
    bias: bool = True
    dropout: float = 0.0
    layer_norm_eps: float = 1e-5
    scale: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        return dataclasses.asdict(self)


class LigerMultiTokenAttentionFunction:
    apply = staticmethod(liger_multi_token_attention)


class LigerFusedNeighborhoodAttentionFunction:
    apply = staticmethod(liger_fused_neighborhood_attention)
