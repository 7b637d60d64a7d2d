"""Hyper-connections and attention residuals with other numbers of streams, and with the models' dtypes."""

import torch

from liger_kernels.nn import liger_attn_res
from liger_kernels.ops.mhc_coefficients.op import open_connection
from liger_kernels.ops.mhc_coefficients.reference import MhcOptions, MhcParameters

from .case import Case


def connection(new, rows, size):
    """A size is the groups of logits, the streams and their width. The parameters are in fp32."""
    groups, n_streams, width = size
    x, options = new(rows, n_streams, width), MhcOptions(groups)
    n_logits = options.count_logits(n_streams)
    shapes = (n_logits, n_streams * width), (n_logits,), (groups,)
    parameters = MhcParameters(*(new(*shape, dtype=torch.float32) for shape in shapes))
    layer_input, opened = open_connection(x, parameters, options)
    return layer_input if groups == 1 else opened.close(layer_input, x.dtype, rows_are_sources=True)


def attn_res(new, rows, size):
    blocks, width = size
    return liger_attn_res(new(blocks, rows, width), new(width), new(width))


CASES = [
    Case("mhc_of_models", connection, [(3, 4, 7168), (1, 4, 4096), (3, 3, 100), (3, 2, 1024), (3, 8, 2048)]),
    Case("attn_res_blocks", attn_res, [(16, 2048), (1, 7168), (3, 577)]),
]
