"""A depthwise convolution of lower triangular matrices, of which the lower triangle is kept.

Multi-token attention has few channels and large matrices, where torch's depthwise kernels leave most of a GPU idle.
"""
