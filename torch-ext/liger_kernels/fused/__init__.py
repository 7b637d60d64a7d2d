"""Autograd nodes that span several modules of a layer. They call the ops' passes, and torch's matmuls.

A node keeps neither a norm's output nor the gated product: the backward's kernels write them again on their way.
Gradients that meet are added inside those kernels and the matmuls. This folder imports `ops` and `_runtime`.
"""
