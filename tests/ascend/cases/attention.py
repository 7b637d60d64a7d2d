"""Multi-token and neighbourhood attention."""

from liger_kernels.nn.attention import liger_fused_neighborhood_attention, liger_multi_token_attention
from liger_kernels.ops.softmax.op import probabilities
from liger_kernels.ops.softmax.reference import SoftmaxOptions

from .case import Case


def causal(new, size, sparse):
    """The kernels of multi-token attention where the convolution is torch's. A size is (tokens, rows of zeros)."""
    tokens, rows_above = size
    return probabilities(new(1, tokens, tokens), SoftmaxOptions(sparse, causal=True, rows_above=rows_above))


def depthwise(new, size, biased):
    """A size is the tokens, then the window's height and width."""
    tokens, *window = size
    bias = new(1) if biased else None
    return liger_multi_token_attention(new(1, 1, tokens, tokens), new(1, 1, *window), bias, padding=1)


def neighborhood(new, rows, size):
    heads, width, window, dilation = size
    q, k, v = (new(1, rows, heads, width).transpose(1, 2) for _ in range(3))
    return liger_fused_neighborhood_attention(q, k, v, window, dilation)


SQUARES = [(2048, 5), (1, 0), (77, 1), (4100, 2)]
CONVOLVED = [(2048, 6, 11), (1, 1, 1), (77, 2, 3), (4100, 3, 3)]
WINDOWS = [(4, 128, 7, 1), (1, 1, 1, 1), (3, 88, 63, 4), (2, 1000, 3, 2)]  # heads, their size, kernel_size, dilation
CASES = [
    Case("multi_token_attention", lambda new, _, size: causal(new, size, False), SQUARES),
    Case("multi_token_attention_sparse", lambda new, _, size: causal(new, size, True), SQUARES),
    Case("multi_token_attention_depthwise", lambda new, _, size: depthwise(new, size, False), CONVOLVED),
    Case("multi_token_attention_biased", lambda new, _, size: depthwise(new, size, True), CONVOLVED),
    Case("neighborhood_attention", neighborhood, WINDOWS),
]
