"""Softmax, its kin and the attention built on them."""

from liger_kernels.nn.attention import liger_fused_neighborhood_attention
from liger_kernels.nn.rows import liger_softmax, liger_sparsemax
from liger_kernels.ops.softmax import probabilities

from .case import Case


def causal(new, size, sparse):
    """The kernels of multi-token attention, without its convolution. A size is (tokens, rows of zeros)."""
    return probabilities(new(1, size[0], size[0]), sparse, size[1])


def neighborhood(new, rows, size):
    heads, width, window, dilation = size
    q, k, v = (new(1, rows, heads, width).transpose(1, 2) for _ in range(3))
    return liger_fused_neighborhood_attention(q, k, v, window, dilation)


SQUARES = [(2048, 5), (1, 0), (77, 1), (4100, 2)]
WINDOWS = [(4, 128, 7, 1), (1, 1, 1, 1), (3, 88, 63, 4), (2, 1000, 3, 2)]  # heads, their size, kernel_size, dilation
CASES = [
    Case("liger_softmax", lambda new, m, n: liger_softmax(new(m, n)), [4096, 1, 577, 32768]),
    Case("liger_sparsemax", lambda new, m, n: liger_sparsemax(new(m, n)), [4096, 1, 577, 32768]),
    Case("multi_token_attention", lambda new, _, size: causal(new, size, False), SQUARES),
    Case("multi_token_attention_sparse", lambda new, _, size: causal(new, size, True), SQUARES),
    Case("neighborhood_attention", neighborhood, WINDOWS),
]
