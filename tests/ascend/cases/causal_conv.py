"""The causal convolution's forms that its specs leave out."""

from functools import partial

import liger_kernels as lk

from .case import Case


def convolved(new, rows, size, *, width, **options):
    return lk.causal_conv1d(new(1, rows, size).transpose(1, 2), new(size, width), **options)


CASES = [
    Case("causal_conv1d[as in LFM2]", partial(convolved, width=3), (2048,)),
    Case("causal_conv1d[dilated]", partial(convolved, width=4, activation="gelu", dilation=3), (2048,)),
]
