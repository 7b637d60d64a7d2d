"""The projection of a token's streams to a few logits: one pass over them forward, and one backward.

On a GPU the kernels do the thin matmuls of 16-bit streams on their way. Otherwise those are torch's: Ascend has its
matrix units in other cores than run our kernels, and for fp32 a kernel's own matmul would be slow or inexact.
"""
