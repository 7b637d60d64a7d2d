"""The coefficients of manifold-constrained hyper-connections (mHC), which each token computes from its streams.

Beside the usual files, `projection/` has the two passes over the streams.
"""
