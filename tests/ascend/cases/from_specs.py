"""The case that follows from an op's spec."""

from functools import partial

import torch

from liger_kernels._check.inputs import MODEL
from liger_kernels._check.specs import SPECS

from .case import Case

#: Small but for the size that is swept, and for Llama's heads.
SIZES = MODEL.but(tokens=3, hidden=16, intermediate=16, vocabulary=16)


def remade(value, new):
    """A tensor from `new`, with the meta tensor's shape and order in memory."""
    if not isinstance(value, torch.Tensor):
        return value
    order = sorted(range(value.dim()), key=value.stride, reverse=True)
    tensor = new(*(value.shape[axis] for axis in order), dtype=value.dtype, grad=value.requires_grad)
    return tensor.permute([order.index(axis) for axis in range(value.dim())])


def run(spec, new, rows, size):
    pairs = rows // (2 * SIZES.tokens) + 1  # the preference losses need an even batch
    sizes = SIZES.but(batch=2 * pairs, **{spec.sweep.size: size}).on("meta", new(0, grad=False).dtype)
    return spec.ours(*(remade(value, new) for value in spec.inputs(sizes)))


FROM_SPECS = [
    Case(spec.name, partial(run, spec), spec.sweep.values, forward_kernel=spec.forward_kernel) for spec in SPECS
]
